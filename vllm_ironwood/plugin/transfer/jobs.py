"""One rank's jobs for the worker, from their order to their end."""

import itertools
from collections.abc import Callable, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from vllm_ironwood.plugin.cache.pools import PAGES, STATES
from vllm_ironwood.plugin.transfer.orders import Job, Notice, Orders
from vllm_ironwood.runner.host.mover import BlockIds


class Jobs:
    def __init__(self, rank: int, cache: KVCacheManager) -> None:
        managers = cache.coordinator.single_type_managers
        self._rank, self._pages, self._states = rank, managers[PAGES], managers[STATES]
        self._orders, self._numbers = Orders(), itertools.count()
        self._at_end: dict[str, Sequence[Callable[[], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._at_end or self._orders.notices)

    def new_name(self) -> str:
        return f"job {next(self._numbers)} of rank {self._rank}"

    def places(self, request: Request, pages: range, slot: KVCacheBlock) -> BlockIds:
        blocks = self._pages.req_to_blocks[request.request_id][pages.start : pages.stop]
        return BlockIds(self._rank, [block.block_id for block in blocks], slot.block_id)

    def pin(self, request: Request, pages: int, slot: KVCacheBlock) -> Callable[[], None]:
        """Keep a slot and the request's first pages, even past its end, until the result is called."""
        blocks = self._pages.req_to_blocks[request.request_id][:pages]
        self._pages.block_pool.touch(blocks)
        self._states.block_pool.touch([slot])

        def unpin() -> None:
            self._pages.block_pool.free_blocks(reversed(blocks))  # a prefix is evicted from its end
            self._states.block_pool.free_blocks([slot])

        return unpin

    def order(self, job: Job, *at_end: Callable[[], None]) -> None:
        self._orders.jobs.append(job)
        self._at_end[job.name] = at_end

    def notify(self, notice: Notice) -> None:
        self._orders.notices.append(notice)

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def end(self, name: str) -> None:
        for action in self._at_end.pop(name):
            action()
