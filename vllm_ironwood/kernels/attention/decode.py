"""Decode spans. A matmul's rows are the span's few tokens, and within each the query heads of one KV head.

So few rows leave the matrix units loading keys and values nearly all the time, and only a step's fixed cost can be
saved: each block is one step.
"""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.attention import AttentionTiles
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.readers import Block, Step
from vllm_ironwood.kernels.attention.softmax import Softmax, SoftmaxScratch
from vllm_ironwood.kernels.attention.spans import Ref, Span
from vllm_ironwood.kernels.attention.stream import Stream
from vllm_ironwood.specs import LANES, PACKED_ROWS, SUBLANES


class DecodeScratch(NamedTuple):
    softmax: SoftmaxScratch
    by_token_vmem: Ref  # f32[tile_tokens + decode_tokens - 1, kv_heads, padded group, head_dim]: queries, then results

    @classmethod
    def shapes(cls, cache: PagedCache, q: Array, tiles: AttentionTiles, decode_tokens: int) -> "DecodeScratch":
        group = pl.cdiv(q.shape[1] // (cache.kv_heads * cache.head_dim), SUBLANES) * SUBLANES
        return cls(
            SoftmaxScratch.shapes(cache, decode_tokens * group, q.dtype),
            pltpu.VMEM((tiles.tile_tokens + decode_tokens - 1, cache.kv_heads, group, cache.head_dim), jnp.float32),
        )


def split_tokens(scratch: DecodeScratch, q_vmem: Ref, tokens: Array) -> None:
    """Give each of the tile's first `tokens` registers of its own, with a head in each row."""
    _, kv_heads, _, head_dim = scratch.by_token_vmem.shape

    @pl.loop(0, tokens, step=PACKED_ROWS)
    def split(first: Array) -> None:
        packed = pl.ds(pl.multiple_of(first, PACKED_ROWS), PACKED_ROWS)
        q = q_vmem[packed].astype(jnp.float32).reshape(PACKED_ROWS, kv_heads, -1, head_dim)
        scratch.by_token_vmem[packed, :, : q.shape[2]] = q


def attend(scratch: DecodeScratch, stream: Stream, span: Span, buffer: Array) -> Array:
    """Replace a span's queries by their results. Return the stream's next buffer."""
    q_vmem = scratch.softmax.q_vmem
    sizes = stream.tiles.decode_keys
    kv_heads, rows, head_dim = q_vmem.shape
    group = scratch.by_token_vmem.shape[2]
    count = rows // group
    tokens = pl.ds(span.start, count)
    token = lax.broadcasted_iota(jnp.int32, (count, group, LANES), 0).reshape(rows, LANES)
    softmax = Softmax(scratch.softmax, count, jnp.minimum(span.position + token, span.keys - 1), span.keys)
    for head in range(kv_heads):
        q_vmem[head] = scratch.by_token_vmem[tokens, head].reshape(rows, head_dim).astype(q_vmem.dtype)

    def add_block(block: Block, _: None) -> None:
        steps = [Step(block, 0, size, size - less) for less, size in itertools.pairwise((0, *sizes))]
        smallest_to_cover = sum(jnp.int32(span.keys - block.position > size) for size in sizes[:-1])
        lax.switch(smallest_to_cover, [functools.partial(softmax.add, step, 0, range(kv_heads)) for step in steps])

    buffer, _ = stream.fold(add_block, None, buffer=buffer, keys=span.keys)

    is_own = lax.broadcasted_iota(jnp.int32, (count, group, head_dim), 0) < span.end - span.start
    for head in range(kv_heads):
        result = softmax.result(0, head).reshape(is_own.shape)
        scratch.by_token_vmem[tokens, head] = jnp.where(is_own, result, scratch.by_token_vmem[tokens, head])
    return buffer


def join_tokens(scratch: DecodeScratch, out_vmem: Ref, tokens: Array) -> None:
    """The inverse of `split_tokens`, for the results."""
    _, kv_heads, _, head_dim = scratch.by_token_vmem.shape
    group = out_vmem.shape[1] // (kv_heads * head_dim)

    @pl.loop(0, tokens, step=PACKED_ROWS)
    def join(first: Array) -> None:
        packed = pl.ds(pl.multiple_of(first, PACKED_ROWS), PACKED_ROWS)
        out = scratch.by_token_vmem[packed, :, :group].reshape(PACKED_ROWS, -1)
        is_decode = first + lax.broadcasted_iota(jnp.int32, out.shape, 0) < tokens
        out_vmem[packed] = jnp.where(is_decode, out, 0).astype(out_vmem.dtype)
