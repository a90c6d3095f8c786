"""Which blocks are in host memory, for all ranks. The worker has their contents.

A prefix is always used whole, and let go from its end. So a state is evicted before the pages that it needs, and a page
before the one that precedes it.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm.v1.request import Request

from vllm_ironwood.plugin.transfer.orders import Key


class Stored(NamedTuple):
    """These pages of the request have arrived, and so has the state after the first `pages.stop` blocks."""

    request: Request
    pages: range  # it is empty if they were all there


class HostIndex:
    def __init__(self, capacity_bytes: int, *, page_bytes: int, state_bytes: int) -> None:
        self.listeners: list[Callable[[Stored | Key], None]] = []  # a key is that of an evicted block
        self._capacity_bytes = capacity_bytes
        self._bytes_of = {False: page_bytes, True: state_bytes}
        self._idle = OrderedDict[Key, None]()  # the first is the next to go
        self._users = Counter[Key]()  # of the blocks that are being copied, and of those before them
        self._unwritten = set[Key]()
        self._used_bytes = self._idle_bytes = 0
        self.evicted: list[Key] = []

    def look_up(self, block_hashes: Sequence[bytes]) -> tuple[int, int]:
        """How many of these blocks can be restored, with a state at their end; and how many have their pages here."""
        restorable = pages = 0
        while pages < len(block_hashes) and self._is_ready(Key(block_hashes[pages], False)):
            pages += 1
            if self._is_ready(Key(block_hashes[pages - 1], True)):
                restorable = pages
        return restorable, pages

    def missing(self, prefix: Sequence[Key]) -> list[Key]:
        """They are the last of the prefix."""
        return [key for key in prefix if key not in self._idle and key not in self._users]

    def hold(self, prefix: Sequence[Key]) -> bool:
        """Keep the prefix from eviction, and make room for what is missing of it. Do nothing if there is no room."""
        newly_held = [key for key in prefix if key not in self._users]
        if self._used_bytes - self._idle_bytes + self._bytes(*newly_held) > self._capacity_bytes:
            return False
        for key in newly_held:
            if key in self._idle:
                del self._idle[key]
                self._idle_bytes -= self._bytes(key)
            else:
                self._unwritten.add(key)
                self._used_bytes += self._bytes(key)
        self._users.update(prefix)
        while self._used_bytes > self._capacity_bytes:
            self._evict()
        return True

    def mark_written(self, stored: Stored) -> None:
        self._unwritten.difference_update(prefix_of(stored.request, stored.pages.stop)[stored.pages.start :])
        self._tell(stored)

    def release(self, prefix: Sequence[Key]) -> None:
        for key in reversed(prefix):
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._idle[key] = None
                self._idle_bytes += self._bytes(key)

    def clear(self) -> bool:
        """It fails while anything is being copied."""
        while self._idle and not self._users:
            self._evict()
        return not self._users

    def take_evicted(self) -> list[Key]:
        evicted = self.evicted
        self.evicted = []
        return evicted

    def _evict(self) -> None:
        key, _ = self._idle.popitem(last=False)
        self._used_bytes -= self._bytes(key)
        self._idle_bytes -= self._bytes(key)
        self.evicted.append(key)
        self._tell(key)

    def _is_ready(self, key: Key) -> bool:
        return key in self._idle or (key in self._users and key not in self._unwritten)

    def _bytes(self, *keys: Key) -> int:
        return sum(self._bytes_of[key.is_state] for key in keys)

    def _tell(self, change: Stored | Key) -> None:
        for listener in self.listeners:
            listener(change)


def prefix_of(request: Request, blocks: int) -> list[Key]:
    """The keys of the request's first pages, and last that of the state after them."""
    hashes = request.block_hashes[:blocks]
    return [*(Key(block_hash, False) for block_hash in hashes), Key(hashes[-1], True)]
