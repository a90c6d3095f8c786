"""A stand-in for llm-d's indexer: it reads vLLM's events from the wire by the rules in docs/routing.md.

Where llm-d would log an event and skip it, or where its releases differ, this one raises.
"""

from collections.abc import Sequence
from typing import Any

import msgspec


class Indexer:
    """Of one server."""

    def __init__(self, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.keys: dict[str, set[int]] = {"GPU": set(), "CPU": set()}  # by tier
        self._key_of: dict[int, int] = {}  # by the server's hash

    def read(self, payload: bytes) -> None:
        _, events, *_ = msgspec.msgpack.decode(payload)
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.keys = {tier: set() for tier in self.keys}
            elif event.get("group_idx") is not None:
                raise ValueError("Only some of llm-d's releases tell cache groups apart.")
            elif event["type"] == "BlockStored":
                self._store(event)
            else:
                for block_hash in event["block_hashes"]:
                    self.keys[event["medium"]].remove(self._key_of[block_hash])

    def match(self, token_ids: Sequence[int], *, salt: str | None = None, tiers: Sequence[str] = ("GPU", "CPU")) -> int:
        """How many tokens from the start are in blocks that the server has."""
        keys = self.keys_of(token_ids, salt=salt)
        missing = (index for index, key in enumerate(keys) if not any(key in self.keys[tier] for tier in tiers))
        return next(missing, len(keys)) * self.block_tokens

    def keys_of(self, token_ids: Sequence[int], *, salt: str | None = None, parent: int = 0) -> list[int]:
        """The indexer's own hashes, from the tokens."""
        keys = [parent]
        for end in range(self.block_tokens, len(token_ids) + 1, self.block_tokens):
            keys.append(hash((keys[-1], *token_ids[end - self.block_tokens : end], None if keys[1:] else salt)))
        return keys[1:]

    def _store(self, event: dict[str, Any]) -> None:
        tier = self.keys[event["medium"]]
        parent = event["parent_block_hash"]
        if parent is not None and self._key_of[parent] not in tier:
            raise ValueError("The parent of these blocks is not in the index.")
        (salt,) = event["extra_keys"][0] or [None]
        keys = self.keys_of(event["token_ids"], salt=salt, parent=self._key_of.get(parent, 0))
        if tier.intersection(keys):
            raise ValueError("A block was stored twice, which only some of llm-d's releases count.")
        self._key_of.update(zip(event["block_hashes"], keys, strict=True))
        tier.update(keys)
