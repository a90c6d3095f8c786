"""Brings every span's keys and values into VMEM, a block of pages at a time, in the order that they are used.

While one block is in use, the pages of the next two are on their way, and so is the piece of the page table for the one
after them. The stream runs on across spans, sequences and tiles, so only the first block is waited for in full.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.attention import AttentionTiles
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.readers import Block
from vllm_ironwood.kernels.attention.spans import Ref, Sequences
from vllm_ironwood.specs import LANES

BUFFERS = 3
PAGES_PER_TRIP = 16  # a loop's branch costs as much as starting a DMA


def start_table_copy(table_hbm: Ref, req_idx: Array, column: Array, pieces_smem: Ref, piece: Array, sem: Ref) -> Array:
    """Fetch the LANES entries around `column`, the least that a DMA can. Return where that one will be in SMEM."""
    entries_hbm = table_hbm.at[req_idx, pl.ds(pl.multiple_of(column & -LANES, LANES), LANES)]
    pltpu.async_copy(entries_hbm, pieces_smem.at[pl.ds(pl.multiple_of(piece * LANES, LANES), LANES)], sem)
    return piece * LANES + (column & (LANES - 1))


def start_page_copy(source: PagedCache, destination: PagedCache, sem: Ref) -> None:
    for from_ref, to_ref in zip(source.arrays, destination.arrays, strict=True):
        pltpu.async_copy(from_ref, to_ref, sem)


def wait_for_copies(count: Array, most: int, sized_like: Callable[[int], Sequence[Ref]], sem: Ref) -> None:
    """Wait for `count` equal copies. A semaphore counts bytes, so one wait for each binary digit covers them all."""

    def wait(copies: int) -> None:
        for like in sized_like(copies):
            pltpu.make_async_copy(like, like, sem).wait()

    for digit in range(most.bit_length()):
        pl.when(count & (1 << digit) != 0)(functools.partial(wait, 1 << digit))


def divide(count: Array, power_of_two: int) -> Array:
    """A shift, because signed division takes the scalar unit several steps."""
    return count >> (power_of_two.bit_length() - 1)


class StreamScratch(NamedTuple):
    blocks_vmem: PagedCache  # BUFFERS pages of `block_keys`
    block_sems: Ref  # [BUFFERS]
    table_smem: Ref  # i32[BUFFERS * LANES]: the pieces of the page table that hold the blocks' pages
    table_sems: Ref  # [BUFFERS]
    entries_smem: Ref  # i32[BUFFERS]: where in those a block's first page is
    counts_smem: Ref  # i32[BUFFERS]: how many pages a block has; none after the last block
    next_block_smem: Ref  # i32[3]: the sequence, first token and first column of the next block to plan

    @classmethod
    def shapes(cls, cache: PagedCache, tiles: AttentionTiles) -> "StreamScratch":
        return cls(
            cache.buffers(BUFFERS, tokens=tiles.block_keys),
            pltpu.SemaphoreType.DMA((BUFFERS,)),
            pltpu.SMEM((BUFFERS * LANES,), jnp.int32),
            pltpu.SemaphoreType.DMA((BUFFERS,)),
            pltpu.SMEM((BUFFERS,), jnp.int32),
            pltpu.SMEM((BUFFERS,), jnp.int32),
            pltpu.SMEM((3,), jnp.int32),
        )


@dataclass(frozen=True)
class Stream:
    """Blocks take the buffers in turn. The caller keeps track of which holds the next."""

    seqs: Sequences
    table_hbm: Ref
    cache_hbm: PagedCache
    rotations_vmem: Ref
    scratch: StreamScratch
    tiles: AttentionTiles

    @property
    def page_tokens(self) -> int:
        return self.cache_hbm.page_tokens

    @property
    def block_pages(self) -> int:
        return self.tiles.block_keys // self.page_tokens

    def open(self) -> None:
        for field in range(3):
            self.scratch.next_block_smem[field] = 0
        pl.loop(0, BUFFERS)(self._plan)
        pl.loop(0, BUFFERS - 1)(self._fetch)

    def fold[T](self, add: Callable[[Block, T], T], state: T, *, buffer: Array, keys: Array) -> tuple[Array, T]:
        """Call `add(block, state)` on each block of the next span. Return the next buffer too.

        Past the span's `keys`, a block holds anything.
        """

        def add_block(carry: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            position, buffer, state = carry
            state = add(Block(self._take(buffer), self.rotations_vmem, position), state)
            return position + self.tiles.block_keys, jnp.where(buffer == BUFFERS - 1, 0, buffer + 1), state

        return lax.while_loop(lambda carry: carry[0] < keys, add_block, (jnp.int32(0), buffer, state))[1:]

    def _take(self, buffer: Array) -> PagedCache:
        """Plan this buffer's next block, refill the buffer that was last in use, and wait for this one."""
        block_vmem = self.scratch.blocks_vmem.at(buffer)
        sem = self.scratch.block_sems.at[buffer]
        count = self.scratch.counts_smem[buffer]
        self._plan(buffer)
        self._fetch(jnp.where(buffer == 0, BUFFERS - 1, buffer - 1))
        wait_for_copies(
            count, self.block_pages, lambda pages: block_vmem.at(tokens=slice(pages * self.page_tokens)).arrays, sem
        )
        return block_vmem

    def _plan(self, buffer: Array) -> None:
        """Note how many pages the next block has, ask for their ids, and move on to the block after it."""
        scratch = self.scratch
        seq, token, column = (scratch.next_block_smem[field] for field in range(3))
        scratch.counts_smem[buffer] = 0

        @pl.when(token < self.seqs.real_tokens())
        def _() -> None:
            span = self.seqs.span(seq, token, self.tiles.tile_tokens)
            req_idx = self.seqs.req_indices[seq]
            sem = scratch.table_sems.at[buffer]
            scratch.entries_smem[buffer] = start_table_copy(
                self.table_hbm, req_idx, column, scratch.table_smem, buffer, sem
            )
            pages_left = divide(span.keys - 1, self.page_tokens) + 1 - column
            scratch.counts_smem[buffer] = jnp.minimum(pages_left, self.block_pages)
            ends_span = pages_left <= self.block_pages
            scratch.next_block_smem[0] = jnp.where(ends_span, span.next_seq, seq)
            scratch.next_block_smem[1] = jnp.where(ends_span, span.end, token)
            scratch.next_block_smem[2] = jnp.where(ends_span, 0, column + self.block_pages)

    def _fetch(self, buffer: Array) -> None:
        scratch = self.scratch
        layer = self.seqs.layer[0]
        entry = scratch.entries_smem[buffer]
        count = scratch.counts_smem[buffer]
        sem = scratch.block_sems.at[buffer]

        def fetch_pages(trip: Array, pages: int) -> None:
            keys = pages * self.page_tokens
            first = entry + trip * pages
            trip_vmem = scratch.blocks_vmem.at(buffer, tokens=pl.ds(pl.multiple_of(trip * keys, keys), keys))
            for page in range(pages):
                page_vmem = trip_vmem.at(tokens=pl.ds(page * self.page_tokens, self.page_tokens))
                start_page_copy(self.cache_hbm.at(layer, scratch.table_smem[first + page]), page_vmem, sem)

        piece_smem = scratch.table_smem.at[:LANES]
        pl.when(count > 0)(pltpu.make_async_copy(piece_smem, piece_smem, scratch.table_sems.at[buffer]).wait)
        per_trip = min(PAGES_PER_TRIP, self.block_pages)
        trips = divide(count, per_trip)
        pl.loop(0, trips)(functools.partial(fetch_pages, pages=per_trip))
        pl.loop(trips * per_trip, count)(functools.partial(fetch_pages, pages=1))
