"""Data-parallel attention inside one engine: a stock scheduler for each rank, with pools of its own."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import Request, RequestStatus

from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.internals.cache_config import WorkerParams, count_every_rank
from vllm_ironwood.plugin.internals.callers import (
    is_called_by_a_pause,
    is_called_to_empty_a_paused_engine,
    sleep_level_of_caller,
)
from vllm_ironwood.plugin.internals.engine import engine_of_caller, stop_waiting_for_lost_hosts
from vllm_ironwood.plugin.internals.grammars import bound_grammar_cache
from vllm_ironwood.plugin.internals.pins import pinned_rank
from vllm_ironwood.plugin.internals.stat_loggers import attach_figures
from vllm_ironwood.plugin.scheduling.adapters import name_by_content
from vllm_ironwood.plugin.scheduling.coordinator import Coordinator
from vllm_ironwood.plugin.scheduling.meter import Meter
from vllm_ironwood.plugin.scheduling.outbox import Outbox
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler, RankScheduler, config_for_rank
from vllm_ironwood.plugin.scheduling.renewal import Renewal
from vllm_ironwood.plugin.scheduling.stats import merge_outputs, merge_stats
from vllm_ironwood.plugin.scheduling.steps import RankOutputs, RankSchedules
from vllm_ironwood.plugin.transfer.events.publisher import Publisher
from vllm_ironwood.plugin.transfer.handover.params import fault_in_params, rename_prefill_hits
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.plugin.worker.requests import fault_in_mm_items, fault_in_sampling
from vllm_ironwood.plugin.worker.status import WorkerStatus, refusal
from vllm_ironwood.runner.host.blocks import block_bytes, kinds_of
from vllm_ironwood.runner.plan import NO_TOKEN, NOT_A_NUMBER

FAILURES = {
    NO_TOKEN: RequestError(
        "validation_error",
        "Every token is ruled out; loosen allowed_token_ids, bad_words, logit_bias, min_tokens or the grammar.",
    ),
    NOT_A_NUMBER: RequestError(
        "internal_error",
        'The model computed NaN or infinity for this request; check the checkpoint, and try {"kernels": "reference"}.',
    ),
}
RECOMPUTE_INSTEAD = 'Send the request again, or set "kv_load_failure_policy" to "recompute".'
STREAMED_INPUT = RequestError("validation_error", "vllm-ironwood takes no streamed input; send each prompt whole.")


class DataParallelScheduler(SchedulerInterface):
    connector = ec_connector = None  # the engine would gather several workers' reports for them
    aux_output_connector = SimpleNamespace(flush_metadata=lambda: None)  # a pause finds no routed experts left to send

    def __init__(self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, **settings: Any) -> None:
        scheduler = AsyncRankScheduler if vllm_config.scheduler_config.async_scheduling else RankScheduler
        deployment = WorkerParams.of(kv_cache_config).deployment
        self._config = vllm_config
        self._engine = engine_of_caller()
        self._transfers = ConnectorSettings.of(vllm_config)
        self.host_index: HostIndex | None = None
        if size_bytes := self._transfers.offload_bytes:
            page_bytes, state_bytes = map(block_bytes, kinds_of(deployment))
            self.host_index = HostIndex(size_bytes, page_bytes=page_bytes, state_bytes=state_bytes)
        configs = (config_for_rank(vllm_config, deployment, rank) for rank in range(deployment.ranks))
        self.ranks = [scheduler(config, kv_cache_config, self.host_index, **settings) for config in configs]
        self.coordinator = Coordinator(self.ranks, Settings.of(vllm_config))
        self.meter = Meter(self.ranks)
        ask_workers = self._engine and self._engine.collective_rpc
        self.renewal = Renewal(self.ranks, ask_workers, hosts=vllm_config.parallel_config.nnodes)
        self._checked_status: WorkerStatus | None = self.renewal.status  # that every request was held against
        self._stats_client: int | None = None  # the first to send a request, since another may still be starting
        self._outbox = Outbox()
        self.events = Publisher(vllm_config.kv_events_config, self.ranks, self.host_index)
        count_every_rank(vllm_config, len(self.ranks))
        bound_grammar_cache(settings["structured_output_manager"])
        if self._engine and vllm_config.parallel_config.nnodes > 1:
            stop_waiting_for_lost_hosts(self._engine.model_executor)

    def get_kv_event_publisher_config(self) -> Any:
        return self.events.socket.get_publisher_config()

    def get_kv_connector(self) -> Any:
        return self.ranks[0].connector

    def add_request(self, request: Request) -> None:
        if self._stats_client is None:
            self._stats_client = request.client_index
        self.renewal.keep_up(is_idle=not any(rank.requests for rank in self.ranks))
        bad_adapter = name_by_content(request, self._engine.collective_rpc) if request.lora_request else None
        rank, bad_pin = self._choose_rank(request)
        if fault := fault_in_params(request, self._transfers):
            request.kv_transfer_params = None
        rank.add_request(request)
        fault = fault or bad_adapter or bad_pin or fault_in_sampling(request.sampling_params, self._config)
        if request.resumable:
            self._fail(request.request_id, STREAMED_INPUT)
        elif fault := fault or fault_in_mm_items(request, rank.deployment):
            self._fail(request.request_id, fault)
        else:
            self._fail_unservable([request], are_new=True)

    def _fail_unservable(self, requests: Iterable[Request], *, are_new: bool) -> None:
        """While the engine is paused, the trainer may yet put things right."""
        if not self._is_paused:
            for request in list(requests):
                if fault := self.renewal.fault_for(request, is_new=are_new):
                    self._fail(request.request_id, fault)

    def _choose_rank(self, request: Request) -> tuple[RankScheduler, RequestError | None]:
        """Even a request that is to fail needs a rank, whose step reports it."""
        if owner := self._owner(request.request_id):
            return owner, None
        try:
            pinned = pinned_rank(request, len(self.ranks))
        except ValueError as fault:
            return self.ranks[0], RequestError("validation_error", str(fault))
        return self.coordinator.place(request) if pinned is None else self.ranks[pinned], None

    def schedule(self, throttle_prefills: bool = False) -> RankSchedules:
        self.meter.launch_step()
        self.renewal.keep_up()
        if self._checked_status is not self.renewal.status:
            self._checked_status = self.renewal.status
            self._fail_unservable((own for rank in self.ranks for own in rank.requests.values()), are_new=False)
        with self.renewal.admissions():
            schedules = self.coordinator.schedule(throttle_prefills)
        schedules.epoch = self.renewal.epoch
        return schedules

    def get_grammar_bitmask(self, scheduler_output: RankSchedules) -> GrammarOutput | None:
        request_ids = []
        masks = []
        for rank, schedule in zip(self.ranks, scheduler_output.ranks, strict=True):
            if grammar := rank.get_grammar_bitmask(schedule):
                request_ids += grammar.structured_output_request_ids
                masks.append(grammar.grammar_bitmask.copy())  # the next rank fills the same buffer
        return GrammarOutput(request_ids, np.concatenate(masks)) if masks else None

    def update_from_output(
        self, scheduler_output: RankSchedules, model_runner_output: RankOutputs
    ) -> dict[int, EngineCoreOutputs]:
        """Failures come first, so that nothing that a failed step wrote is cached."""
        self.renewal.hear(model_runner_output.status)
        self.renewal.keep_up()
        is_current = scheduler_output.epoch == self.renewal.epoch  # or else its requests will be computed again
        for request_id, reason in model_runner_output.failures.items() if is_current else ():
            self._fail(request_id, FAILURES[reason])
        for request_id, cause in () if self._transfers.recomputes else model_runner_output.lost_prompts():
            self._fail(request_id, RequestError("internal_error", f"{cause} {RECOMPUTE_INSTEAD}"))
        steps = zip(self.ranks, scheduler_output.ranks, model_runner_output.ranks, strict=True)
        outputs = [rank.update_from_output(schedule, output) for rank, schedule, output in steps]
        if model_runner_output.routed_experts:
            for by_client in outputs:
                for client_outputs in by_client.values():
                    model_runner_output.attach_routed_experts(client_outputs.outputs)
        client = self._stats_client or 0
        merged = merge_outputs(self._outbox.empty_around(outputs), stats_client=client)
        step_figures = self.meter.end_step(scheduler_output)
        if client in merged and (stats := merged[client].scheduler_stats):
            attach_figures(stats, step_figures | self.meter.read_ranks())
        self.events.flush()
        if self._is_paused and is_called_by_a_pause():
            self._outbox.keep(merged)
            return {}
        if self._transfers.sends:
            for client_outputs in merged.values():
                rename_prefill_hits(client_outputs)
        return merged

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus) -> list[Request]:
        self._check_sleep(sleep_level_of_caller())
        if request_ids is not None and not isinstance(request_ids, str):
            request_ids = list(request_ids)
        return [request for rank in self.ranks for request in rank.finish_requests(request_ids, finished_status)]

    def _check_sleep(self, level: int) -> None:
        if level:
            self._engine.collective_rpc("check_can_sleep", args=(level,))

    def _fail(self, request_id: str, error: RequestError) -> None:
        for ended in self.finish_requests(request_id, RequestStatus.FINISHED_ERROR):
            self._outbox.add_failure(ended, error)

    @property
    def _is_paused(self) -> bool:
        return self.ranks[0].pause_state != PauseState.UNPAUSED

    def _owner(self, request_id: str) -> RankScheduler | None:
        return next((rank for rank in self.ranks if rank.has_request(request_id)), None)

    # The rest asks every rank.

    def has_request(self, request_id: str) -> bool:
        return self._owner(request_id) is not None

    def has_requests(self) -> bool:
        return any(rank.has_requests() for rank in self.ranks) or bool(self._outbox.kept and not self._is_paused)

    def has_finished_requests(self) -> bool:
        return any(rank.has_finished_requests() for rank in self.ranks)

    def get_num_unfinished_requests(self) -> int:
        return sum(rank.get_num_unfinished_requests() for rank in self.ranks)

    def get_request_counts(self) -> tuple[int, int]:
        running, waiting = zip(*(rank.get_request_counts() for rank in self.ranks), strict=True)
        return sum(running), sum(waiting)

    def get_kv_cache_usage(self) -> float:
        return sum(rank.get_kv_cache_usage() for rank in self.ranks) / len(self.ranks)

    def make_stats(self) -> SchedulerStats | None:
        return merge_stats([rank.make_stats() for rank in self.ranks])

    @property
    def pause_state(self) -> PauseState:
        self._check_sleep(sleep_level_of_caller())
        return self.ranks[0].pause_state

    def set_pause_state(self, pause_state: PauseState) -> None:
        self._check_sleep(sleep_level_of_caller())
        if pause_state == PauseState.UNPAUSED and self._engine:
            if self._engine.model_executor.is_sleeping:
                raise refusal("The engine is asleep; call wake_up, which also resumes it.")
            self.renewal.keep_up(is_idle=True)
            self._checked_status = None
        for rank in self.ranks:
            rank.set_pause_state(pause_state)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """vLLM tries pool by pool, so a reset that failed would already have emptied the idle ones."""
        if any(rank.kv_cache_manager.is_held(rank.running if reset_running_requests else ()) for rank in self.ranks):
            if is_called_to_empty_a_paused_engine():  # which would never free them
                self.renewal.reset_when_free()
                return True
            if reset_running_requests:
                raise RuntimeError("Cannot reset the prefix cache while blocks are being copied; try again.")
            return False
        succeeded = [rank.reset_prefix_cache(reset_running_requests, reset_connector) for rank in self.ranks]
        self.events.flush()
        return all(succeeded)

    def reset_encoder_cache(self) -> None:
        for rank in self.ranks:
            rank.reset_encoder_cache()

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        for rank in self.ranks:
            rank.update_draft_token_ids(draft_token_ids)

    def update_draft_token_ids_in_output(self, draft_token_ids: Any, scheduler_output: RankSchedules) -> None:
        for rank, schedule in zip(self.ranks, scheduler_output.ranks, strict=True):
            rank.update_draft_token_ids_in_output(draft_token_ids, schedule)

    def shutdown(self) -> None:
        for rank in self.ranks:
            rank.shutdown()
        self.events.socket.shutdown()
