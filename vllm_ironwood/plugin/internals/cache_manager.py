"""Stands in for a rank's `KVCacheManager`, so that a request gets its pages and its state slots together."""

from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.request import Request

from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.internals.checks import require
from vllm_ironwood.state_cache.cache import StateCache

require(KVCacheManager, "coordinator", "allocate_slots", "get_num_cached_tokens", "cache_blocks", "free")
require(KVCacheManager, "record_prefix_cache_stats", "reset_prefix_cache", "take_events")
require(KVCacheManager, "get_computed_blocks", "truncate_computed_blocks")
require(BlockPool, "blocks", "enable_kv_cache_events", "touch", "free_blocks", "cached_block_hash_to_block")
require(SingleTypeKVCacheManager, "req_to_blocks")


class PagesAndStates:
    def __init__(self, pages: KVCacheManager, states: StateCache, count_hit: Callable[[Request, int], None]) -> None:
        self.pages = pages
        self.evicted_pages = 0
        self.refused_id: str | None = None  # the waiting request that last found no room, until it does
        self._states = states
        self._pages_of = pages.coordinator.single_type_managers[PAGES].req_to_blocks
        self._page_tokens = pages.block_pool.hash_block_size
        self.record_prefix_cache_stats = count_hit
        self.empty_kv_cache_blocks = pages.empty_kv_cache_blocks  # used for every token, so spared the look-up below

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pages, name)

    @property
    def used_pages(self) -> int:
        pool = self.pages.block_pool
        return len(pool.blocks) - 1 - pool.get_num_free_blocks()  # one is the null page

    def get_num_cached_tokens(self, request: Request) -> int:
        return self._states.longest_hit(request, self.pages.get_num_cached_tokens(request))

    def allocate_slots(
        self, request: Request, num_new_tokens: int, *, num_lookahead_tokens: int = 0, **options: Any
    ) -> KVCacheBlocks | None:
        """The decode fast path: much of vLLM's time goes into finding that a request needs no new page."""
        room = len(self._pages_of.get(request.request_id, ())) * self._page_tokens
        if num_new_tokens and request.num_computed_tokens + num_new_tokens + num_lookahead_tokens <= room:
            return self.empty_kv_cache_blocks
        return self.allocate(request, num_new_tokens, num_lookahead_tokens=num_lookahead_tokens, **options)

    def allocate(self, request: Request, num_new_tokens: int, **options: Any) -> KVCacheBlocks | None:
        is_new = request not in self._states
        # A load brings its own state, whatever pages the rank has before it.
        hit = 0 if options.get("num_external_computed_tokens") else options.get("num_new_computed_tokens", 0)
        if is_new:
            self.refused_id = request.request_id
        if is_new and not self._states.has_room(request, hit=hit):
            return None
        cached = self.pages.block_pool.cached_block_hash_to_block
        cached_before = len(cached)
        blocks = self.pages.allocate_slots(request, num_new_tokens, **options | {"delay_cache_blocks": True})
        self.evicted_pages += cached_before - len(cached)
        if is_new and blocks is not None:
            self._states.reserve(request, hit=hit)
            self.refused_id = None
        return blocks

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        """The state cache says when pages are cached."""

    def free(self, request: Request) -> None:
        self._states.release(request)
        self.pages.free(request)

    def is_held(self, to_preempt: Iterable[Request]) -> bool:
        """Whether another request, a copy or an offer holds any page. Whatever holds a state holds a page too."""
        references = sum(block.ref_cnt for block in self.pages.block_pool.blocks)
        return references > sum(len(self._pages_of[request.request_id]) for request in to_preempt)

    def record_page_events(self) -> BlockPool:
        """The pool, which from now on has events to take."""
        self.pages.block_pool.enable_kv_cache_events = True
        return self.pages.block_pool

    def reset_prefix_cache(self) -> bool:
        if succeeded := self.pages.reset_prefix_cache():
            self._states.pool.evict_all()
        return succeeded

    def take_events(self) -> list:
        """`transfer/events/` publishes them for all ranks."""
        return []
