"""The connector that vLLM builds for each rank's scheduler. `courier.py` is the worker's side."""

import math
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from vllm_ironwood.plugin.cache.pools import PAGES, STATES
from vllm_ironwood.plugin.transfer.handover.handover import Receiver, Sender, handed_tokens
from vllm_ironwood.plugin.transfer.hits import Hits
from vllm_ironwood.plugin.transfer.jobs import Jobs
from vllm_ironwood.plugin.transfer.metrics import Counts, Prometheus
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex
from vllm_ironwood.plugin.transfer.offload.offload import Offload
from vllm_ironwood.plugin.transfer.orders import Orders
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings


class IronwoodConnector(KVConnectorBase_V1, SupportsHMA):
    requires_kv_delivery = False  # a job pins what it reads, so a preemption takes nothing from it

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self._pool, self._block_tokens = kv_cache_manager.block_pool, self._vllm_config.cache_config.block_size
        self._jobs = Jobs(self._vllm_config.parallel_config.data_parallel_index, kv_cache_manager)
        self._counts, settings = Counts(), ConnectorSettings.of(self._vllm_config)
        self.hits = Hits(kv_cache_manager)
        self.sender = Sender(self._jobs, settings, block_tokens=self._block_tokens)
        self._receiver = Receiver(self._jobs, settings)
        self.use_host_memory(HostIndex(0, page_bytes=0, state_bytes=0))  # nothing is ever found in it

    def use_host_memory(self, index: HostIndex) -> None:
        self._index = index
        self.offload = Offload(index, self._jobs, self._counts, block_tokens=self._block_tokens)

    def on_new_request(self, request: Request) -> None:
        self.sender.add(request)
        self._receiver.add(request)

    def reach(self, request: Request) -> tuple[int, int]:
        """The tokens that a load would cover; and those that are known to be shared, where a state is worth keeping."""
        if request.skip_reading_external_kv:
            return 0, 0
        return (handed_tokens(request), 0) if request in self._receiver.waiting else self.offload.look_up(request)

    def pages_before_load(self, request: Request, reach: int) -> KVCacheBlocks:
        """The rank's cached pages serve even without a state. vLLM starts no load of 0 tokens, so one is left over."""
        pages = []
        for block_hash in request.block_hashes[: (reach - 1) // self._block_tokens]:
            if not (page := self._pool.get_cached_block(block_hash, [PAGES])):
                break
            pages += page
        return KVCacheBlocks((pages, []))

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = max(self.reach(request)[0] - num_computed_tokens, 0)
        return tokens, tokens > 0

    def may_load_async(self, request: Request) -> bool:
        return self.reach(request)[0] > 0

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if not num_external_tokens:
            return self._receiver.decline(request)
        is_remote, end = request in self._receiver.waiting, len(blocks.blocks[PAGES])
        pages = range(end - math.ceil(num_external_tokens / self._block_tokens), end)
        load = self._receiver.collect if is_remote else self.offload.restore
        load(request, pages, blocks.blocks[STATES][0])
        self.hits.start_load(request, num_external_tokens, CacheHitSource.P2P if is_remote else CacheHitSource.HOST)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        self._receiver.renew_leases()
        orders = self._jobs.take_orders()
        orders.evicted = self._index.take_evicted()
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for name in connector_output.kv_connector_worker_meta.ended:
            self._jobs.end(name)
        for request_id in connector_output.finished_recving:
            self.hits.end_load(request_id, has_arrived=request_id not in connector_output.failed_recving)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self._receiver.decline(request)
        return False, self.sender.finish(request)

    def has_pending_block_frees(self) -> bool:
        return self.offload.stores > 0

    def has_pending_push_work(self) -> bool:
        return bool(self._jobs) or self._index.has_evicted

    def reset_cache(self) -> bool:
        return self._index.clear()

    def get_kv_connector_stats(self) -> Counts:
        return self._counts.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counts:
        return Counts(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> Prometheus:
        return Prometheus(*args)

    def _never_called(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("Only a torch model's layers call this.")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _never_called
