"""Chooses the cached state that a new one replaces.

That is the least recently used one, while states outlast the usual wait for a next turn. With more conversations than
slots, that rule would drop each state just before its turn, and nothing would hit. Then the states that save least go
first, and after them the one whose next turn is farthest off, so that the others stay until they are asked for.
"""

import math
import statistics
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

REMEMBERED_STATES = 32_768  # evicted ones too, or no wait could be seen to be longer than the cache lasts
REMEMBERED_WAITS = 32
OVERDUE_WAITS = 4


@dataclass(slots=True)
class _State:
    last_used: int
    ends_a_prompt: bool  # and no later prompt has gone on past it
    hits: int = 0
    wait: int | None = None  # between its conversation's last two turns

    @property
    def is_shared_prefix(self) -> bool:
        return not self.ends_a_prompt and self.hits > 1

    @property
    def saves_little(self) -> bool:
        """An answer's state, or an earlier turn's: the same conversation has one at the end of its latest prompt."""
        return not self.ends_a_prompt and not self.is_shared_prefix


class StateHistory:
    """States go by the hashes of their last blocks, and time is counted in admitted requests."""

    def __init__(self, *, remembered_starts: int) -> None:
        # When the last conversations began here. These compare between ranks, so they are by the clock.
        self.starts_ns = deque([0] * remembered_starts, maxlen=remembered_starts)
        self._states: OrderedDict[bytes, _State] = OrderedDict()
        self._waits: deque[int] = deque(maxlen=REMEMBERED_WAITS)
        self._now = 0

    def is_next_turn(self, prefixes: Sequence[bytes]) -> bool:
        """Whether a prompt with these prefixes goes on from the latest one of a conversation."""
        return any(prefix in self._states and self._states[prefix].ends_a_prompt for prefix in reversed(prefixes))

    def admit(self, prefixes: Sequence[bytes]) -> None:
        """`prefixes` are all that the request could hit. The longest that ever had a state counts as hit."""
        self._now += 1
        if prefixes and not self.is_next_turn(prefixes):
            self.starts_ns.append(time.monotonic_ns())
        known = [prefix for prefix in prefixes if prefix in self._states]
        for prefix in known:
            self._states[prefix].ends_a_prompt &= prefix == prefixes[-1]
        if known:
            longest = self._states[known[-1]]
            longest.hits += 1
            if not longest.is_shared_prefix:
                self._waits.append(self._now - longest.last_used)
                self._states.setdefault(prefixes[-1], _State(self._now, ends_a_prompt=True)).wait = self._waits[-1]
        for prefix in known:
            if prefix == known[-1] or self._states[prefix].is_shared_prefix:
                self._use(prefix)
        while len(self._states) > REMEMBERED_STATES:
            self._states.popitem(last=False)

    def keep(self, prefix: bytes, *, ends_a_prompt: bool) -> None:
        self._states.setdefault(prefix, _State(self._now, ends_a_prompt))
        self._use(prefix)

    def choose_victim(self, cached: Sequence[bytes]) -> bytes:
        """`cached` has the least recently used first."""
        states = {prefix: self._states.get(prefix, _State(0, ends_a_prompt=False)) for prefix in cached}
        waits = self._waits or [0]
        usual_wait = statistics.median(waits)
        oldest = cached[0]
        oldest_age = self._now - states[oldest].last_used
        if oldest_age >= 2 * usual_wait:
            return oldest
        if lesser := [prefix for prefix, state in states.items() if state.saves_little]:
            return lesser[0]
        if oldest_age > max(waits):
            return oldest
        others = [prefix for prefix, state in states.items() if not state.is_shared_prefix]
        return max(others, key=lambda prefix: self._next_turn(states[prefix], usual_wait), default=oldest)

    def _next_turn(self, state: _State, usual_wait: float) -> float:
        """A conversation keeps its own pace. One that is long overdue has ended."""
        if state.wait is None:
            return state.last_used + usual_wait
        return math.inf if self._now - state.last_used > OVERDUE_WAITS * state.wait else state.last_used + state.wait

    def _use(self, prefix: bytes) -> None:
        self._states[prefix].last_used = self._now
        self._states.move_to_end(prefix)
