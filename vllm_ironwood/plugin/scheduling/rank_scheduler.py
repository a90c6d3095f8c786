"""One rank's scheduler: vLLM's own, joined to the state cache, the prefill budget and the connector."""

import copy
from typing import Any

from vllm.config import AuxOutputConfig, VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_ironwood.costs.prices import Prices
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.internals.cache_config import WorkerParams
from vllm_ironwood.plugin.internals.cache_manager import PagesAndStates
from vllm_ironwood.plugin.internals.decode_fast_path import FastAsyncScheduler
from vllm_ironwood.plugin.internals.scheduler import Hit, HookedScheduler
from vllm_ironwood.plugin.scheduling.adapters import key_of
from vllm_ironwood.plugin.scheduling.choices import Demand, Prompt
from vllm_ironwood.plugin.scheduling.prefill_budget import PrefillBudget
from vllm_ironwood.plugin.transfer.handover.handover import handed_tokens
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex
from vllm_ironwood.specs import Deployment
from vllm_ironwood.state_cache.cache import StateCache
from vllm_ironwood.state_cache.writes import StateOrder


class RankScheduler(HookedScheduler):
    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, host_index: HostIndex | None = None, **settings: Any
    ) -> None:
        params = WorkerParams.of(cache)
        super().__init__(config, cache, encoder_cache_tokens=params.deployment.encoder_cache_tokens, **settings)
        self.deployment = params.deployment
        self._caching = config.cache_config.enable_prefix_caching
        self.open_adapters: set[str | None] = {None}  # the coordinator sets them for each step
        self.prices = Prices.of(self.deployment)
        pages: Any = self.kv_cache_manager
        self.states = StateCache(
            self.deployment, slots=params.state_slots, caching=self._caching, cache_pages=pages.cache_blocks
        )
        if self.connector:
            self.connector.attach(pages, self.states, host_index)
        count_hit = self.connector.hits.count_look_up if self.connector else pages.record_prefix_cache_stats
        self.kv_cache_manager: Any = PagesAndStates(pages, self.states, count_hit)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        hit, leader = self.expected_hit(request) if self._caching else (0, None)
        self.states.shared_prefixes.add(request, hit, leader)

    def finish_requests(self, *args: Any, **options: Any) -> list[Request]:
        """A request that ends during a load keeps its slots until the load ends, but leads no other from now on."""
        ended = super().finish_requests(*args, **options)
        for request in ended:
            self.states.shared_prefixes.remove(request)
        return ended

    def expected_hit(self, request: Request) -> tuple[int, Request | None]:
        """The tokens that a new request would not compute here, and the request that it would wait for."""
        limit = request.get_max_cache_hit_length()
        cached = min(self.kv_cache_manager.get_num_cached_tokens(request), limit)
        return self.states.shared_prefixes.expected_hit(request, cached=cached, limit=limit)

    def count_decodes(self) -> int:
        return sum(not request.is_prefill_chunk for request in self.running)

    def budget(self, decodes: int, *, spares_decodes: bool) -> PrefillBudget:
        """For the largest step."""
        decode_tokens = decodes * self.deployment.decode_tokens
        step_tokens = min(self.max_num_scheduled_tokens, self.deployment.max_tokens)
        return PrefillBudget(self.prices, step_tokens, decode_tokens, spares_decodes, self.long_prefill_threshold())

    def demand(self, decodes: int, *, spares_decodes: bool) -> Demand:
        """A forecast for the next step, which binds nothing."""
        demand = Demand(self.budget(decodes, spares_decodes=spares_decodes), prompts=[], queued=[])
        if decodes == len(self.requests):
            return demand
        threshold = demand.budget.long_prefill_threshold or self.max_model_len
        room = self.deployment.max_tokens
        for request in self.next_prefills():
            if request.request_id == self.kv_cache_manager.refused_id:
                break  # vLLM takes none of those behind it either
            if room <= 0:
                demand.queued.append(request.request_id)
                continue
            start = request.num_computed_tokens or self.states.shared_prefixes.expected_start(request)
            tokens = self._tokens_to_next_stop(request, start, threshold)
            turn = request.priority if self.is_by_priority else 0, request.arrival_time
            demand.prompts.append(Prompt(turn, request.request_id, start, tokens, max(request.num_tokens - start, 1)))
            room -= tokens
        return demand

    def plan(
        self, budget: PrefillBudget, *, throttle_prefills: bool = False
    ) -> tuple[SchedulerOutput, dict[str, StateOrder]]:
        """`schedule`, and the state cache's orders that go with it."""
        self._budget = budget
        with self.more_tokens(budget.lent_tokens):
            schedule = self.schedule(throttle_prefills)
        for new in schedule.scheduled_new_reqs:
            self.states.start(self.requests[new.req_id])
        if self.connector:
            self.connector.sender.offer_due(schedule.num_scheduled_tokens)
        orders = self.states.plan(schedule.num_scheduled_tokens)
        if self.connector:
            schedule.kv_connector_metadata = self.connector.build_connector_meta(schedule)
        return schedule, orders

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.states.cache_ended_chunks()
        return outputs

    def choose_hit(self, request: Request, paged_tokens: int) -> Hit:
        tokens = self.states.longest_hit(request, paged_tokens)
        loadable, paged_on_host = self.connector.look_up(request) if self.connector else (0, 0)
        shared_prefix = max(paged_tokens if paged_tokens > tokens else 0, paged_on_host)
        if loadable <= tokens:
            return Hit(tokens, 0, shared_prefix)
        # Before a load, pages serve even without a state. vLLM starts no load of 0 tokens, so one is left over.
        return Hit(min(paged_tokens, (loadable - 1) // self.block_size * self.block_size), loadable, shared_prefix)

    def chunk_tokens(self, request: Request, start: int, most: int) -> int:
        return self._budget.grant(request.request_id, self._tokens_to_next_stop(request, start, most), context=start)

    def _tokens_to_next_stop(self, request: Request, start: int, most: int) -> int:
        """Unlike vLLM's, a chunk ends at a block's end only where a state is to be kept."""
        stops = self.states.shared_prefixes.checkpoint_positions(request) if self._caching else set()
        if self.connector and request.request_id in self.connector.sender.to_offer:
            if start == handed_tokens(request) and request.num_in_flight_tokens:
                return 0  # the last token's step makes the offer, and an earlier one may yet fail the request
            stops.add(handed_tokens(request))
        return min(start + most, request.num_tokens, *(stop for stop in stops if stop > start)) - start

    def must_wait(self, request: Request) -> bool:
        return self.states.shared_prefixes.must_wait(request)

    def lacks_adapter(self, request: Request) -> bool:
        return key_of(request) not in self.open_adapters

    def make_stats(self, *args: Any, **options: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **options)
        if stats and self.connector:
            was_reset = stats.connector_prefix_cache_stats.reset
            stats.connector_prefix_cache_stats = self.connector.hits.take_external(was_reset=was_reset)
        return stats


class AsyncRankScheduler(RankScheduler, FastAsyncScheduler):
    """It schedules a step before the last one has ended."""


def config_for_rank(config: VllmConfig, deployment: Deployment, rank: int) -> VllmConfig:
    config = copy.copy(config)
    config.kv_events_config = None
    config.lora_config = None  # all ranks share the adapters' slots
    config.aux_output_config = AuxOutputConfig()  # the runner keeps the routed experts
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.data_parallel_index = rank
    limits = config.scheduler_config = copy.copy(config.scheduler_config)
    limits.max_num_scheduled_tokens = Settings.of(config).sizes.max_num_scheduled_tokens
    limits.max_num_seqs = deployment.max_num_seqs
    limits.max_num_batched_tokens = deployment.max_tokens
    return config
