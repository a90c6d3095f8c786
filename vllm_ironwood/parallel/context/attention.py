"""Attention over a split chunk. The owner stores all slices' keys and values, and lends its pages to the rest."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.split import LENT_TOKENS
from vllm_ironwood.kernels import Kernels, PagedCache, RaggedBatch
from vllm_ironwood.kernels.attention.reference import read_page, row_major
from vllm_ironwood.parallel.context.split import Split, one_prefill, without_slice
from vllm_ironwood.specs import round_up


def paged_attention(
    kernels: Kernels,
    split: Split,
    cache: PagedCache,
    q: Array,
    *,
    k: Array,
    v: Array,
    page_table: Array,
    layer: Array,
    batch: RaggedBatch,
) -> tuple[Array, PagedCache]:
    req_idx = batch.req_indices[-1]
    slice_q, slice_k, slice_v = map(split.own_slice, (q, k, v))
    # Every write comes before every read. XLA would otherwise copy the pool, to keep the two apart.
    cache = _append_chunk(kernels, split, cache, slice_k, slice_v, page_table=page_table, layer=layer, req_idx=req_idx)
    others, cache = kernels.paged_attention(
        cache, q, k=k, v=v, page_table=page_table, layer=layer, batch=without_slice(batch)
    )
    lent = _lend_pages(split, cache, page_table[req_idx], layer=layer)
    in_order = jnp.minimum(jnp.arange(page_table.shape[1]), lent.pages.shape[1] - 1)[None]
    own_slice = one_prefill(split.tokens[split.member], context=split.context[split.member])
    # The kernel appends the slice to the copy, which already has the same values there.
    mixed, _ = kernels.paged_attention(
        lent, slice_q, k=slice_k, v=slice_v, page_table=in_order, layer=jnp.int32(0), batch=own_slice
    )
    return split.join(others, mixed), cache


def append_pages(
    kernels: Kernels,
    split: Split,
    cache: PagedCache,
    *,
    k: Array,
    v: Array,
    page_table: Array,
    layer: Array,
    batch: RaggedBatch,
) -> PagedCache:
    cache = kernels.append_pages(cache, k=k, v=v, page_table=page_table, layer=layer, batch=without_slice(batch))
    k, v = map(split.own_slice, (k, v))
    return _append_chunk(kernels, split, cache, k, v, page_table=page_table, layer=layer, req_idx=batch.req_indices[-1])


def _append_chunk(
    kernels: Kernels,
    split: Split,
    cache: PagedCache,
    k: Array,
    v: Array,
    *,
    page_table: Array,
    layer: Array,
    req_idx: Array,
) -> PagedCache:
    """The slices go in as one sequence, because two sequences must not write to the same page."""
    slices = split.all_gather(jnp.stack([k, v]))
    chunk = jnp.zeros((2, split.size * len(k), k.shape[1]), k.dtype)
    for member in (*range(split.size), split.owner):  # each covers the padding of the one before
        chunk = lax.dynamic_update_slice_in_dim(chunk, slices[member], split.context[member] - split.chunk_context, 1)
    batch = one_prefill(jnp.where(split.is_owner, split.tokens.sum(), 0), context=split.chunk_context, req_idx=req_idx)
    return kernels.append_pages(cache, k=chunk[0], v=chunk[1], page_table=page_table, layer=layer, batch=batch)


def _lend_pages(split: Split, cache: PagedCache, page_ids: Array, *, layer: Array) -> PagedCache:
    """On every rank, a pool of one layer that holds the prompt's pages in order, up to the chunk's end."""
    round_pages = LENT_TOKENS // cache.page_tokens
    pages = round_up(min(len(page_ids), cache.pages.shape[1]), round_pages)

    def lend_round(number: Array, lent: PagedCache) -> PagedCache:
        first = number * round_pages
        ids = lax.dynamic_slice_in_dim(page_ids, first, round_pages)

        def lend(pool: Array, copy: Array) -> Array:
            block = split.broadcast(jnp.stack([read_page(pool, layer, page_id) for page_id in ids]))
            return lax.dynamic_update_slice_in_dim(copy, row_major(block)[None], first, axis=1)

        return jax.tree.map(lend, cache, lent)

    empty = jax.tree.map(lambda pool: lax.empty((1, pages, *pool.shape[2:]), pool.dtype), cache)
    return lax.fori_loop(0, -(-split.longest // LENT_TOKENS), lend_round, empty)
