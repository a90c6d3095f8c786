"""Paged attention in plain JAX: a tile of one sequence's queries meets one page at a time, all in float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from vllm_ironwood.kernels.attention import turboquant
from vllm_ironwood.kernels.attention.cache import KEYS, VALUES, PagedCache, decode, encode
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.kernels.ragged import RaggedBatch

PREFILL_TILE_TOKENS = 64

type Softmax = tuple[Array, Array, Array]  # the largest score so far, and the sums of weights and of weighted values


def paged_attention(
    cache: PagedCache, q: Array, *, k: Array, v: Array, page_table: Array, layer: Array, batch: RaggedBatch
) -> tuple[Array, PagedCache]:
    """See `pallas.paged_attention`. This takes heads and pages of any size, and any number of tokens."""
    cache = append_pages(cache, k=k, v=v, page_table=page_table, layer=layer, batch=batch)
    tokens = len(q)
    rotations = cache.rotations(q.dtype)
    queries = q.reshape(tokens, cache.kv_heads, -1, cache.head_dim)
    if rotations is not None:  # rotating both sides leaves their products as they were
        queries = turboquant.multiply(queries, rotations[turboquant.VECTORS], contract=(3, 1)).astype(q.dtype)

    def attend_sequences(out: Array, first_seq: Array | int, end_seq: Array, tile_tokens: int) -> Array:
        def attend_sequence(seq: Array, out: Array) -> Array:
            start, end = batch.starts[seq], batch.starts[seq + 1]

            def attend_tile(tile: Array, out: Array) -> Array:
                token_ids = start + tile * tile_tokens + jnp.arange(tile_tokens)
                own_ids = jnp.minimum(token_ids, end - 1)
                positions = batch.context[seq] + own_ids - start
                result = _attend(
                    cache, queries[own_ids], positions, page_table, layer=layer, req_idx=batch.req_indices[seq]
                )
                return out.at[jnp.where(token_ids < end, token_ids, tokens)].set(result, mode="drop")

            return lax.fori_loop(0, (end - start + tile_tokens - 1) // tile_tokens, attend_tile, out)

        return lax.fori_loop(first_seq, end_seq, attend_sequence, out)

    out = jnp.zeros(queries.shape, jnp.float32)
    out = attend_sequences(out, 0, batch.num_decodes, batch.decode_tokens)
    out = attend_sequences(out, batch.num_decodes, batch.num_seqs, min(PREFILL_TILE_TOKENS, tokens))
    if rotations is not None:
        out = turboquant.multiply(out.astype(q.dtype), rotations[turboquant.VECTORS], contract=(3, 0))
    return out.reshape(q.shape).astype(q.dtype), cache


def append_pages(
    cache: PagedCache, *, k: Array, v: Array, page_table: Array, layer: Array, batch: RaggedBatch
) -> PagedCache:
    """The first half of `paged_attention`. It rewrites each page that gains tokens."""
    fresh = _encode(cache, k=k, v=v)

    def append_sequence(seq: Array, cache: PagedCache) -> PagedCache:
        start = batch.starts[seq]
        context = batch.context[seq]
        end = context + batch.starts[seq + 1] - start

        def append_page(column: Array, cache: PagedCache) -> PagedCache:
            page_id = page_table[batch.req_indices[seq], column]
            positions = column * cache.page_tokens + jnp.arange(cache.page_tokens)
            is_new = jnp.expand_dims((context <= positions) & (positions < end), range(cache.token_axis + 1, 0))

            def splice(pool: Array, fresh: Array) -> Array:
                new = jnp.take(fresh, start + positions - context, axis=cache.token_axis, mode="clip")
                return _write_page(pool, layer, page_id, jnp.where(is_new, new, read_page(pool, layer, page_id)))

            return jax.tree.map(splice, cache, fresh)

        return lax.fori_loop(context // cache.page_tokens, (end - 1) // cache.page_tokens + 1, append_page, cache)

    return lax.fori_loop(0, batch.num_seqs, append_sequence, cache)


def _encode(cache: PagedCache, *, k: Array, v: Array) -> PagedCache:
    """One page that holds all the step's tokens."""
    heads = jnp.stack([k, v]).reshape(2, -1, cache.kv_heads, cache.head_dim).swapaxes(1, 2)
    if not cache.codec:
        return PagedCache(encode(heads, cache.pages.dtype))
    encode_head = functools.partial(turboquant.encode, cache.codec, cache.rotations(k.dtype))
    return PagedCache(*jax.vmap(encode_head, out_axes=1)(k=heads[KEYS], v=heads[VALUES]), codec=cache.codec)


def _decode(page: PagedCache) -> Array:
    """f32[KEYS or VALUES, kv_heads, page_tokens, head_dim]. With a codec they are still rotated."""
    if not page.codec:
        return decode(page.pages, jnp.float32)
    decode_head = functools.partial(turboquant.decode, page.codec, page.rotations(jnp.float32))
    return jnp.stack(jax.vmap(decode_head, in_axes=1)(*page.arrays)).swapaxes(2, 3)


def read_page(pages: Array, layer: Array, page_id: Array) -> Array:
    return _move(lambda page_id, pages: row_major(pages[layer, page_id]), page_id, pages)


def _write_page(pages: Array, layer: Array, page_id: Array, page: Array) -> Array:
    def write(page_id: Array, pages: Array, page: Array) -> Array:
        return lax.dynamic_update_slice(pages, row_major(page)[None, None], (layer, page_id, 0, 0, 0, 0))

    return _move(write, page_id, pages, page)


def _move(move: Callable[..., Array], page_id: Array, *arrays: Array) -> Array:
    """Call `move`, on a CPU with FP8 seen as bytes: there, XLA widens a whole FP8 array to move any part of it."""
    if arrays[0].dtype != FP8:
        return move(page_id, *arrays)

    def move_bytes(page_id: Array, *arrays: Array) -> Array:
        # Lifted out of the loop over pages, the change of type would copy the pool.
        page_id, arrays = lax.optimization_barrier((page_id, arrays))
        return move(page_id, *(array.view(jnp.uint8) for array in arrays)).view(FP8)

    return lax.platform_dependent(page_id, *arrays, cpu=move_bytes, default=move)


def row_major(page: Array) -> Array:
    """On a TPU, XLA would otherwise transpose the whole pool to suit what is done with one page."""
    return with_layout_constraint(page, Layout(major_to_minor=tuple(range(page.ndim))))


def _attend(cache: PagedCache, q: Array, positions: Array, page_table: Array, *, layer: Array, req_idx: Array) -> Array:
    """One sequence's queries, [tile, kv_heads, group, head_dim] at ascending `positions`, over its pages."""
    q = q.astype(jnp.float32) * cache.head_dim**-0.5

    def add_page(column: Array, softmax: Softmax) -> Softmax:
        largest, total, weighted = softmax
        page = _decode(jax.tree.map(lambda pool: read_page(pool, layer, page_table[req_idx, column]), cache))
        key_positions = column * cache.page_tokens + jnp.arange(cache.page_tokens)
        # A weight of zero would not hide a NaN in the page's unwritten tail.
        values = jnp.where(key_positions[:, None] <= positions[-1], page[VALUES], 0)
        scores = jnp.einsum("thgd,hsd->thgs", q, page[KEYS], precision="highest")
        scores = jnp.where(key_positions <= positions[:, None, None, None], scores, -jnp.inf)
        new_largest = jnp.maximum(largest, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - new_largest)
        fade = jnp.exp(largest - new_largest)
        total = fade * total + weights.sum(axis=-1, keepdims=True)
        weighted = fade * weighted + jnp.einsum("thgs,hsd->thgd", weights, values, precision="highest")
        return new_largest, total, weighted

    zeros = jnp.zeros_like(q[..., :1])
    empty = (zeros - jnp.inf, zeros, jnp.zeros_like(q))
    _, total, weighted = lax.fori_loop(0, positions[-1] // cache.page_tokens + 1, add_page, empty)
    return weighted / total
