"""Two pools per rank, where vLLM would have one: attention pages, and recurrent state slots.

In a single pool a page must be as large as a state, which for the 397B means pages of 4,224 tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_config_builder import KVCacheConfigBuilder
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock, get_block_hash
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheLayerConfig

from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.state_cache.eviction import StateHistory

PAGES, STATES = 0, 1  # the order of the cache groups, and so of a request's block ids
MORE_THAN_ANY_POOL = 2**31


class TwoPools(KVCacheConfigBuilder):
    """vLLM's own pool holds the pages alone."""

    def get_kv_cache_groups(self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]) -> list:
        if vllm_config.model_config.original_max_model_len is None:
            # vLLM then fits the limit to a CPU's small pool. A TPU's worker has made sure that all of it fits.
            vllm_config.model_config.original_max_model_len = -1
        states = {name: layer for name, layer in layer_configs.items() if layer.manager_cls is StatePool}
        pages = {name: layer for name, layer in layer_configs.items() if name not in states}
        return [KVCacheGroup.from_layers(pages), KVCacheGroup.from_layers(states)]

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        return KVCacheConfig(num_blocks=num_blocks, kv_cache_tensors=[], kv_cache_groups=kv_cache_groups)

    def _get_pool_bytes_per_block(self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup]) -> int:
        return kv_cache_groups[PAGES].page_size_bytes


class SlotPool(BlockPool):
    """vLLM's pool, except for which cached state it gives up."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.history = StateHistory()

    def get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]:
        return [self._get_new_block() for _ in range(num_blocks)]

    def _get_new_block(self) -> KVCacheBlock:
        free = self.free_block_queue.get_all_free_blocks()
        if free and all(slot.block_hash for slot in free):
            victim = [free[self.history.choose_victim([get_block_hash(slot.block_hash) for slot in free])]]
            self.touch(victim)
            self.free_blocks(victim, evict_first=True)
        return super().get_new_blocks(1)[0]


class StatePool(SingleTypeKVCacheManager):
    """Hands out state slots from a pool of its own.

    A request's blocks are the slots that it holds: its own, and for a few steps at a time a cached one. They stand for
    no positions. `snapshots.py` decides which states are cached.
    """

    zeroes_new_blocks = False

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        """The worker is the first to know these, and this is its one channel to the scheduler."""

        slots: int  # per rank, with the null slot
        deployment: Deployment

    def __init__(self, kv_cache_group: KVCacheGroup, block_pool: BlockPool, **settings: Any) -> None:
        slots = kv_cache_group.manager_config.params.slots
        own_pool = SlotPool(slots, block_pool.enable_caching, block_pool.hash_block_size)
        super().__init__(kv_cache_group, own_pool, **settings)

    @classmethod
    def max_allocated_blocks_per_request(cls, *_: Any) -> int:
        """vLLM counts this against the pages."""
        return 0

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: list[BlockHash],
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: BlockPool,
        block_size: int,
        **_: Any,
    ) -> tuple[tuple[list[KVCacheBlock]], int]:
        """The last state that is cached within `max_length`, which is as far as the pages are."""
        for blocks in range(max_length // block_size, 0, -1):
            if slot := block_pool.get_cached_block(block_hashes[blocks - 1], kv_cache_group_ids):
                return (slot,), blocks * block_size
        return ([],), 0

    def get_num_blocks_to_allocate(
        self, request_id: str, num_tokens: int, new_computed_blocks: Sequence[KVCacheBlock], *_: Any, **__: Any
    ) -> int:
        """vLLM counts this against the pages too. An impossible number makes the request wait."""
        needed = 0 if request_id in self.num_cached_block else 1 + self._get_num_evictable_blocks(new_computed_blocks)
        return 0 if needed <= self.block_pool.get_num_free_blocks() else MORE_THAN_ANY_POOL

    def add_local_computed_blocks(self, request_id: str, new_computed_blocks: Sequence[KVCacheBlock], *_: Any) -> None:
        self.block_pool.touch(new_computed_blocks)
        self.req_to_blocks[request_id] += new_computed_blocks

    def allocate_external_computed_blocks(
        self, request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int, **_: Any
    ) -> None:
        """A state is loaded into the request's first slot. At a block's end that is a spare one, to be cached."""
        pool, end = self.block_pool, num_local_computed_tokens + num_external_computed_tokens
        if pool.enable_caching and not end % self.block_size and pool.get_num_free_blocks() > 1:
            self.req_to_blocks[request_id] += pool.get_new_blocks(1)

    def allocate_new_blocks(self, request_id: str, *_: Any) -> list[KVCacheBlock]:
        """A request's own slot comes after the cached one that it starts from."""
        if request_id in self.num_cached_block:  # vLLM's mark of a request that has been admitted
            return []
        self.num_cached_block[request_id] = 0
        self.req_to_blocks[request_id] += (own := self.block_pool.get_new_blocks(1))
        return own

    def cache_blocks(self, *_: Any, **__: Any) -> None:
        """vLLM would take a request's slots to be its states at the end of each block."""
