"""One stream of events for the whole server, where vLLM would have one for each rank."""

import time
from collections.abc import Sequence

from vllm.config.kv_events import KVEventsConfig
from vllm.distributed import kv_events
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, KVCacheEvent, KVEventBatch
from vllm.v1.core.kv_cache_utils import BlockHash, maybe_convert_block_hash
from vllm.v1.request import Request

from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler
from vllm_ironwood.plugin.transfer.events.prefixes import Holder, Tier
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex, Stored
from vllm_ironwood.plugin.transfer.orders import Key


class Publisher:
    def __init__(
        self, config: KVEventsConfig | None, ranks: Sequence[RankScheduler], host_index: HostIndex | None
    ) -> None:
        self.socket = kv_events.EventPublisherFactory.create(config)
        self._pending: list[KVCacheEvent] = []
        self._ranks: list[_Rank] = []
        if not (config and config.enable_kv_cache_events):
            return
        self._pending.append(AllBlocksCleared())  # those of a server that had this address before
        devices = Tier(kv_events.MEDIUM_GPU, self._pending, block_tokens=ranks[0].block_size)
        self._ranks = [_Rank(rank, devices) for rank in ranks]
        if host_index:
            _watch_host(host_index, Tier(kv_events.MEDIUM_CPU, self._pending, block_tokens=devices.block_tokens))

    def flush(self) -> None:
        for rank in self._ranks:
            rank.catch_up()
        if self._pending:
            self.socket.publish(KVEventBatch(time.time(), self._pending.copy()))
            self._pending.clear()


class _Rank:
    """It looks at a rank's changes between steps, when a new state's pages have been cached too."""

    def __init__(self, rank: RankScheduler, tier: Tier) -> None:
        self._pages = rank.kv_cache_manager.record_page_events()
        self._states = rank.states.pool
        self._holder = Holder(tier, self._can_resume)
        self._kept: list[tuple[Request, int]] = []
        self._evicted: list[bytes] = []
        rank.states.listeners.append(lambda request, checkpoint: self._kept.append((request, checkpoint.position)))
        self._states.eviction_listeners.append(self._evicted.append)

    def catch_up(self) -> None:
        while self._kept:
            self._holder.offer(*self._kept.pop())
        while self._evicted:
            self._holder.lose_state(maybe_convert_block_hash(self._evicted.pop()))
        for event in self._pages.take_events():
            for key in event.block_hashes if isinstance(event, BlockRemoved) else ():
                self._holder.lose_page(key)

    def _can_resume(self, hashes: Sequence[BlockHash]) -> bool:
        pages = (self._pages.get_cached_block(block_hash, [PAGES]) for block_hash in reversed(hashes))
        return self._states.find(hashes[-1]) is not None and all(pages)


def _watch_host(index: HostIndex, tier: Tier) -> None:
    holder = Holder(tier, lambda hashes: index.look_up(hashes)[0] == len(hashes))

    def listen(change: Stored | Key) -> None:
        if isinstance(change, Stored):
            holder.offer(change.request, change.pages.stop * tier.block_tokens)
        else:
            (holder.lose_state if change.is_state else holder.lose_page)(maybe_convert_block_hash(change.block_hash))

    index.listeners.append(listen)
