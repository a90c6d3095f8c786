"""The owner of one rank's recurrent states. It gives requests their slots, and keeps the states likely to be asked for.

A checkpoint is the state at a block's end, in a spare slot. One is taken where prompts stop sharing a prefix, at a
prompt's last block, and at each block of an answer, where it replaces the one before. With no spare slot it is skipped,
and so is one that is worth less than every state that it could replace.
Nothing, page or state, is cached before the step that computes it has ended, since that step may fail the request.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from vllm_ironwood.kernels import NULL_STATE_SLOT
from vllm_ironwood.specs import Deployment
from vllm_ironwood.state_cache.pool import SlotPool
from vllm_ironwood.state_cache.request import Request, confirmed_tokens
from vllm_ironwood.state_cache.shared_prefixes import SharedPrefixes
from vllm_ironwood.state_cache.writes import StateOrder, has_left, has_written

# For each other running request: its own, and the states of its prompt and answer in this turn and the last. With
# fewer, answers would push out the states of prompts, which save a hundred times as much.
SLOTS_TO_KEEP_ANSWERS = 5


class Phase(Enum):
    RESERVED = auto()  # before its first step. A load from host memory or a prefill server may be under way
    PREFILL = auto()  # it holds a checkpoint only until its next chunk is scheduled
    DECODE = auto()  # it holds its own slot alone
    CHECKPOINT = auto()  # it decodes across a block's end, and holds a checkpoint until no step can read that


class Checkpoint(NamedTuple):
    slot: int
    position: int


@dataclass(slots=True)
class _Entry:
    request: Request
    own_slot: int
    checkpoint: Checkpoint | None  # that the request reads, or is about to write
    phase: Phase = Phase.RESERVED
    prefill_end: int = 0
    next_block_end: int = 0  # in the answer
    last_in_prompt: bytes = b""  # the prefix whose state a next turn needs most
    last_in_answer: int = 0  # the position of the checkpoint that the next will replace


class _Chunk(NamedTuple):
    """Part of a prompt, in a step that has not ended."""

    entry: _Entry
    end: int
    checkpoint: Checkpoint | None  # the chunk holds its slot


class StateCache:
    """A request is reserved, started, scheduled in any number of steps, and released when it ends or is preempted."""

    def __init__(
        self, deployment: Deployment, *, slots: int, caching: bool, cache_pages: Callable[[Request, int], None]
    ) -> None:
        self._deployment = deployment
        self._block_tokens = deployment.paged.page_tokens
        self._caching = caching
        self._cache_pages = cache_pages
        self._entries: dict[str, _Entry] = {}
        self._in_flight: list[_Chunk] = []
        self._orders: dict[str, StateOrder] = {}
        self.pool = SlotPool(slots)
        self.shared_prefixes = SharedPrefixes(self._block_tokens)
        self.listeners: list[Callable[[Request, Checkpoint], None]] = []  # of each checkpoint that is kept or hit
        self.offloads = False  # a checkpoint is then worth taking even if it is evicted at once

    def __contains__(self, request: Request) -> bool:
        return request.request_id in self._entries

    def longest_hit(self, request: Request, limit: int) -> int:
        """The position of the request's last cached state, up to `limit`, which is a block's end."""
        positions = range(limit, 0, -self._block_tokens)
        return next((position for position in positions if self._find(request, position)), 0)

    def has_room(self, request: Request, *, hit: int) -> bool:
        cached = self._find(request, hit)
        takes_a_free_hit = cached is not None and not self.pool.is_held(cached.slot)
        return self.pool.free_slots >= 1 + takes_a_free_hit

    def reserve(self, request: Request, *, hit: int) -> None:
        if cached := self._find(request, hit):
            self.pool.hold(cached.slot)
        self._entries[request.request_id] = _Entry(request, self.pool.take(), cached)

    def slot_to_load(self, request: Request, position: int) -> int:
        """Where a reserved request's state is to arrive. At a block's end that is a spare slot, so it can be cached."""
        entry = self._entries[request.request_id]
        if self._caching and not position % self._block_tokens and self.pool.free_slots:
            entry.checkpoint = Checkpoint(self.pool.take(), position)
        return _slot_to_read(entry)

    def start(self, request: Request) -> None:
        """Its first chunk has been scheduled."""
        entry = self._entries[request.request_id]
        entry.phase = Phase.PREFILL
        entry.prefill_end = request.num_tokens
        entry.next_block_end = (request.num_tokens // self._block_tokens + 1) * self._block_tokens
        self._order(entry, first_slot=_slot_to_read(entry))
        if prefixes := request.block_hashes[: (request.num_tokens - 1) // self._block_tokens]:
            entry.last_in_prompt = prefixes[-1]
        self.pool.history.admit(prefixes)
        if entry.checkpoint:
            self._cache_pages(request, entry.checkpoint.position)
            self._keep(request, entry.checkpoint)
            self._announce(request, entry.checkpoint)

    def freeze(self, request: Request) -> int:
        """Before `plan`: discard the state after a prompt's last chunk, and return the slot of the one before it."""
        entry = self._entries[request.request_id]
        self._order(entry, checkpoint_slot=NULL_STATE_SLOT, checkpoint_at=request.num_prompt_tokens)
        return _slot_to_read(entry)

    def plan(self, scheduled: Iterable[str]) -> dict[str, StateOrder]:
        """Return the orders for a step whose schedule is final. Call `cache_ended_chunks` once it has ended."""
        last_read = []  # freed afterwards, since no sequence may write what another reads in the same step
        for request_id in scheduled if self._caching else ():
            entry = self._entries[request_id]
            if entry.phase is Phase.DECODE:
                if entry.request.num_computed_tokens >= entry.next_block_end:
                    self._plan_block_end(entry)
            elif entry.phase is Phase.PREFILL:
                last_read.append(entry.checkpoint)
                self._plan_chunk(entry)
            else:
                self._leave_checkpoint(entry)
        for checkpoint in last_read:
            self._release(checkpoint)
        orders = self._orders
        self._orders = {}
        return orders

    def cache_ended_chunks(self) -> None:
        """Requests that failed must be released first."""
        ended = self._pop_chunks(lambda chunk: chunk.end <= confirmed_tokens(chunk.entry.request))
        for entry, end, checkpoint in ended:
            self._cache_pages(entry.request, end)
            if checkpoint and not self._find(entry.request, end):
                self._keep(entry.request, checkpoint)
                self._announce(entry.request, checkpoint)
            self._release(checkpoint)
            if end >= entry.prefill_end:
                self.shared_prefixes.remove(entry.request)

    def release(self, request: Request) -> None:
        """Call it before the request's pages are freed."""
        if entry := self._entries.pop(request.request_id, None):
            if self._caching and entry.phase is not Phase.RESERVED:
                self._keep_last_states(entry)
            self._release(entry.checkpoint)
            self.pool.release(entry.own_slot)
        if request.is_finished():
            self.shared_prefixes.remove(request)

    def _plan_chunk(self, entry: _Entry) -> None:
        end = entry.request.num_computed_tokens
        read = entry.checkpoint
        entry.checkpoint = None
        if end in self.shared_prefixes.checkpoint_positions(entry.request) and not self._find(entry.request, end):
            self._order_checkpoint(entry, end, self._take_for_prompt(entry.request, end, read))
        if entry.checkpoint:
            self.pool.hold(entry.checkpoint.slot)
        self._in_flight.append(_Chunk(entry, end, entry.checkpoint))
        if end >= entry.prefill_end:
            entry.phase = Phase.CHECKPOINT if entry.checkpoint else Phase.DECODE

    def _plan_block_end(self, entry: _Entry) -> None:
        """The scheduler counts every draft as accepted, so it reaches a block's end no later than the devices do."""
        self.pool.refresh(entry.last_in_prompt)  # or it would age while its answer is written
        running = sum(other.phase is not Phase.RESERVED for other in self._entries.values())
        if SLOTS_TO_KEEP_ANSWERS * (running - 1) < self.pool.slots:
            self.pool.withdraw(self._prefix(entry.request, entry.last_in_answer))
            self._order_checkpoint(entry, entry.next_block_end, self._take_for_answer())
        if entry.checkpoint:
            entry.phase = Phase.CHECKPOINT
        entry.next_block_end += self._block_tokens

    def _leave_checkpoint(self, entry: _Entry) -> None:
        assert entry.checkpoint
        confirmed = confirmed_tokens(entry.request)
        replay_tokens = self._deployment.recurrent.replay_tokens
        if has_left(entry.checkpoint.position, confirmed=confirmed, replay_tokens=replay_tokens):
            self._keep_answer(entry)
            self._release(entry.checkpoint)
            entry.checkpoint = None
            entry.phase = Phase.DECODE

    def _keep_last_states(self, entry: _Entry) -> None:
        self.cache_ended_chunks()
        for chunk in self._pop_chunks(lambda chunk: chunk.entry is entry):
            self._release(chunk.checkpoint)
        self._keep_answer(entry)
        if entry.request.is_finished() and (last := self._find(entry.request, entry.last_in_answer)):
            self._announce(entry.request, last)
        self.pool.refresh(self._prefix(entry.request, entry.last_in_answer))
        self.pool.refresh(entry.last_in_prompt)

    def _keep_answer(self, entry: _Entry) -> None:
        """Cache all confirmed pages, and the answer's checkpoint if that is sure to have been written."""
        confirmed = confirmed_tokens(entry.request)
        self._cache_pages(entry.request, confirmed)
        checkpoint = entry.checkpoint if entry.phase is Phase.CHECKPOINT else None
        decode_tokens = self._deployment.decode_tokens
        if checkpoint and has_written(checkpoint.position, confirmed=confirmed, decode_tokens=decode_tokens):
            self._keep(entry.request, checkpoint)
            entry.last_in_answer = checkpoint.position

    def _take_for_prompt(self, request: Request, position: int, read: Checkpoint | None) -> int | None:
        if not self.pool.free_slots:
            return None
        awaited = self.shared_prefixes.awaited_positions(request)
        if self.offloads or position in awaited:
            return self.pool.take()
        prefix = self._prefix(request, position)
        self._remember(request, prefix)  # even if it is skipped, so that the wait for its next turn is seen
        last_read = read.slot if read and read.position not in awaited else NULL_STATE_SLOT
        return self.pool.take_if_worth_it(prefix, last_read=last_read)

    def _take_for_answer(self) -> int | None:
        """Its block has no hash yet."""
        if not self.pool.free_slots:
            return None
        return self.pool.take() if self.offloads else self.pool.take_if_worth_it(b"")

    def _order_checkpoint(self, entry: _Entry, position: int, slot: int | None) -> None:
        if slot:
            entry.checkpoint = Checkpoint(slot, position)
            self._order(entry, checkpoint_slot=slot, checkpoint_at=position)

    def _order(self, entry: _Entry, **fields: int) -> None:
        request_id = entry.request.request_id
        self._orders[request_id] = self._orders.get(request_id, StateOrder(entry.own_slot))._replace(**fields)

    def _keep(self, request: Request, checkpoint: Checkpoint) -> None:
        prefix = self._prefix(request, checkpoint.position)
        self.pool.cache(prefix, checkpoint.slot)
        self._remember(request, prefix)

    def _remember(self, request: Request, prefix: bytes) -> None:
        self.pool.history.keep(prefix, ends_a_prompt=prefix == self._prefix(request, request.num_prompt_tokens - 1))

    def _announce(self, request: Request, checkpoint: Checkpoint) -> None:
        for listener in self.listeners:
            listener(request, checkpoint)

    def _release(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.pool.release(checkpoint.slot)

    def _pop_chunks(self, is_wanted: Callable[[_Chunk], bool]) -> list[_Chunk]:
        popped = [chunk for chunk in self._in_flight if is_wanted(chunk)]
        self._in_flight = [chunk for chunk in self._in_flight if not is_wanted(chunk)]
        return popped

    def _find(self, request: Request, position: int) -> Checkpoint | None:
        slot = self.pool.find(self._prefix(request, position))
        return Checkpoint(slot, position) if slot else None

    def _prefix(self, request: Request, position: int) -> bytes:
        """The hash of the whole blocks before `position`; empty if there are none."""
        blocks = position // self._block_tokens
        return request.block_hashes[blocks - 1] if blocks else b""


def _slot_to_read(entry: _Entry) -> int:
    """In a prompt, where every chunk writes."""
    return entry.checkpoint.slot if entry.checkpoint else entry.own_slot
