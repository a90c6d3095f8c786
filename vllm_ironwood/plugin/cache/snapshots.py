"""Fills one rank's prefix cache: every page, but only the few recurrent states that are likely to be asked for.

A snapshot is a state at a block's end, which the devices write to a spare slot. One is taken where a prompt branches
and at its last block, and at each block of an answer, where it replaces the one before. With no spare slot it is left
out, and so is an answer's while slots are scarce. A request holds a cached slot only while a step may still read it.

Nothing is cached before the step that computes it has ended, since that step may fail the request.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from vllm_ironwood.plugin.cache.pools import STATES
from vllm_ironwood.plugin.cache.shared_prefixes import Branches, done_tokens
from vllm_ironwood.runner.plan import StateCheckpoint
from vllm_ironwood.specs.deployment import Deployment


@dataclass(slots=True)
class _Running:
    request: Request
    prefill_end: int
    next_block_end: int  # in the answer
    due: int = 0  # nothing is to be done before this many tokens are scheduled; 0 throughout the prefill
    held: KVCacheBlock | None = None  # the cached slot, or the snapshot, that the request reads or is about to
    held_at: int = 0  # the position of a snapshot in the answer that is not in the cache yet
    last_in_prompt: int = 0  # the position of the state that a next turn needs most
    last_in_answer: int = 0  # the position of the one that the next will replace


class _Chunk(NamedTuple):
    """Part of a prompt, in a step that has not ended."""

    running: _Running
    end: int
    snapshot: list[KVCacheBlock]  # the slot, if there is one. The chunk holds it


# For each other running request: its own, and the states of its prompt and answer in this turn and the last. With
# fewer, answers would push out the states of prompts, which save a hundred times as much.
SLOTS_TO_KEEP_ANSWERS = 5


class Snapshots:
    def __init__(self, cache: KVCacheManager, branches: Branches, deployment: Deployment) -> None:
        self._cache, self._branches, self._deployment = cache, branches, deployment
        states = cache.coordinator.single_type_managers[STATES]
        self._pool, self._slots_of, self._block_tokens = states.block_pool, states.req_to_blocks, states.block_size
        self._running: dict[str, _Running] = {}
        self._in_flight: list[_Chunk] = []
        # They hear of each state that is cached to stay, or found there: the request, the position and the slot.
        self.listeners: list[Callable[[Request, int, KVCacheBlock], None]] = []

    def admit(self, request: Request, cached_tokens: int) -> None:
        *cached, _ = self._slots_of[request.request_id]
        block_end = (request.num_tokens // self._block_tokens + 1) * self._block_tokens
        running = self._running[request.request_id] = _Running(request, request.num_tokens, block_end)
        self._pool.history.admit(request.block_hashes[: (request.num_tokens - 1) // self._block_tokens])
        if cached:
            (running.held,) = cached
            self._cache.cache_blocks(request, cached_tokens)
            if running.held.block_hash is None:  # it was loaded
                self._publish(request, cached_tokens, running.held)
            self.on_kept(request, cached_tokens, running.held)

    def plan(self, scheduled: Iterable[str]) -> dict[str, StateCheckpoint]:
        """Call it once a step's schedule is final, and `cache_ended_chunks` once the step has ended."""
        orders, read_for_the_last_time = {}, list[KVCacheBlock]()
        for name in scheduled:
            running = self._running[name]
            end = running.request.num_computed_tokens
            if end < running.due:
                continue
            if not running.due:
                read_for_the_last_time += self._let_go(running)
                order = self._after_chunk(running, end)
            else:
                order = self._after_decode(running, end)
            if order:
                orders[name] = order
        self._pool.free_blocks(read_for_the_last_time)
        return orders

    def cache_ended_chunks(self) -> None:
        """Requests that failed must be released first."""
        for running, end, snapshot in self._take_chunks(lambda chunk: chunk.end <= done_tokens(chunk.running.request)):
            request = running.request
            self._cache.cache_blocks(request, end)
            if snapshot and not self._find(request, end):
                self._publish(request, end, *snapshot)
                self.on_kept(request, end, *snapshot)
            self._pool.free_blocks(snapshot)
            if end >= running.prefill_end:
                self._branches.remove(request)

    def count_slots_in_flight(self) -> int:
        return sum(len(chunk.snapshot) for chunk in self._in_flight)

    def slot_to_read(self, request: Request) -> KVCacheBlock:
        """Before `plan`: where the state is that a prompt's chunk starts from."""
        running = self._running.get(request.request_id)
        return (running and running.held) or self._slots_of[request.request_id][-1]

    def release(self, request: Request) -> None:
        """Before its blocks are freed. Within one row of its position, a snapshot may not have been written yet."""
        if running := self._running.pop(request.request_id, None):
            self.cache_ended_chunks()
            for chunk in self._take_chunks(lambda chunk: chunk.running is running):
                self._pool.free_blocks(chunk.snapshot)
            self._cache.cache_blocks(request, done := done_tokens(request))
            if running.held_at and done >= running.held_at + self._deployment.drafts:
                self._publish_in_answer(running)
            if running.last_in_answer and request.is_finished():
                for slot in self._find(request, running.last_in_answer):
                    self.on_kept(request, running.last_in_answer, slot)
            self._requeue(request, running.last_in_answer)
            self._requeue(request, running.last_in_prompt)

    def _take_chunks(self, is_wanted: Callable[[_Chunk], bool]) -> list[_Chunk]:
        taken = list(filter(is_wanted, self._in_flight))
        self._in_flight = list(itertools.filterfalse(is_wanted, self._in_flight))
        return taken

    def _after_chunk(self, running: _Running, end: int) -> StateCheckpoint | None:
        request = running.request
        is_wanted = end in self._branches.stops(request) and not self._find(request, end)
        order = self._take(running, end) if is_wanted else None
        snapshot = [running.held] if order else []
        self._pool.touch(snapshot)
        self._in_flight.append(_Chunk(running, end, snapshot))
        if end >= running.prefill_end:
            running.due = running.next_block_end
            running.last_in_prompt = (end - 1) // self._block_tokens * self._block_tokens
        return order

    def _after_decode(self, running: _Running, end: int) -> StateCheckpoint | None:
        """`end` counts every draft as standing, so it reaches a block's end no later than the devices do."""
        order, done = None, done_tokens(running.request)
        if running.held and done > running.held_at + self._deployment.recurrent.replay_tokens:
            self._cache.cache_blocks(running.request, done)
            self._publish_in_answer(running)
            self._pool.free_blocks(self._let_go(running))
        elif end >= running.next_block_end:
            self._requeue(running.request, running.last_in_prompt)  # or it would age while its answer is written
            if SLOTS_TO_KEEP_ANSWERS * (len(self._running) - 1) < self._pool.num_gpu_blocks:
                self._requeue(running.request, running.last_in_answer, evict_first=True)
                if order := self._take(running, running.next_block_end):
                    running.held_at = order.position
            running.next_block_end += self._block_tokens
        running.due = 1 if running.held else running.next_block_end
        return order

    def on_kept(self, request: Request, position: int, slot: KVCacheBlock) -> None:
        for listener in self.listeners:
            listener(request, position, slot)

    def _take(self, running: _Running, position: int) -> StateCheckpoint | None:
        if not self._pool.get_num_free_blocks():
            return None
        (slot,) = self._pool.get_new_blocks(1)
        self._slots_of[running.request.request_id].append(slot)
        running.held = slot
        return StateCheckpoint(slot.block_id, position)

    def _let_go(self, running: _Running) -> Iterable[KVCacheBlock]:
        slot, running.held = running.held, None
        if slot is None:
            return []
        self._slots_of[running.request.request_id].remove(slot)
        return [slot]

    def _publish(self, request: Request, position: int, slot: KVCacheBlock) -> None:
        blocks = position // self._block_tokens
        self._pool.cache_full_blocks(request, [slot] * blocks, blocks - 1, blocks, self._block_tokens, STATES)
        ends_a_prompt = blocks == (request.num_prompt_tokens - 1) // self._block_tokens
        self._pool.history.keep(request.block_hashes[blocks - 1], ends_a_prompt=ends_a_prompt)

    def _publish_in_answer(self, running: _Running) -> None:
        self._publish(running.request, running.held_at, running.held)
        running.last_in_answer = running.held_at
        running.held_at = 0

    def _requeue(self, request: Request, position: int, *, evict_first: bool = False) -> None:
        """Make a state the last to be evicted, or the first, if it is cached."""
        slots = self._find(request, position) if position else []
        self._pool.touch(slots)
        self._pool.free_blocks(slots, evict_first=evict_first)

    def _find(self, request: Request, position: int) -> list[KVCacheBlock]:
        return self._pool.get_cached_block(request.block_hashes[position // self._block_tokens - 1], [STATES]) or []
