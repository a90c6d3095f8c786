"""The connector that vLLM builds for each rank's scheduler. `worker_connector.py` is the worker's side."""

import math
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.transfer.handover.handover import Receiver, Sender, handed_tokens
from vllm_ironwood.plugin.transfer.hits import Hits
from vllm_ironwood.plugin.transfer.jobs import Jobs
from vllm_ironwood.plugin.transfer.metrics import Counts, Prometheus
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex
from vllm_ironwood.plugin.transfer.offload.offload import Offload
from vllm_ironwood.plugin.transfer.orders import Orders
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.state_cache.cache import StateCache


class IronwoodConnector(KVConnectorBase_V1, SupportsHMA):
    requires_kv_delivery = False  # a job pins what it reads, so a preemption takes nothing from it

    def attach(self, pages: KVCacheManager, states: StateCache, host_index: HostIndex | None) -> None:
        settings = ConnectorSettings.of(self._vllm_config)
        self._states = states
        self._block_tokens = self._vllm_config.cache_config.block_size
        self._index = host_index or HostIndex(0, page_bytes=0, state_bytes=0)  # nothing is ever found in that
        self._jobs = Jobs(self._vllm_config.parallel_config.data_parallel_index, pages, states.pool)
        self._counts = Counts()
        self.hits = Hits(pages)
        self.sender = Sender(self._jobs, states, settings, block_tokens=self._block_tokens)
        self._receiver = Receiver(self._jobs, settings)
        self._offload = Offload(self._index, self._jobs, self._counts, block_tokens=self._block_tokens)
        if host_index:
            states.listeners.append(self._offload.keep)
            states.offloads = True

    def on_new_request(self, request: Request) -> None:
        self.sender.add(request)
        self._receiver.add(request)

    def look_up(self, request: Request) -> tuple[int, int]:
        """The tokens that a load would cover; and those that are known to be shared, where a state is worth keeping."""
        if request.skip_reading_external_kv:
            return 0, 0
        return (handed_tokens(request), 0) if request in self._receiver.waiting else self._offload.look_up(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = max(self.look_up(request)[0] - num_computed_tokens, 0)
        return tokens, tokens > 0

    def may_load_async(self, request: Request) -> bool:
        return self.look_up(request)[0] > 0

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        if not num_external_tokens:
            return self._receiver.decline(request)
        is_remote = request in self._receiver.waiting
        end = len(blocks.blocks[PAGES])
        pages = range(end - math.ceil(num_external_tokens / self._block_tokens), end)
        position = pages.start * self._block_tokens + num_external_tokens
        load = self._receiver.collect if is_remote else self._offload.restore
        load(request, pages, self._states.slot_to_load(request, position))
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
        return self._offload.stores > 0

    def has_pending_push_work(self) -> bool:
        return bool(self._jobs or self._index.evicted)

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
