"""The routed experts of one 397B layer on one of eight devices, with FP8 activations, as by default.

Each case counts all that `run_experts` does but the two collectives: rounding and packing the device's own tokens,
listing the tiles, and the kernel with its permute and unpermute.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from benchmarks.schedule import Case
from vllm_ironwood.costs.experts import kernel_bytes, pick_tiles
from vllm_ironwood.kernels.experts.pallas import expert_shapes, routed_experts
from vllm_ironwood.kernels.experts.tokens import RoutedTokens, pack_tokens
from vllm_ironwood.kernels.experts.weights import ExpertWeights
from vllm_ironwood.kernels.fp4 import matrix_of
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.formats import Form, Format

LAYERS = 60
DEVICES = 8
EXPERTS = 512
TOP_K = 10
HIDDEN = 4096
WIDTH = 1024
LOCAL_EXPERTS = EXPERTS // DEVICES


def cases() -> list[Case]:
    return [
        expert_case("moe_decode", "512 tokens", tokens=512),
        expert_case("moe_prefill", "8,192 tokens", tokens=8192),
        expert_case("moe_decode_fp4", "512 tokens, NVFP4; tokamax has FP8 weights", tokens=512, format=Format.NVFP4),
        expert_case("moe_decode_8", "8 tokens in a bucket of 128", tokens=128, real_tokens=8),
        expert_case("moe_decode_tp8", "8 tokens in a bucket of 16", tokens=16, real_tokens=8),
        expert_case("moe_decode_skewed", "512 tokens, skewed routing", tokens=512, skew=1.0),
        expert_case("moe_prefill_skewed", "8,192 tokens, skewed routing", tokens=8192, skew=1.0),
    ]


def expert_case(
    name: str,
    work: str,
    *,
    tokens: int,
    real_tokens: int | None = None,
    skew: float = 0.0,
    fast: bool = True,
    format: Format = Format.FP8_BLOCKS,
    pick: Callable[..., Any] = pick_tiles,
) -> Case:
    expert_ids = _route(tokens, skew=skew)
    expert_ids[real_tokens or tokens :] = -1
    x = ShapeDtypeStruct((tokens // DEVICES, HIDDEN), jnp.bfloat16)
    routing_weights = np.full((tokens // DEVICES, TOP_K), 1 / TOP_K, np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        messages = [_pack(jnp.ones_like(x), ids, routing_weights, as_fp8=fast) for ids in np.split(expert_ids, DEVICES)]
    gathered = replace(messages[0], words=np.concatenate([message.words for message in messages]))
    form = Form(format, "bfloat16", takes_fp8=fast)
    weights = ExpertWeights(*(_matrix(form, *sides) for sides in [(HIDDEN, WIDTH)] * 2 + [(WIDTH, HIDDEN)]))

    counts = routed_counts(tokens, real_tokens=real_tokens, skew=skew)
    weight_bytes = sum(map(bool, counts)) * 3 * HIDDEN * WIDTH * form.weight_bytes
    flops = 6 * sum(counts) * HIDDEN * WIDTH
    peak = TPU7X.fp8_flops_per_second if fast else TPU7X.bf16_flops_per_second
    shapes = expert_shapes(weights, gathered)
    tiles = pick(shapes, TPU7X)
    return Case(
        name=name,
        work=work,
        workload={"tokens": tokens, "tokens_per_expert": counts, "top_k": TOP_K, "experts": EXPERTS},
        function=_layer,
        arguments=(weights, (x, expert_ids[: len(routing_weights)], routing_weights), gathered, np.int32(0)),
        hbm_bytes=kernel_bytes(shapes, tiles, counts),
        sparse_core_bytes=tiles.on_sparse_cores * (sum(counts) + tokens) * HIDDEN * 2,
        fp8_flops=flops * fast,
        bf16_flops=flops * (not fast),
        floor_seconds=max(weight_bytes / TPU7X.hbm_bytes_per_second, flops / peak),
    )


def routed_counts(tokens: int, *, real_tokens: int | None = None, skew: float = 0.0) -> list[int]:
    """The tokens of each of the first device's experts."""
    return np.bincount(_route(tokens, skew=skew)[:real_tokens].ravel(), minlength=EXPERTS)[:LOCAL_EXPERTS].tolist()


def _layer(weights: ExpertWeights, own: tuple, gathered: RoutedTokens, layer: Array) -> tuple[Array, Array]:
    sums = routed_experts(weights, gathered, first_expert=jnp.int32(0), layer=layer, target=Target())
    return _pack(*own, as_fp8=gathered.is_fp8).words, sums


@functools.partial(jax.jit, static_argnames="as_fp8")
def _pack(x: Array, expert_ids: Array, routing_weights: Array, *, as_fp8: bool) -> RoutedTokens:
    return pack_tokens(x, expert_ids=expert_ids, routing_weights=routing_weights, as_fp8=as_fp8)


def _matrix(form: Form, inputs: int, outputs: int) -> Matrix:
    arrays = form.arrays(inputs, outputs).items()
    return matrix_of({name: ShapeDtypeStruct((LAYERS, LOCAL_EXPERTS, *a.shape), a.dtype) for name, a in arrays}, form)


def _route(tokens: int, *, skew: float) -> np.ndarray:
    """Seeded expert ids. The expert that is nth in popularity on its device is picked with weight n ** -skew."""
    popularity = -skew * np.log1p(np.arange(EXPERTS) % LOCAL_EXPERTS)
    scores = popularity + np.random.default_rng(0).gumbel(size=(tokens, EXPERTS))
    return np.argsort(-scores)[:, :TOP_K].astype(np.int32)
