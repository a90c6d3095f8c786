"""Paged attention on a TPU: one kernel appends to the pages, and the one here attends over them.

The grid is over tiles of tokens, whose queries and results Pallas moves. A tile's spans are taken in turn, decodes and
then prefills, each over its sequence's blocks of keys, which `stream.py` fetches ahead across spans and tiles. A span's
queries and running sums stay in VMEM until its last block.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.attention import AttentionTiles, attention_tiles
from vllm_ironwood.kernels.arguments import check_array
from vllm_ironwood.kernels.attention import decode, prefill
from vllm_ironwood.kernels.attention.append import append, whole
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.decode import DecodeScratch
from vllm_ironwood.kernels.attention.softmax import SoftmaxScratch
from vllm_ironwood.kernels.attention.spans import Ref, Sequences, Span
from vllm_ironwood.kernels.attention.stream import Stream, StreamScratch
from vllm_ironwood.kernels.attention.turboquant import VECTORS, multiply
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import IRONWOOD, Target
from vllm_ironwood.specs import LANES


class Scratch(NamedTuple):
    stream: StreamScratch
    decode: DecodeScratch
    prefill: SoftmaxScratch
    rotated_vmem: Ref  # with a codec: the tile's queries, rotated as the keys are
    progress_smem: Ref  # i32[2]: the next span's sequence, and the stream's buffer that holds its first block


def paged_attention(
    cache: PagedCache,
    q: Array,  # [tokens, q_heads * head_dim]: the heads of a KV head are adjacent
    *,
    k: Array,  # [tokens, kv_heads * head_dim]
    v: Array,  # like k
    page_table: Array,  # i32[max_num_seqs, max_pages]: each request index's page ids, this step's included
    layer: Array,  # i32[]
    batch: RaggedBatch,
    target: Target = IRONWOOD,
) -> tuple[Array, PagedCache]:
    """Append this step's keys and values to their sequences, then attend causally over each, on one device.

    Return the output, shaped and typed like q and zero on padding, and the cache after the step. Scores are scaled by
    head_dim ** -0.5. Pages of floats are [layers, pages, 2, kv_heads, page_tokens, head_dim], keys before values.
    head_dim and max_pages are multiples of 128, and tokens of 16. To prefill five tokens into page 3:

    >>> layout = PagedLayout(layers=1, kv_heads=1, head_dim=128, page_tokens=128, dtype="float32")
    >>> zero = jnp.array([0])
    >>> batch = RaggedBatch(starts=jnp.array([0, 5]), context=zero, req_indices=zero, num_decodes=0, num_seqs=1)
    >>> out, cache = paged_attention(
    ...     PagedCache.zeros(layout, pages=4), jnp.ones((16, 256)), k=jnp.ones((16, 128)), v=jnp.ones((16, 128)),
    ...     page_table=jnp.full((1, 128), 3), layer=0, batch=batch, target=INTERPRETER)
    >>> out.shape, cache.pages.shape
    ((16, 256), (1, 4, 2, 1, 128, 128))
    """
    q_heads = math.prod(q.shape[1:]) // cache.head_dim
    check_array("q", q, tokens=None, q_heads_x_head_dim=max(q_heads, 1) * cache.head_dim)
    for name, vectors in (("k", k), ("v", v)):
        check_array(name, vectors, tokens=len(q), kv_heads_x_head_dim=cache.kv_heads * cache.head_dim)
    check_array("page_table", page_table, "int32", max_num_seqs=None, max_pages=None)
    batch.check()
    tiles = attention_tiles(target.chip, cache.layout, q_heads=q_heads, tokens=len(q), dtype=q.dtype.name)
    seqs = Sequences.of(batch, layer)
    page_table = _in_hbm(page_table)
    cache = append(cache, k=k, v=v, page_table=page_table, seqs=seqs, target=target)
    scratch = Scratch(
        StreamScratch.shapes(cache, tiles),
        DecodeScratch.shapes(cache, q, tiles, batch.decode_tokens),
        SoftmaxScratch.shapes(cache, q_heads // cache.kv_heads * tiles.tile_tokens, q.dtype),
        pltpu.VMEM((tiles.tile_tokens, q.shape[1]), q.dtype) if cache.codec else None,
        pltpu.SMEM((2,), jnp.int32),
    )
    return _attend(cache, q, page_table, seqs, scratch, tiles, target), cache


def append_pages(
    cache: PagedCache, *, k: Array, v: Array, page_table: Array, layer: Array, batch: RaggedBatch, target: Target
) -> PagedCache:
    """See `reference.append_pages`."""
    return append(cache, k=k, v=v, page_table=_in_hbm(page_table), seqs=Sequences.of(batch, layer), target=target)


def _in_hbm(page_table: Array) -> Array:
    """XLA would otherwise copy a table that fits into VMEM, whole, for every call."""
    if page_table.shape[1] % LANES:
        raise ValueError(f"Cannot tile a page table of {page_table.shape[1]} columns; use a multiple of {LANES}.")
    return pltpu.with_memory_space_constraint(page_table, pltpu.HBM)


def _attend(
    cache: PagedCache,
    q: Array,
    page_table: Array,
    seqs: Sequences,
    scratch: Scratch,
    tiles: AttentionTiles,
    target: Target,
) -> Array:
    def real_tile(tile: Array, seqs: Sequences) -> tuple[Array, int]:
        """Tiles of padding repeat the last real one's index, so that Pallas fetches nothing for them."""
        return jnp.minimum(tile, lax.div(jnp.maximum(seqs.real_tokens() - 1, 0), tiles.tile_tokens)), 0

    tile_shape = (tiles.tile_tokens, q.shape[1])
    in_hbm = pl.BlockSpec(memory_space=pltpu.HBM)
    rotations = cache.rotations(q.dtype)
    return pl.pallas_call(
        functools.partial(_kernel, tiles=tiles),
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(len(q), tiles.tile_tokens),),
            in_specs=[
                pl.BlockSpec(tile_shape, real_tile),
                in_hbm,
                jax.tree.map(lambda _: in_hbm, cache),
                whole(rotations),
            ],
            out_specs=pl.BlockSpec(tile_shape, lambda tile, _: (tile, 0)),
            scratch_shapes=[scratch],  # type: ignore[list-item]
        ),
        # Results take the queries' place, except with a partial last tile, which the interpreter cannot alias.
        input_output_aliases={} if len(q) % tiles.tile_tokens else {len(seqs): 0},
        # Checking its bounds would triple the cost of starting a DMA.
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=tiles.vmem_bytes, disable_bounds_checks=True),
        interpret=target.interpret,
        name="attention",
    )(seqs, q, page_table, cache, rotations)


def _kernel(
    seqs: Sequences,
    q_vmem: Ref,
    table_hbm: Ref,
    cache_hbm: PagedCache,
    rotations_vmem: Ref,
    out_vmem: Ref,
    scratch: Scratch,
    *,
    tiles: AttentionTiles,
) -> None:
    stream = Stream(seqs, table_hbm, cache_hbm, rotations_vmem, scratch.stream, tiles)
    tile_start = pl.program_id(0) * tiles.tile_tokens
    tile_end = jnp.minimum(tile_start + tiles.tile_tokens, seqs.real_tokens())
    decodes_end = jnp.clip(seqs.starts[seqs.num_decodes[0]], tile_start, tile_start + tiles.tile_tokens)

    def attend_spans(attend: Callable[[Stream, Span, Array], Array], start: Array, end: Array) -> None:
        def attend_span(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            token, seq, buffer = state
            span = seqs.span(seq, token, tiles.tile_tokens)
            in_tile = span._replace(start=span.start - tile_start, end=span.end - tile_start)
            return span.end, span.next_seq, attend(stream, in_tile, buffer)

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

    def rotate(to_vmem: Ref, from_vmem: Ref, *, back: bool) -> None:
        """Rotating a tile's queries, and its results back, costs far less than rotating the keys and values back."""

        @pl.when(tile_start < tile_end)
        def _() -> None:
            heads = from_vmem.shape[1] // cache_hbm.head_dim
            by_head = jnp.concatenate(jnp.split(from_vmem[...], heads, axis=1))
            rotated = multiply(by_head, stream.rotations_vmem[VECTORS], contract=(1, 0 if back else 1))
            to_vmem[...] = jnp.concatenate(jnp.split(rotated.astype(to_vmem.dtype), heads), axis=1)

    if cache_hbm.codec:
        rotate(scratch.rotated_vmem, q_vmem, back=False)
        q_vmem = scratch.rotated_vmem
    decode.split_tokens(scratch.decode, q_vmem, decodes_end - tile_start)
    attend_spans(functools.partial(decode.attend, scratch.decode), tile_start, decodes_end)
    decode.join_tokens(scratch.decode, out_vmem, decodes_end - tile_start)
    attend_spans(functools.partial(prefill.attend, scratch.prefill, q_vmem, out_vmem), decodes_end, tile_end)
    if cache_hbm.codec:
        rotate(out_vmem, out_vmem, back=True)
