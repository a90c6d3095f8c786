"""Stands in front of a rank's `KVCacheManager`, and spares it the requests that stay in their page.

At 512 requests the stock scheduler takes about as long as the bound on the devices' step. Much of that goes into
finding that a request needs no new page, and that it has no new page to cache.
"""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.request import Request

from vllm_ironwood.plugin.cache.pools import PAGES
from vllm_ironwood.plugin.cache.snapshots import Snapshots
from vllm_ironwood.plugin.transfer.hits import Hits


class QuickAllocator:
    def __init__(self, stock: KVCacheManager, snapshots: Snapshots, hits: Hits | None) -> None:
        pages = stock.coordinator.single_type_managers[PAGES]
        self._stock, self._snapshots, self._pages = stock, snapshots, pages
        self._pages_of, self._page_tokens = pages.req_to_blocks, pages.block_size
        self._count_look_up = hits.count_look_up if hits else stock.record_prefix_cache_stats
        self.empty_kv_cache_blocks = stock.empty_kv_cache_blocks  # used for every token, so spared the look-up below

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def allocate_slots(
        self, request: Request, num_new_tokens: int, *, num_lookahead_tokens: int = 0, **options: Any
    ) -> KVCacheBlocks | None:
        """A request that has pages has its state slot too. One that starts a load has no new tokens."""
        room = len(self._pages_of.get(request.request_id, ())) * self._page_tokens
        if num_new_tokens and request.num_computed_tokens + num_new_tokens + num_lookahead_tokens <= room:
            return self.empty_kv_cache_blocks
        options |= {"num_lookahead_tokens": num_lookahead_tokens, "delay_cache_blocks": True}
        return self._stock.allocate_slots(request, num_new_tokens, **options)

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        """`Snapshots` does this when a block ends."""

    def record_prefix_cache_stats(self, request: Request, num_hits: int) -> None:
        self._count_look_up(request, num_hits)

    def take_events(self) -> list:
        """`events/publisher.py` takes them from both pools."""
        return []

    def estimate_cached_tokens(self, request: Request) -> int:
        return self._pages.num_cached_block.get(request.request_id, 0) * self._page_tokens

    def free(self, request: Request) -> None:
        self._snapshots.release(request)
        self._stock.free(request)
