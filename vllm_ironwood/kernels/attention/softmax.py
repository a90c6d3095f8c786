"""Attention of a fixed set of queries, added up over steps of keys.

A softmax is the same whatever is subtracted from its scores; the usual running maximum only keeps the exponentials in
range. It also makes every weight wait for every score of its step, and in prefill the matrix units wait with them.
So there are two kinds of step. `add` subtracts the running maximum. `try_unshifted` subtracts nothing and reports
whether the sums stayed far inside float32's range, as they do while a query's largest score is within about +-40. It
reads one copy of the sums and writes the other, so a step that failed can be taken again by `add`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.readers import Reader, Step, reader_for
from vllm_ironwood.kernels.attention.spans import Ref
from vllm_ironwood.specs import LANES, SUBLANES

# Half of float32's exponents, which leaves the other half for the values and for the smallest weights that matter.
LARGEST_TOTAL = 2.0**64
# How many rows' scores are ready before the first are used. For a decode step that is all of them.
LEAD_ROWS = 512


class SoftmaxScratch(NamedTuple):
    """A query's shift and total are repeated in every lane."""

    q_vmem: Ref  # [kv_heads, rows, head_dim]
    shift_vmem: Ref  # f32[kv_heads, rows, LANES]: what is subtracted from the scores
    total_vmem: Ref  # f32[2, kv_heads, rows, LANES]: the sum of weights
    weighted_vmem: Ref  # f32[2, kv_heads, rows, head_dim]: the sum of weighted values

    @classmethod
    def shapes(cls, cache: PagedCache, rows: int, dtype: DTypeLike) -> "SoftmaxScratch":
        return cls(
            pltpu.VMEM((cache.kv_heads, rows, cache.head_dim), dtype),
            pltpu.VMEM((cache.kv_heads, rows, LANES), jnp.float32),
            pltpu.VMEM((2, cache.kv_heads, rows, LANES), jnp.float32),
            pltpu.VMEM((2, cache.kv_heads, rows, cache.head_dim), jnp.float32),
        )


@dataclass(frozen=True)
class Softmax:
    """The queries in `scratch.q_vmem`, multiplied a chunk of rows at a time."""

    scratch: SoftmaxScratch
    tokens: int  # the queries' positions are less than this far apart
    positions: Array  # i32[a chunk's rows, LANES]: each query's position, the same in every chunk
    keys: Array  # the largest position, plus one

    def add(self, step: Step, copy: Array | int, heads: Sequence[Array | int]) -> None:
        """Add the step to the sums of some KV `heads`, in place."""
        _, shift_vmem, total_vmem, weighted_vmem = self.scratch

        def add_scores(reader: Reader, rows: slice, scores: Array) -> None:
            part = reader.step
            head = reader.head
            total = part.so_far(total_vmem[copy, head, rows])
            old_shift = jnp.where(total > 0, shift_vmem[head, rows], -jnp.inf)
            shift = jnp.maximum(old_shift, scores.max(axis=1, keepdims=True))
            weights = jnp.exp2(scores - _widen(shift, part.size))
            fade = jnp.exp2(old_shift - shift)
            weighted = reader.weigh(weights)
            shift_vmem[head, rows] = shift
            total_vmem[copy, head, rows] = fade * total + weights.sum(axis=1, keepdims=True)
            old_weighted = _widen(fade, weighted.shape[1]) * part.so_far(weighted_vmem[copy, head, rows])
            weighted_vmem[copy, head, rows] = old_weighted + weighted

        # In parts, so that the maximum of one is found while the matrix units work on the others.
        long_parts = step.size > 2048 and not step.block.keys_vmem.codec
        parts = step.split(math.gcd(step.size, 2048 if long_parts else 1024))
        lead = LEAD_ROWS // len(self.positions) + 1
        self._overlap(self._scores, add_scores, itertools.product(parts, heads), lead=lead)

    def try_unshifted(self, step: Step, copy: Array) -> Array:
        """Write the sums, with this step added, to the other copy. Return 1 if they are good, and 0 if not.

        After a 0, `add` can carry on from `copy`.
        """
        _, shift_vmem, total_vmem, weighted_vmem = self.scratch
        totals = []

        def weigh(reader: Reader, rows: slice) -> Array:
            weights = jnp.exp2(self._scores(reader, rows))
            total = step.so_far(total_vmem[copy, reader.head, rows]) + weights.sum(axis=1, keepdims=True)
            total_vmem[1 - copy, reader.head, rows] = total
            totals.append(total)
            return weights.astype(self.scratch.q_vmem.dtype)

        def add_weights(reader: Reader, rows: slice, weights: Array) -> None:
            weighted = reader.weigh(weights)
            weighted_vmem[1 - copy, reader.head, rows] = step.so_far(weighted_vmem[copy, reader.head, rows]) + weighted

        self._overlap(weigh, add_weights, [(step, head) for head in range(shift_vmem.shape[0])], lead=2)
        total = jnp.concatenate(totals).reshape(-1, SUBLANES, LANES)
        is_good = (total.max(axis=0) < LARGEST_TOTAL) & (total.min(axis=0) > 1 / LARGEST_TOTAL)
        in_range = jnp.where(is_good, 1.0, 0.0).min().astype(jnp.int32)

        @pl.when(in_range == 0)
        def record_no_shift() -> None:
            shift_vmem[...] = jnp.zeros_like(shift_vmem)

        return in_range

    def result(self, copy: Array | int, head: int) -> Array:
        """f32[rows, head_dim]."""
        weighted = self.scratch.weighted_vmem[copy, head]
        return weighted * _widen(1 / self.scratch.total_vmem[copy, head], weighted.shape[1])

    def _overlap(self, first: Callable[..., Array], second: Callable[..., None], work: Iterable, *, lead: int) -> None:
        """Run two halves on each (step, head) a chunk at a time, `first` being `lead` chunks ahead.

        The compiler keeps matmuls in the order that they are written.
        """
        rows = self.scratch.q_vmem.shape[1]
        chunk_rows = len(self.positions)
        readers = itertools.starmap(self._reader, work)
        chunks = [(reader, slice(row, row + chunk_rows)) for reader in readers for row in range(0, rows, chunk_rows)]
        results = [first(*chunk) for chunk in chunks[:lead]]
        for index, chunk in enumerate(chunks):
            if index + lead < len(chunks):
                results.append(first(*chunks[index + lead]))
            second(*chunk, results[index])

    def _scores(self, reader: Reader, rows: slice) -> Array:
        """In powers of two, and -inf for keys after the query."""
        q = self.scratch.q_vmem[reader.head, rows]
        scores = reader.scores(q, q.shape[1] ** -0.5 * math.log2(math.e))
        distance = self.positions - lax.broadcasted_iota(jnp.int32, self.positions.shape, 1) - reader.step.position
        parts = jnp.split(scores, reader.step.size // LANES, axis=1)
        seen_by_all = reader.step.size - reader.step.overshoot - (self.tokens - 1)
        for index in range(max(seen_by_all // LANES, 0), len(parts)):
            parts[index] = jnp.where(distance >= index * LANES, parts[index], -jnp.inf)
        return jnp.concatenate(parts, axis=1)

    def _reader(self, step: Step, head: Array | int) -> Reader:
        q_vmem = self.scratch.q_vmem
        return reader_for(step.block.keys_vmem, rows=q_vmem.shape[1])(step, head, self.keys, q_vmem.dtype)


def _widen(per_row: Array, columns: int) -> Array:
    return jnp.tile(per_row, (1, columns // LANES))
