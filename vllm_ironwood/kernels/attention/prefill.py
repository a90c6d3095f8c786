"""Prefill spans. A matmul's rows are a few query heads, and within each all the tile's tokens.

That order needs no shuffling of queries or results. Tokens of the tile that are not the span's take part as zeros.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from vllm_ironwood.costs.attention import AttentionTiles
from vllm_ironwood.kernels.attention.readers import Block, Step
from vllm_ironwood.kernels.attention.softmax import Softmax, SoftmaxScratch
from vllm_ironwood.kernels.attention.spans import Ref, Span
from vllm_ironwood.kernels.attention.stream import Stream
from vllm_ironwood.specs import LANES

type Select = Callable[[Array, Array | int], Array]


def attend(scratch: SoftmaxScratch, q_vmem: Ref, out_vmem: Ref, stream: Stream, span: Span, buffer: Array) -> Array:
    """Write a span's results. Return the stream's next buffer."""
    kv_heads, rows, head_dim = scratch.q_vmem.shape
    tokens = stream.tiles.tile_tokens
    group = rows // tokens
    token = lax.broadcasted_iota(jnp.int32, (stream.tiles.chunk_heads, tokens, LANES), 1).reshape(-1, LANES)
    positions = span.position + jnp.clip(token, span.start, span.end - 1) - span.start
    softmax = Softmax(scratch, tokens, positions, span.keys)
    columns = [pl.ds(head * group * head_dim, group * head_dim) for head in range(kv_heads)]

    def read_queries(own: Select) -> None:
        for head in range(kv_heads):
            scratch.q_vmem[head] = jnp.concatenate(jnp.split(own(q_vmem[:, columns[head]], 0), group, axis=1))

    def write_results(copy: Array, own: Select) -> None:
        for head in range(kv_heads):
            result = jnp.concatenate(jnp.split(softmax.result(copy, head), group), axis=1)
            out_vmem[:, columns[head]] = own(result.astype(out_vmem.dtype), out_vmem[:, columns[head]])

    _on_own_tokens(read_queries, span, tokens)
    add_block = functools.partial(_add_block, softmax, stream.tiles)
    buffer, (copy, _) = stream.fold(add_block, (jnp.int32(0), jnp.int32(1)), buffer=buffer, keys=span.keys)
    _on_own_tokens(functools.partial(write_results, copy), span, tokens)
    return buffer


def _on_own_tokens(move: Callable[[Select], None], span: Span, tokens: int) -> None:
    """Call `move` with a way to choose between the span's tokens and the tile's others. Most spans have no others."""

    def select(own: Array, others: Array | int) -> Array:
        token = lax.broadcasted_iota(jnp.int32, own.shape, 0)
        return jnp.where((span.start <= token) & (token < span.end), own, others)

    lax.cond(span.end - span.start == tokens, lambda: move(lambda own, _: own), lambda: move(select))


def _add_block(
    softmax: Softmax, tiles: AttentionTiles, block: Block, state: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Take the largest unshifted steps that fit. From the first that fails to the span's end, take shifted ones."""
    end = jnp.minimum(softmax.keys - block.position, tiles.block_keys)
    smallest = tiles.prefill_keys[0]

    def fits(size: int, state: tuple[Array, Array, Array]) -> Array:
        start, _, in_range = state
        return (start + size - smallest < end) & (in_range == 1)

    def try_step(size: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, copy, _ = state
        in_range = softmax.try_unshifted(Step(block, start, size, smallest), copy)
        return start + in_range * size, copy ^ in_range, in_range

    progress = (jnp.int32(0), *state)
    for size in reversed(tiles.prefill_keys):
        progress = lax.while_loop(functools.partial(fits, size), functools.partial(try_step, size), progress)
    start, copy, in_range = progress

    @pl.loop(start, end, step=smallest)
    def _(start: Array) -> None:
        step = Step(block, start, smallest, smallest)
        pl.loop(0, softmax.scratch.q_vmem.shape[0])(lambda head: softmax.add(step, copy, [head]))

    return copy, in_range
