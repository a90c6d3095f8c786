"""What the exchange of tokens puts on the links of one host: our collectives, and XLA's."""

import functools
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from benchmarks.machine import ironwood_mesh
from benchmarks.schedule import Case, measure
from tests.compile.traffic import butterfly_link_bytes, tree_link_bytes
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.kernels.all_gather.reference import all_gather
from vllm_ironwood.kernels.all_reduce.pallas import Butterfly, all_reduce
from vllm_ironwood.kernels.experts.tokens import pack_tokens
from vllm_ironwood.kernels.reduce_scatter.pallas import reduce_scatter
from vllm_ironwood.kernels.reduce_scatter.tree import Tree
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs.chip import TPU7X

DEVICES = 8
HIDDEN = 4096
TOP_K = 10
TOKENS = (512, 8192)
FEW_TOKENS = (16, 64)


@dataclass(frozen=True)
class Traffic:
    case: Case
    bytes_per_link: list[int]  # one way, on each of a chip's links
    serial_hops: int  # the crossing of the chip included
    issue_seconds: float  # on the TensorCore

    @property
    def link_seconds(self) -> float:
        return max(self.bytes_per_link) / TPU7X.link_bytes_per_second


def measure_links() -> list[Traffic]:
    rows = []
    for tokens in TOKENS:
        sums = ShapeDtypeStruct((tokens, HIDDEN), jnp.bfloat16)
        shard_bytes = tokens // DEVICES * HIDDEN * 2
        ours = functools.partial(reduce_scatter, axes=ALL_AXES, target=Target())
        rows.append(_ours(_case("reduce_scatter", tokens, ours, sums, shard_bytes), shard_bytes))
        # In bfloat16 like ours; the reference would send float32.
        xlas = functools.partial(jax.lax.psum_scatter, axis_name=ALL_AXES, tiled=True)
        rows.append(_xlas(_case("xla_reduce_scatter", tokens, xlas, sums, shard_bytes), shard_bytes, gathers=False))
        message = _message(tokens // DEVICES)
        gather = _case(
            "xla_all_gather", tokens, functools.partial(all_gather, axes=ALL_AXES), message, 4 * message.size
        )
        rows.append(_xlas(gather, 4 * message.size, gathers=True))
    return rows + list(map(_all_reduce, FEW_TOKENS))


def _all_reduce(tokens: int) -> Traffic:
    """Its floor is that of a reduce-scatter and an all-gather, which take twice the hops."""
    butterfly = Butterfly(DEVICES, HIDDEN)
    message_bytes = tokens * HIDDEN * 2
    ours = functools.partial(all_reduce, axes=ALL_AXES, target=Target())
    sums = ShapeDtypeStruct((tokens, HIDDEN), jnp.bfloat16)
    case = _case("all_reduce", tokens, ours, sums, 2 * message_bytes // DEVICES)
    return Traffic(
        case, [butterfly_link_bytes(butterfly, message_bytes)] * 2, butterfly.steps, measure(case).issue_seconds
    )


def _message(tokens: int) -> ShapeDtypeStruct:
    """A device's FP8 tokens with their routing."""

    def pack(x: Array, expert_ids: Array) -> Array:
        return pack_tokens(x, expert_ids=expert_ids, routing_weights=expert_ids.astype(jnp.float32), as_fp8=True).words

    x = ShapeDtypeStruct((tokens, HIDDEN), jnp.bfloat16)
    expert_ids = ShapeDtypeStruct((tokens, TOP_K), jnp.int32)
    return jax.eval_shape(pack, x, expert_ids)


def _case(name: str, tokens: int, function: Callable[..., Any], own: ShapeDtypeStruct, shard_bytes: int) -> Case:
    mesh = ironwood_mesh(DEVICES)
    split = PartitionSpec(ALL_AXES)
    shape = (DEVICES * own.shape[0], *own.shape[1:])
    return Case(
        name=f"{name}_{tokens}",
        work=f"{tokens:,} tokens",
        function=jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split, check_vma=False),
        arguments=(ShapeDtypeStruct(shape, own.dtype, sharding=NamedSharding(mesh, split)),),
        hbm_bytes=(DEVICES + 1) * shard_bytes,
        floor_seconds=least_link_bytes(DEVICES, shard_bytes) / TPU7X.link_bytes_per_second,
    )


def _ours(case: Case, shard_bytes: int) -> Traffic:
    tree = Tree(DEVICES)
    sent = [size for (chip, _), size in tree_link_bytes(tree, shard_bytes).items() if chip == 0]
    return Traffic(case, sent, tree.levels, measure(case).issue_seconds)


def _xlas(case: Case, shard_bytes: int, *, gathers: bool) -> Traffic:
    """From the plan in the compiled program: equal parts of the data, each going round its own series of rings."""
    bound = measure(case)
    plans, _ = json.JSONDecoder().raw_decode(bound.schedule.hlo.partition('"color_strategies":')[2])
    sent = Counter[str]()
    hops = 0
    for plan in plans:
        rings = [ring for ring in plan["phase_rings"] if "explicit_strategy_ring_dim" in ring]
        if [ring["core_count"] for ring in rings] != ["2", "2"]:
            raise ValueError(f"{case.name}: XLA's plan is no longer one exchange on each link; update this reader.")
        # Each half of the chip sends one shard on the hop nearest to its owner, and two on the other.
        for shards, ring in enumerate(rings if gathers else rings[::-1], start=1):
            sent[ring["explicit_strategy_ring_dim"]] += TPU7X.devices_per_chip * shards * shard_bytes // len(plans)
        hops = max(hops, sum(1 + ring.get("partner_transfers_outside_the_ring", 0) for ring in plan["phase_rings"]))
    return Traffic(case, list(sent.values()), hops, bound.issue_seconds)
