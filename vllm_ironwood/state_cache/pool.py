"""One rank's state slots: how many hold each, and which prefix's state each has cached."""

from collections import OrderedDict
from collections.abc import Callable

from vllm_ironwood.kernels import NULL_STATE_SLOT
from vllm_ironwood.state_cache.eviction import StateHistory

# A rank may begin one conversation for each so many of its slots, before the next has to begin on another.
SLOTS_PER_START = 4


class SlotPool:
    """A prefix goes by the hash of its last block. A slot that nobody holds is free, even if its state is cached."""

    def __init__(self, slots: int) -> None:
        self.slots = slots  # with the null slot
        self.history = StateHistory(remembered_starts=max(slots // SLOTS_PER_START, 1))
        self.evictions = 0  # to make room
        self.eviction_listeners: list[Callable[[bytes], None]] = []
        self._holders = [0] * slots
        self._empty = list(range(slots - 1, NULL_STATE_SLOT, -1))
        self._evictable = OrderedDict[int, bytes]()  # the least recently used first
        self._slot_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}
        self._cached_twice: set[bytes] = set()

    @property
    def free_slots(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used_slots(self) -> int:
        return self.slots - 1 - self.free_slots

    def find(self, prefix: bytes) -> int | None:
        return self._slot_of.get(prefix)

    def is_held(self, slot: int) -> bool:
        return self._holders[slot] > 0

    def take(self) -> int:
        """Hold a free slot, whose state is lost."""
        if not self._empty:
            self._make_room(self.history.choose_victim(list(self._evictable.values())))
        return self.hold(self._empty.pop())

    def take_if_worth_it(self, prefix: bytes, *, last_read: int = NULL_STATE_SLOT) -> int | None:
        """Hold a free slot for this prefix's state, unless that state would be the first to be evicted.

        The caller holds `last_read` for one more step. If nobody else does, that step may as well write over it.
        """
        if self._empty:
            return self.take()
        replaceable = (
            [self._prefix_of[last_read]] if self._holders[last_read] == 1 and last_read in self._prefix_of else []
        )
        victim = self.history.choose_victim([*self._evictable.values(), *replaceable, prefix])
        if victim == prefix:
            return None
        if victim in replaceable:
            self._forget(victim)
            self.evictions += 1
            return self.hold(last_read)
        self._make_room(victim)
        return self.take()

    def hold(self, slot: int) -> int:
        self._holders[slot] += 1
        self._evictable.pop(slot, None)
        return slot

    def release(self, slot: int) -> None:
        self._holders[slot] -= 1
        if self.is_held(slot):
            return
        if slot in self._prefix_of:
            self._evictable[slot] = self._prefix_of[slot]
        else:
            self._empty.append(slot)

    def cache(self, prefix: bytes, slot: int) -> None:
        """A held slot has this prefix's state. If another has it already, that one stays."""
        if self._slot_of.setdefault(prefix, slot) == slot:
            self._prefix_of[slot] = prefix
        else:
            self._cached_twice.add(prefix)

    def withdraw(self, prefix: bytes) -> None:
        """Evict a state that the request which cached it no longer needs, unless another has cached it too."""
        if prefix not in self._cached_twice:
            self.evict(prefix)

    def refresh(self, prefix: bytes) -> None:
        if (slot := self._slot_of.get(prefix, NULL_STATE_SLOT)) in self._evictable:
            self._evictable.move_to_end(slot)

    def evict(self, prefix: bytes) -> None:
        """Unless it is held, or not cached."""
        if (slot := self._slot_of.get(prefix, NULL_STATE_SLOT)) in self._evictable:
            del self._evictable[slot]
            self._empty.append(slot)
            self._forget(prefix)

    def evict_all(self) -> None:
        for prefix in list(self._slot_of):
            self.evict(prefix)

    def _make_room(self, victim: bytes) -> None:
        self.evict(victim)
        self.evictions += 1

    def _forget(self, prefix: bytes) -> None:
        del self._prefix_of[self._slot_of.pop(prefix)]
        self._cached_twice.discard(prefix)
        for listener in self.eviction_listeners:
            listener(prefix)
