"""Paged attention on a TPU: one kernel appends to the pages, and the one here attends over them.

The grid is over tiles of tokens, whose queries and results Pallas moves. A tile's spans are taken in turn, decodes and
then prefills, each over its sequence's blocks of keys, which `stream.py` fetches ahead across spans and tiles. A span's
queries and running sums stay in VMEM until its last block.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.attention import AttentionTiles, attention_tiles
from vllm_ironwood.kernels.attention import decode, prefill
from vllm_ironwood.kernels.attention.append import append, whole
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.decode import DecodeScratch
from vllm_ironwood.kernels.attention.softmax import SoftmaxScratch
from vllm_ironwood.kernels.attention.spans import Ref, Rows, Span
from vllm_ironwood.kernels.attention.stream import Stream, StreamScratch
from vllm_ironwood.kernels.attention.turboquant import VECTORS, multiply
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.tiles import LANES


class Scratch(NamedTuple):
    stream: StreamScratch
    decode: DecodeScratch
    prefill: SoftmaxScratch
    turned_vmem: Ref  # with a codec: the tile's queries, rotated as the keys are
    progress_smem: Ref  # i32[2]: the next span's row, and the stream's buffer that holds its first block


def paged_attention(
    cache: PagedCache,
    q: Array,
    *,
    k: Array,
    v: Array,
    page_table: Array,
    layer: Array,
    batch: RaggedBatch,
    target: Target,
) -> tuple[Array, PagedCache]:
    """See `reference.paged_attention`."""
    tokens, q_heads = q.shape[0], q.shape[1] // cache.head_dim
    tiles = attention_tiles(target.chip, cache.layout, q_heads=q_heads, tokens=tokens, dtype=q.dtype.name)
    rows, page_table = Rows.of(batch, layer), _in_hbm(page_table)
    cache = append(cache, k=k, v=v, page_table=page_table, rows=rows, target=target)
    scratch = Scratch(
        StreamScratch.shapes(cache, tiles),
        DecodeScratch.shapes(cache, q, tiles, batch.decode_tokens),
        SoftmaxScratch.shapes(cache, q_heads // cache.kv_heads * tiles.tile_tokens, q.dtype),
        pltpu.VMEM((tiles.tile_tokens, q.shape[1]), q.dtype) if cache.codec else None,
        pltpu.SMEM((2,), jnp.int32),
    )
    return _attend(cache, q, page_table, rows, scratch, tiles, target), cache


def append_pages(
    cache: PagedCache, *, k: Array, v: Array, page_table: Array, layer: Array, batch: RaggedBatch, target: Target
) -> PagedCache:
    """See `reference.append_pages`."""
    return append(cache, k=k, v=v, page_table=_in_hbm(page_table), rows=Rows.of(batch, layer), target=target)


def _in_hbm(page_table: Array) -> Array:
    """XLA would otherwise copy a table that fits into VMEM, whole, for every call."""
    if page_table.shape[1] % LANES:
        raise ValueError(f"Cannot tile a page table of {page_table.shape[1]} columns; use a multiple of {LANES}.")
    return pltpu.with_memory_space_constraint(page_table, pltpu.HBM)


def _attend(
    cache: PagedCache, q: Array, page_table: Array, rows: Rows, scratch: Scratch, tiles: AttentionTiles, target: Target
) -> Array:
    def real_tile(tile: Array, rows: Rows) -> tuple[Array, int]:
        """Tiles of padding repeat the last real one's index, so that Pallas fetches nothing for them."""
        return jnp.minimum(tile, lax.div(jnp.maximum(rows.real_tokens() - 1, 0), tiles.tile_tokens)), 0

    tile_shape = (tiles.tile_tokens, q.shape[1])
    in_hbm, turns = pl.BlockSpec(memory_space=pltpu.HBM), cache.turns(q.dtype)
    return pl.pallas_call(
        functools.partial(_kernel, tiles=tiles),
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(len(q), tiles.tile_tokens),),
            in_specs=[pl.BlockSpec(tile_shape, real_tile), in_hbm, jax.tree.map(lambda _: in_hbm, cache), whole(turns)],
            out_specs=pl.BlockSpec(tile_shape, lambda tile, _: (tile, 0)),
            scratch_shapes=[scratch],  # type: ignore[list-item]
        ),
        # Results take the queries' place, except with a partial last tile, which the interpreter cannot alias.
        input_output_aliases={} if len(q) % tiles.tile_tokens else {len(rows): 0},
        # Checking its bounds would triple the cost of starting a DMA.
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=tiles.vmem_bytes, disable_bounds_checks=True),
        interpret=target.interpret,
        name="attention",
    )(rows, q, page_table, cache, turns)


def _kernel(
    rows: Rows,
    q_vmem: Ref,
    table_hbm: Ref,
    cache_hbm: PagedCache,
    turns_vmem: Ref,
    out_vmem: Ref,
    scratch: Scratch,
    *,
    tiles: AttentionTiles,
) -> None:
    stream = Stream(rows, table_hbm, cache_hbm, turns_vmem, scratch.stream, tiles)
    tile_start = pl.program_id(0) * tiles.tile_tokens
    tile_end = jnp.minimum(tile_start + tiles.tile_tokens, rows.real_tokens())
    decodes_end = jnp.clip(rows.starts[rows.num_decodes[0]], tile_start, tile_start + tiles.tile_tokens)

    def attend_spans(attend: Callable[[Stream, Span, Array], Array], start: Array, end: Array) -> None:
        def attend_span(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            token, row, buffer = state
            span = rows.span(row, token, tiles.tile_tokens)
            in_tile = span._replace(start=span.start - tile_start, end=span.end - tile_start)
            return span.end, span.next_row, attend(stream, in_tile, buffer)

        progress_smem = scratch.progress_smem
        state = (start, progress_smem[0], progress_smem[1])
        _, progress_smem[0], progress_smem[1] = lax.while_loop(lambda state: state[0] < end, attend_span, state)

    @pl.when(tile_start == 0)
    def _() -> None:
        scratch.progress_smem[0] = scratch.progress_smem[1] = 0
        stream.open()

    @pl.when(tile_end < tile_start + tiles.tile_tokens)
    def _() -> None:
        out_vmem[...] = jnp.zeros_like(out_vmem)

    def turn(to_vmem: Ref, from_vmem: Ref, *, back: bool) -> None:
        """Rotating a tile's queries, and its results back, costs far less than rotating the keys and values back."""

        @pl.when(tile_start < tile_end)
        def _() -> None:
            heads = from_vmem.shape[1] // cache_hbm.head_dim
            by_head = jnp.concatenate(jnp.split(from_vmem[...], heads, axis=1))
            turned = multiply(by_head, stream.turns_vmem[VECTORS], contract=(1, 0 if back else 1))
            to_vmem[...] = jnp.concatenate(jnp.split(turned.astype(to_vmem.dtype), heads), axis=1)

    if cache_hbm.codec:
        turn(scratch.turned_vmem, q_vmem, back=False)
        q_vmem = scratch.turned_vmem
    decode.split_tokens(scratch.decode, q_vmem, decodes_end - tile_start)
    attend_spans(functools.partial(decode.attend, scratch.decode), tile_start, decodes_end)
    decode.join_tokens(scratch.decode, out_vmem, decodes_end - tile_start)
    attend_spans(functools.partial(prefill.attend, scratch.prefill, q_vmem, out_vmem), decodes_end, tile_end)
    if cache_hbm.codec:
        turn(out_vmem, out_vmem, back=True)
