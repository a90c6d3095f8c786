"""One rank's scheduler: vLLM's own, which is told where a prompt's chunks end and spends less on a decoding request."""

from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_ironwood.costs.step import StepSeconds
from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT
from vllm_ironwood.plugin.cache.allocator import QuickAllocator
from vllm_ironwood.plugin.cache.pools import PAGES, STATES
from vllm_ironwood.plugin.cache.shared_prefixes import Branches
from vllm_ironwood.plugin.cache.snapshots import Snapshots
from vllm_ironwood.plugin.scheduling.decode_fast_path import record_decoded_tokens
from vllm_ironwood.plugin.scheduling.prefill_budget import PrefillBudget
from vllm_ironwood.plugin.transfer.handover.handover import handed_tokens
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex
from vllm_ironwood.runner.plan import StateCheckpoint


class RankScheduler(Scheduler):
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.deployment = self.kv_cache_config.kv_cache_groups[STATES].manager_config.params.deployment
        self.max_num_encoder_input_tokens = self.deployment.encoder_cache_tokens
        self.encoder_cache_manager = EncoderCacheManager(self.deployment.encoder_cache_tokens)
        self.model_uses_mrope = True  # vLLM then sends the grid even of a picture that a cached prefix covers
        self.branches = Branches(self.kv_cache_manager, self.block_size)
        self._snapshots = Snapshots(self.kv_cache_manager, self.branches, self.deployment)
        self._hits = self.connector.hits if self.connector else None
        self.kv_cache_manager: Any = QuickAllocator(self.kv_cache_manager, self._snapshots, self._hits)
        self.state_listeners = self._snapshots.listeners
        self.need_mamba_block_aligned_split = True  # vLLM then asks for the size of every chunk
        self._caching, self._seconds = self.cache_config.enable_prefix_caching, StepSeconds.of(self.deployment)
        self._budget: PrefillBudget | None = None  # while any request decodes
        self.defer_block_free = False  # a load is launched after the steps that may still write its pages

    def use_host_memory(self, index: HostIndex) -> None:
        self.connector.use_host_memory(index)
        self.state_listeners.append(self.connector.offload.keep)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self._caching and request not in self.branches:
            self.branches.add(request)

    def plan(
        self, throttle_prefills: bool, *, someone_decodes: bool
    ) -> tuple[SchedulerOutput, dict[str, StateCheckpoint]]:
        """`schedule`, and the snapshots that go with it."""
        decode_tokens = self.deployment.decode_tokens * sum(not request.is_prefill_chunk for request in self.running)
        longest = self._effective_long_prefill_threshold(sum(self.get_request_counts()))
        self._budget = PrefillBudget(self._seconds, decode_tokens, longest) if someone_decodes else None
        schedule = self.schedule(throttle_prefills)
        for new in schedule.scheduled_new_reqs if self._caching else ():
            self._snapshots.admit(self.requests[new.req_id], new.num_computed_tokens)
        snapshots = self._offer_prompts(schedule) if self.connector else {}
        if self._caching:
            snapshots |= self._snapshots.plan(schedule.num_scheduled_tokens)
        if self.connector:
            schedule.kv_connector_metadata = self.connector.build_connector_meta(schedule)
        return schedule, snapshots

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._snapshots.cache_ended_chunks()
        return outputs

    def holds_blocks(self, *, after_preempting: bool) -> bool:
        """Whether a request, a copy or an offer holds any page or state."""
        managers = self.kv_cache_manager.coordinator.single_type_managers
        references = sum(block.ref_cnt for manager in managers for block in manager.block_pool.blocks)
        if after_preempting:
            running = [self.kv_cache_manager.get_blocks(request.request_id).blocks for request in self.running]
            references -= sum(len(blocks) for groups in running for blocks in groups)
            references -= self._snapshots.count_slots_in_flight()
        return references > 0

    def make_stats(self, *args: Any, **options: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **options)
        if stats and self._hits:
            was_reset = stats.connector_prefix_cache_stats.reset
            stats.connector_prefix_cache_stats = self._hits.take_external(was_reset=was_reset)
        return stats

    def _offer_prompts(self, schedule: SchedulerOutput) -> dict[str, StateCheckpoint]:
        """The state before a prompt's last token is to be handed over, so the state after it goes to the null slot."""
        due = self.connector.sender.due(schedule.num_scheduled_tokens)
        for request in due:
            self.connector.sender.offer(request, self._snapshots.slot_to_read(request))
        return {request.request_id: StateCheckpoint(NULL_STATE_SLOT, request.num_prompt_tokens) for request in due}

    def _build_kv_connector_meta(self, *_: Any) -> None:
        """`plan` does it, once the snapshots are known."""

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        blocks, tokens, branch, _ = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        reach, shared = self.connector.reach(request) if self.connector else (0, 0)
        if reach > tokens:
            blocks = self.connector.pages_before_load(request, reach)
            tokens = len(blocks.blocks[PAGES]) * self.block_size
            # vLLM keeps this many pages free beside the load. With fewer than the rest of the prompt needs, two loads
            # could wait for each other; with vLLM's own number, one that needs the whole pool would never start.
            end = min(request.num_tokens + self.num_lookahead_tokens, self.max_model_len)
            self._spec_decode_step_blocks = cdiv(end, self.block_size) - cdiv(reach, self.block_size)
        return blocks, tokens, max(branch, shared), False

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, num_new_local_computed_tokens: int = 0, *_: int
    ) -> int:
        """Unlike vLLM's, a chunk ends at a block's end only where a state is to be kept."""
        if not request.is_prefill_chunk and request.status == RequestStatus.RUNNING:
            return num_new_tokens
        start = request.num_computed_tokens + num_new_local_computed_tokens
        stops = self.branches.stops(request) if self._caching else set()
        if self.connector and request.request_id in self.connector.sender.to_offer:
            if start == handed_tokens(request) and request.num_in_flight_tokens:
                return 0  # the last token's step makes the offer, and an earlier one may yet fail the request
            stops.add(handed_tokens(request))
        tokens = min(start + num_new_tokens, request.num_tokens, *(stop for stop in stops if stop > start)) - start
        return self._budget.grant(tokens, context=start) if self._budget else tokens

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if not self._holds_kv_blocks(request):
            return not self.branches.must_wait(request) and super()._handle_blocked_waiting_request(request)
        is_ready = super()._handle_blocked_waiting_request(request)
        if not self._holds_kv_blocks(request):
            # Its load failed. vLLM would leave it ahead of those that hold pages, with pages reserved that even its own
            # next load could not have. Skipped, it goes back among the other waiting requests.
            self._unreserve_parked(request)
            return False
        return is_ready

    def _free_request(self, request: Request, *args: Any, **options: Any) -> Any:
        self.branches.remove(request)
        return super()._free_request(request, *args, **options)

    def _make_cached_request_data(
        self,
        running_reqs: list[Request],
        num_scheduled_tokens: dict[str, int],
        spec_decode_tokens: dict[str, list[int]],
        req_to_new_blocks: dict[str, KVCacheBlocks],
        iteration_details: Any = None,
    ) -> CachedRequestData:
        """Our worker counts tokens itself, so it is told only of the requests that got new blocks."""
        nothing = self.kv_cache_manager.empty_kv_cache_blocks
        grown = [request for request in running_reqs if req_to_new_blocks[request.request_id] is not nothing]
        return super()._make_cached_request_data(grown, num_scheduled_tokens, spec_decode_tokens, req_to_new_blocks)


class AsyncRankScheduler(RankScheduler, AsyncScheduler):
    """It schedules a step before the last one has ended."""

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.num_spec_tokens or not scheduler_output.num_scheduled_tokens:
            return super().update_from_output(scheduler_output, model_runner_output)
        routine, rest = record_decoded_tokens(
            self.requests, scheduler_output, model_runner_output, max_model_len=self.max_model_len
        )
        outputs = super().update_from_output(rest, model_runner_output)
        for client, told in routine.items():
            outputs.setdefault(client, EngineCoreOutputs()).outputs.extend(told)
        return outputs
