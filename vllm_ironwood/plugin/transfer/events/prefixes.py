"""Which blocks to announce. llm-d's indexer knows nothing of ranks or recurrent states, and counts any block as usable.

So a block is announced while it is part of a prefix that some one holder can resume from: every page, and a state at
the end. A holder is a rank, or host memory.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVCacheEvent
from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_utils import BlockHash, ExternalBlockHash, maybe_convert_block_hash
from vllm.v1.request import Request


class Content(NamedTuple):
    name: int
    token_ids: list[int]
    extra_keys: tuple | None  # the adapter, the salt, and the multimodal items that it shows
    adapter: LoRARequest | None

    @classmethod
    def of(cls, request: Request, start: int, end: int, *, parent: int | None) -> "Content":
        """The name comes from what a router sees. With drafts, vLLM's hash also covers the token after the block."""
        token_ids = request.all_token_ids[start:end]
        extra_keys, _ = kv_cache_utils.generate_block_hash_extra_keys(request, start, end, 0)
        digest = hashlib.blake2b(array("I", token_ids).tobytes() + repr((parent, extra_keys)).encode(), digest_size=8)
        return cls(int.from_bytes(digest.digest()), token_ids, extra_keys, request.lora_request)


class Tier:
    """All ranks' devices, or host memory. A block is announced for its first holder, and withdrawn after its last."""

    def __init__(self, medium: str, pending: list[KVCacheEvent], *, block_tokens: int) -> None:
        self._medium = medium
        self._pending = pending
        self.block_tokens = block_tokens
        self._holders = Counter[int]()

    def add(self, parent: int | None, blocks: Sequence[Content]) -> None:
        """Whoever holds a block holds those before it, so the new ones are the last."""
        known = [block.name for block in blocks if block.name in self._holders]
        self._holders.update(block.name for block in blocks)
        if new := blocks[len(known) :]:
            adapter = new[0].adapter
            stored = BlockStored(
                block_hashes=[block.name for block in new],
                parent_block_hash=known[-1] if known else parent,
                token_ids=[token for block in new for token in block.token_ids],
                block_size=self.block_tokens,
                lora_id=adapter.lora_int_id if adapter else None,
                medium=self._medium,
                lora_name=adapter.lora_name if adapter else None,
                extra_keys=kv_cache_utils.to_event_extra_keys([block.extra_keys for block in new]),
            )
            self._pending.append(stored)

    def remove(self, names: Sequence[int]) -> None:
        self._holders.subtract(names)
        if gone := [name for name in names if not self._holders[name]]:
            self._pending.append(BlockRemoved(gone, self._medium))
        for name in gone:
            del self._holders[name]


@dataclass(slots=True)
class _Block:
    block_hash: BlockHash
    name: int
    prefixes: int = 0  # that it is part of


class Holder:
    """Its blocks go by vLLM's hashes, as the pools' own events give them."""

    def __init__(self, tier: Tier, can_resume: Callable[[Sequence[BlockHash]], bool]) -> None:
        self._tier = tier
        self._can_resume = can_resume
        self._blocks: dict[ExternalBlockHash, _Block] = {}
        self._prefixes: dict[ExternalBlockHash, list[_Block]] = {}  # by their last blocks

    def offer(self, request: Request, position: int) -> None:
        """The request's state at `position` has been cached."""
        size = self._tier.block_tokens
        hashes = request.block_hashes[: position // size]
        if not hashes or maybe_convert_block_hash(hashes[-1]) in self._prefixes or not self._can_resume(hashes):
            return
        keys = [maybe_convert_block_hash(block_hash) for block_hash in hashes]
        prefix = [self._blocks[key] for key in keys if key in self._blocks]
        parent = prefix[-1].name if prefix else None
        new: list[Content] = []
        for index in range(len(prefix), len(keys)):
            new.append(Content.of(request, index * size, (index + 1) * size, parent=new[-1].name if new else parent))
            prefix.append(self._blocks.setdefault(keys[index], _Block(hashes[index], new[-1].name)))
        for block in prefix:
            block.prefixes += 1
        self._prefixes[keys[-1]] = prefix
        self._tier.add(parent, new)

    def lose_state(self, key: ExternalBlockHash) -> None:
        """A pool may have had two copies, so each loss is checked."""
        if (prefix := self._prefixes.get(key)) and not self._can_resume([block.block_hash for block in prefix]):
            del self._prefixes[key]
            for block in prefix:
                block.prefixes -= 1
            unused = [block for block in reversed(prefix) if not block.prefixes]
            for block in unused:
                del self._blocks[maybe_convert_block_hash(block.block_hash)]
            self._tier.remove([block.name for block in unused])

    def lose_page(self, key: ExternalBlockHash) -> None:
        if lost := self._blocks.get(key):
            for last in [last for last, prefix in self._prefixes.items() if any(block is lost for block in prefix)]:
                self.lose_state(last)
