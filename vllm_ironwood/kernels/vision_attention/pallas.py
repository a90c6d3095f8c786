"""Vision attention as a TPU kernel, with a running softmax.

The grid is (tiles of queries, tiles of keys), and a step takes all heads. A tile of queries visits only the tiles of
keys that it sees, and masks only those that some query sees in part. Its sums stay in VMEM over the second axis.

Everything is transposed, with queries along the lanes. A head of 72 then pads to 80 rows of the second product and not
to 256 columns, and the largest score is found without crossing lanes. A row of ones in the values sums the weights.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.vision import CHUNK_KEYS, CHUNK_QUERIES, attention_tiles
from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import LANES, PACKED_ROWS, round_up

FIRST, LAST, SEEN_FROM, SEEN_TO = range(4)  # for each tile of queries: two tiles of keys, and the keys that all see
LEAD_CHUNKS = 2
NO_SCORE = -1e30  # finite, so that a query that has seen nothing yet subtracts no infinity


def vision_attention(q: Array, *, k: Array, v: Array, starts: Array, ends: Array, target: Target) -> Array:
    """See the reference."""
    queries, heads, head_dim = q.shape
    query_tile, key_tile = attention_tiles(queries, len(k), item_bytes=q.dtype.itemsize)
    depth = round_up(head_dim, LANES)
    rows = round_up(head_dim + 1, PACKED_ROWS)
    scaled = (q.astype(jnp.float32) * (math.log2(math.e) / math.sqrt(head_dim))).astype(q.dtype)

    def keys_for(tile: Array, step: Array, reach: Any) -> Array:
        """Naming the last tile again fetches nothing."""
        return jnp.minimum(reach[FIRST, tile] + step, jnp.maximum(reach[LAST, tile], 0))

    sums = pl.BlockSpec((heads, rows, query_tile), lambda tile, *_: (0, 0, tile))
    out = pl.pallas_call(
        functools.partial(_kernel, head_dim=head_dim),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(queries // query_tile, len(k) // key_tile),
            in_specs=[
                pl.BlockSpec((2, query_tile), lambda tile, *_: (0, tile)),
                pl.BlockSpec((heads, depth, query_tile), lambda tile, *_: (0, 0, tile)),
                pl.BlockSpec((heads, key_tile, depth), lambda *at: (0, keys_for(*at), 0)),
                pl.BlockSpec((heads, rows, key_tile), lambda *at: (0, 0, keys_for(*at))),
            ],
            out_specs=sums,
            scratch_shapes=[pltpu.VMEM((heads, size, query_tile), jnp.float32) for size in (1, rows)],
        ),
        out_shape=jax.ShapeDtypeStruct((heads, rows, queries), q.dtype),
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=target.chip.vmem_bytes * 15 // 16),
        interpret=target.interpret,
        name="vision_attention",
    )(
        _reach(starts.reshape(-1, query_tile), ends.reshape(-1, query_tile), key_tile=key_tile, keys=len(k)),
        jnp.stack([starts, ends]),
        _widen(scaled, depth, 0).transpose(1, 2, 0),
        _widen(k, depth, 0).transpose(1, 0, 2),
        _widen(jnp.where(jnp.isfinite(v), v, 0), rows, 1).transpose(1, 2, 0),
    )
    return out[:, :head_dim].transpose(2, 0, 1)


def _widen(x: Array, width: int, value: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, 0), (0, width - x.shape[-1])], constant_values=value)


def _reach(starts: Array, ends: Array, *, key_tile: int, keys: int) -> Array:
    first = jnp.where(starts < ends, starts, keys - 1).min(axis=1) // key_tile
    last = (jnp.where(starts < ends, ends, 0).max(axis=1) - 1) // key_tile
    return jnp.stack([first, last, starts.max(axis=1), ends.min(axis=1)])


def _kernel(
    reach_smem: Any,
    spans_vmem: Any,  # i32[2, queries]
    q_vmem: Any,  # [heads, depth, queries]
    k_vmem: Any,  # [heads, keys, depth]
    v_vmem: Any,  # [heads, rows, keys]
    out_vmem: Any,  # [heads, rows, queries]
    peak_vmem: Any,  # f32[heads, 1, queries]
    sums_vmem: Any,  # f32[heads, rows, queries]
    *,
    head_dim: int,
) -> None:
    heads, keys, _ = k_vmem.shape
    queries = q_vmem.shape[2]
    tile = pl.program_id(0)
    step = pl.program_id(1)
    key_tile = reach_smem[FIRST, tile] + step
    first_key = key_tile * keys
    width = math.gcd(queries, CHUNK_QUERIES)
    height = math.gcd(keys, CHUNK_KEYS)
    chunks = [(pl.ds(y, height), pl.ds(x, width)) for y in range(0, keys, height) for x in range(0, queries, width)]

    def scores_of(head: Array, rows: Any, columns: Any, *, masked: bool) -> Array:
        scores = dot(k_vmem[head, rows, :], q_vmem[head, :, columns])
        if not masked:
            return scores
        key = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 0) + (first_key + rows.start)
        return jnp.where((spans_vmem[0:1, columns] <= key) & (key < spans_vmem[1:2, columns]), scores, -jnp.inf)

    def add_head(head: Array, *, masked: bool) -> None:
        # The next chunks' scores are under way while this one's become weights.
        ready = [scores_of(head, *chunk, masked=masked) for chunk in chunks[:LEAD_CHUNKS]]
        for index, (rows, columns) in enumerate(chunks, start=LEAD_CHUNKS):
            ready += [scores_of(head, *chunk, masked=masked) for chunk in chunks[index : index + 1]]
            scores = ready.pop(0)
            before = peak_vmem[head, :, columns]
            peak_vmem[head, :, columns] = peak = jnp.maximum(before, scores.max(axis=0, keepdims=True))
            added = dot(v_vmem[head, :, rows], jnp.exp2(scores - peak).astype(v_vmem.dtype))
            sums_vmem[head, :, columns] = sums_vmem[head, :, columns] * jnp.exp2(before - peak) + added

    @pl.when(step == 0)
    def _start() -> None:
        peak_vmem[...] = jnp.full(peak_vmem.shape, NO_SCORE, jnp.float32)
        sums_vmem[...] = jnp.zeros(sums_vmem.shape, jnp.float32)

    is_seen = key_tile <= reach_smem[LAST, tile]
    by_all = (reach_smem[SEEN_FROM, tile] <= first_key) & (first_key + keys <= reach_smem[SEEN_TO, tile])
    pl.when(is_seen & by_all)(lambda: pl.loop(0, heads)(functools.partial(add_head, masked=False)))
    pl.when(is_seen & ~by_all)(lambda: pl.loop(0, heads)(functools.partial(add_head, masked=True)))

    @pl.when(step == pl.num_programs(1) - 1)
    def _finish() -> None:
        @pl.loop(0, heads)
        def _(head: Array) -> None:
            total = sums_vmem[head, head_dim : head_dim + 1, :]
            out_vmem[head] = (sums_vmem[head] * (1 / jnp.where(total == 0, 1, total))).astype(out_vmem.dtype)
