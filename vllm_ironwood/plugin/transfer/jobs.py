"""One rank's jobs for the worker, from their order to their end."""

import itertools
from collections.abc import Callable, Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.transfer.orders import Job, Notice, Orders
from vllm_ironwood.runner.host.mover import BlockIds
from vllm_ironwood.state_cache.pool import SlotPool


class Jobs:
    def __init__(self, rank: int, pages: KVCacheManager, states: SlotPool) -> None:
        self._rank = rank
        self._pages = pages
        self._states = states
        self._orders = Orders()
        self._numbers = itertools.count()
        self._at_end: dict[str, Sequence[Callable[[], None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._at_end or self._orders.notices)

    def new_name(self) -> str:
        return f"job {next(self._numbers)} of rank {self._rank}"

    def block_ids(self, request: Request, pages: range, state_slot: int) -> BlockIds:
        page_ids = self._pages.get_block_ids(request.request_id)[PAGES]
        return BlockIds(self._rank, page_ids[pages.start : pages.stop], state_slot)

    def pin(self, request: Request, pages: int, state_slot: int) -> Callable[[], None]:
        """Keep a state slot and the request's first pages, even past its end, until the result is called."""
        blocks = self._pages.get_blocks(request.request_id).blocks[PAGES][:pages]
        self._pages.block_pool.touch(blocks)
        self._states.hold(state_slot)

        def unpin() -> None:
            self._pages.block_pool.free_blocks(reversed(blocks))  # a prefix is evicted from its end
            self._states.release(state_slot)

        return unpin

    def order(self, job: Job, *at_end: Callable[[], None]) -> None:
        self._orders.jobs.append(job)
        self._at_end[job.name] = at_end

    def notify(self, notice: Notice) -> None:
        self._orders.notices.append(notice)

    def take_orders(self) -> Orders:
        orders = self._orders
        self._orders = Orders()
        return orders

    def end(self, name: str) -> None:
        for action in self._at_end.pop(name):
            action()
