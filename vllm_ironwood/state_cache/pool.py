"""One rank's state slots: how many hold each, and which prefix's state each has cached."""

from collections import OrderedDict
from collections.abc import Callable

from vllm_ironwood.kernels import NULL_STATE_SLOT
from vllm_ironwood.state_cache.eviction import StateHistory


class SlotPool:
    """A prefix goes by the hash of its last block. A slot that nobody holds is free, even if its state is cached."""

    def __init__(self, slots: int) -> None:
        self.slots = slots  # with the null slot
        self.history = StateHistory()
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

    def find(self, prefix: bytes) -> int | None:
        return self._slot_of.get(prefix)

    def is_held(self, slot: int) -> bool:
        return self._holders[slot] > 0

    def take(self) -> int:
        """Hold a free slot, whose state is lost."""
        if not self._empty:
            self.evict(self.history.choose_victim(list(self._evictable.values())))
        return self.hold(self._empty.pop())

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
            del self._evictable[slot], self._prefix_of[slot], self._slot_of[prefix]
            self._cached_twice.discard(prefix)
            self._empty.append(slot)
            for listener in self.eviction_listeners:
                listener(prefix)

    def evict_all(self) -> None:
        for prefix in list(self._slot_of):
            self.evict(prefix)
