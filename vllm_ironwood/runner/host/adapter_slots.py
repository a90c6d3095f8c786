"""Which adapter each of the devices' slots holds. An adapter stays until its slot is needed for another."""

from collections.abc import Collection

from vllm_ironwood.specs import Adapter


class AdapterSlots:
    """Slots count from 1, since a token without an adapter has 0."""

    def __init__(self, slots: int) -> None:
        self._keys: dict[int, str | None] = dict.fromkeys(range(1, slots + 1))  # the least recently used first
        self._unsent: dict[int, Adapter] = {}

    def place(self, adapter: Adapter, *, in_use: Collection[int]) -> int:
        """The scheduler never runs more adapters than there are slots."""
        slot = next((slot for slot, key in self._keys.items() if key == adapter.key), None)
        if slot is None:
            slot = next(slot for slot in self._keys if slot not in in_use)
            self._unsent[slot] = adapter
        del self._keys[slot]
        self._keys[slot] = adapter.key
        return slot

    def take_unsent(self) -> dict[int, Adapter]:
        """By slot, the adapters that have to go to the devices."""
        unsent = self._unsent
        self._unsent = {}
        return unsent

    def clear(self) -> None:
        self._keys = dict.fromkeys(self._keys)
