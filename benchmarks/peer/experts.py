"""tokamax's two ways to run one device's routed experts, permutes included."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec
from tokamax._src.ops.experimental.routing_moe.layer.modular import routing_moe
from tokamax._src.ops.ragged_dot.base import AsQArray, QArray
from tokamax.ops import tpu

from benchmarks.machine import ironwood_mesh
from benchmarks.peer.tuning import GROUPED_MATMUL, shipped
from benchmarks.schedule import Case

DEVICES = 8
EXPERTS = 512
HIDDEN = 4096
WIDTH = 1024
LOCAL_EXPERTS = EXPERTS // DEVICES
TUNED_ROWS = (320, 640, 2560, 5120, 10240)
FP8 = jnp.float8_e4m3fn


def rivals(ours: Case) -> list[Case]:
    expert_ids = _route(
        ours.workload["tokens_per_expert"], tokens=ours.workload["tokens"], top_k=ours.workload["top_k"]
    )
    rows = min(TUNED_ROWS, key=lambda rows: abs(rows - expert_ids.size // DEVICES))
    (first, _) = shipped_matmul(rows, HIDDEN, 2 * WIDTH)
    (second, _) = shipped_matmul(rows, WIDTH, HIDDEN)
    return [two_matmuls(expert_ids, first=first, second=second), fused(expert_ids)]


def _route(tokens_per_expert: Sequence[int], *, tokens: int, top_k: int) -> np.ndarray:
    """i32[tokens, top_k] that gives the first device's experts these loads, and spreads the rest over the others."""
    random = np.random.default_rng(0)
    scores = random.random((tokens, EXPERTS)) + (np.arange(EXPERTS) >= LOCAL_EXPERTS)
    for expert, count in enumerate(tokens_per_expert):
        scores[random.choice(tokens, count, replace=False), expert] = 2
    return np.argsort(-scores)[:, :top_k].astype(np.int32)


def shipped_matmul(rows: int, inputs: int, outputs: int) -> tuple[tpu.V2RaggedDotConfig, float]:
    settings, seconds = shipped(GROUPED_MATMUL, f"bf16[{rows},{inputs}]", f"f8_e4m3fn[64,{inputs},{outputs}]")
    return tpu.V2RaggedDotConfig(**settings), seconds


def grouped_matmul(x: Array, values: Array, scales: Array, sizes: Array, *, config: Any, **options: Any) -> Array:
    return tpu.V2RaggedDot(config=config, bypass_device_check=True)(
        AsQArray(x, FP8), QArray(values, scales), group_sizes=sizes, preferred_element_type=jnp.bfloat16, **options
    )


def two_matmuls(expert_ids: np.ndarray, *, first: tpu.V2RaggedDotConfig, second: tpu.V2RaggedDotConfig) -> Case:
    """Sort, gather, two grouped matmuls, then gather and sum. expert_ids is [tokens, top_k]; ours are the first."""
    tokens, top_k = expert_ids.shape

    def layer(
        x: Array, ids: Array, routing_weights: Array, gate_up: tuple[Array, Array], down: tuple[Array, Array]
    ) -> Array:
        ids = ids.ravel()
        order = jnp.argsort(ids)
        sizes = (ids[:, None] == jnp.arange(LOCAL_EXPERTS)).sum(axis=0)
        gather = tpu.RaggedGather(bypass_device_check=True)
        rows = gather(x, order // top_k, jnp.zeros(1, jnp.int32), sizes.sum(keepdims=True), trim_rows=False)
        inner = grouped_matmul(rows, *gate_up, sizes, config=first, fuse_gateup_activation="silu")
        results = grouped_matmul(inner, *down, sizes, config=second)
        add = tpu.RaggedGatherReduce(bypass_device_check=True)
        return add(results, jnp.argsort(order), routing_weights.ravel(), ids < LOCAL_EXPERTS, reduce_group_size=top_k)

    def matrices(inputs: int, outputs: int) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
        values = ShapeDtypeStruct((LOCAL_EXPERTS, inputs, outputs), FP8)
        return values, ShapeDtypeStruct((LOCAL_EXPERTS, 1, outputs), jnp.bfloat16)

    # The least that its SparseCore kernels move: each routed row in and out, then in again, and the sums out.
    routed = int((expert_ids < LOCAL_EXPERTS).sum())
    return Case(
        name="RaggedGather, V2RaggedDot twice, RaggedGatherReduce",
        work=f"{first}, {second}",
        function=layer,
        arguments=(
            ShapeDtypeStruct((tokens, HIDDEN), jnp.bfloat16),
            expert_ids,
            ShapeDtypeStruct(expert_ids.shape, jnp.bfloat16),
            matrices(HIDDEN, 2 * WIDTH),
            matrices(WIDTH, HIDDEN),
        ),
        sparse_core_bytes=(3 * routed + tokens) * HIDDEN * 2,
        fp8_flops=routed * 6 * HIDDEN * WIDTH,
        floor_seconds=0,
    )


def fused(expert_ids: np.ndarray, **plans: Any) -> Case:
    """Its experimental layer, which gathers and scatters inside one matmul kernel, without the exchange of tokens."""
    mesh = ironwood_mesh(DEVICES)

    def array(shape: tuple[int, ...], dtype: Any, *axes: str) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    return Case(
        name="routing_moe",
        work=str(plans or "its own plan"),
        function=functools.partial(
            routing_moe, mesh=mesh, activation="silu", tp_axis=None, ep_axis="dp", reduce_output=False, **plans
        ),
        arguments=(
            array((len(expert_ids), HIDDEN), jnp.bfloat16),
            np.full(expert_ids.shape, 1 / expert_ids.shape[1], np.float32),
            expert_ids,
            array((EXPERTS, HIDDEN, 2 * WIDTH), FP8, "dp"),
            array((EXPERTS, WIDTH, HIDDEN), FP8, "dp"),
            array((EXPERTS, 1, 1, 2 * WIDTH), jnp.float32, "dp"),
            array((EXPERTS, 1, 1, HIDDEN), jnp.float32, "dp"),
            None,
            None,
        ),
        floor_seconds=0,
    )
