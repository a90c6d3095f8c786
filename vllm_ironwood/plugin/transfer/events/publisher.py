"""One stream of events for the whole server, where vLLM would have one for each rank."""

import time
from collections.abc import Sequence

from vllm.config.kv_events import KVEventsConfig
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_GPU,
    AllBlocksCleared,
    BlockRemoved,
    EventPublisherFactory,
    KVCacheEvent,
    KVEventBatch,
)
from vllm.v1.core.kv_cache_utils import BlockHash, maybe_convert_block_hash
from vllm.v1.request import Request

from vllm_ironwood.plugin.cache.pools import PAGES, STATES
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler
from vllm_ironwood.plugin.transfer.events.prefixes import Holder, Tier
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex, Stored
from vllm_ironwood.plugin.transfer.orders import Key


class Publisher:
    def __init__(
        self, config: KVEventsConfig | None, ranks: Sequence[RankScheduler], host_index: HostIndex | None
    ) -> None:
        self.socket = EventPublisherFactory.create(config)
        self._outbox, self._ranks = list[KVCacheEvent](), list[_Rank]()
        if not (config and config.enable_kv_cache_events):
            return
        self._outbox.append(AllBlocksCleared())  # those of a server that had this address before
        devices, host = (
            Tier(medium, self._outbox, block_tokens=ranks[0].block_size) for medium in (MEDIUM_GPU, MEDIUM_CPU)
        )
        self._ranks = [_Rank(rank, devices) for rank in ranks]
        if host_index:
            _watch_host(host_index, host)

    def flush(self) -> None:
        for rank in self._ranks:
            rank.catch_up()
        if self._outbox:
            self.socket.publish(KVEventBatch(time.time(), self._outbox.copy()))
            self._outbox.clear()


class _Rank:
    """It looks at a rank's changes between steps, when a new state's pages have been cached too."""

    def __init__(self, rank: RankScheduler, tier: Tier) -> None:
        self._pools = [manager.block_pool for manager in rank.kv_cache_manager.coordinator.single_type_managers]
        for pool in self._pools:
            pool.enable_kv_cache_events = True
        self._holder, self._kept = Holder(tier, self._can_resume), list[tuple[Request, int]]()
        rank.state_listeners.append(lambda request, position, _: self._kept.append((request, position)))

    def catch_up(self) -> None:
        while self._kept:
            self._holder.offer(*self._kept.pop())
        for group, lose in ((STATES, self._holder.lose_state), (PAGES, self._holder.lose_page)):
            for event in self._pools[group].take_events():
                if isinstance(event, AllBlocksCleared):
                    self._holder.lose_all()
                for key in event.block_hashes if isinstance(event, BlockRemoved) else ():
                    lose(key)

    def _can_resume(self, hashes: Sequence[BlockHash]) -> bool:
        needed = [(STATES, hashes[-1]), *((PAGES, block_hash) for block_hash in reversed(hashes))]
        return all(self._pools[group].get_cached_block(block_hash, [group]) for group, block_hash in needed)


def _watch_host(index: HostIndex, tier: Tier) -> None:
    holder = Holder(tier, lambda hashes: index.look_up(hashes)[0] == len(hashes))

    def listen(change: Stored | Key) -> None:
        if isinstance(change, Stored):
            holder.offer(change.request, change.pages.stop * tier.block_tokens)
        else:
            (holder.lose_state if change.is_state else holder.lose_page)(maybe_convert_block_hash(change.block_hash))

    index.listeners.append(listen)
