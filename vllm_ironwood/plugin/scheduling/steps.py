"""A step's messages between the scheduler and the worker, and their translation to and from the runner's."""

import itertools
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.worker.requests import mm_item_of, sampling_of
from vllm_ironwood.plugin.worker.status import WorkerStatus
from vllm_ironwood.runner.host.results import PendingResult
from vllm_ironwood.runner.plan import NewRequest, StepPlan
from vllm_ironwood.specs import Adapter
from vllm_ironwood.state_cache.writes import StateOrder


@dataclass
class RankSchedules(SchedulerOutput):
    """Every rank's schedule. Of the inherited fields, only those that the engine reads are filled."""

    ranks: Sequence[SchedulerOutput] = ()
    state_orders: dict[str, StateOrder] = field(default_factory=dict)
    slices: dict[str, list[int]] = field(default_factory=dict)  # as in `StepPlan`
    bucket: int = 0  # that every rank's tokens are padded to
    held_prompts: int = 0  # that have fewer tokens in this step than they would with no hold
    adapters: Collection[str] = ()  # the keys of those that any request has, running or waiting
    epoch: int = 0  # of the worker's caches, as the scheduler knew it

    @classmethod
    def of(cls, plans: Sequence[tuple[SchedulerOutput, dict[str, StateOrder]]]) -> "RankSchedules":
        ranks, orders = zip(*plans, strict=True)
        scheduled: dict[str, int] = {}
        for rank in ranks:
            scheduled |= rank.num_scheduled_tokens
        return cls(
            ranks=ranks,
            state_orders={request_id: order for rank in orders for request_id, order in rank.items()},
            scheduled_new_reqs=[request for rank in ranks for request in rank.scheduled_new_reqs],
            scheduled_cached_reqs=CachedRequestData.make_empty(),
            num_scheduled_tokens=scheduled,
            total_num_scheduled_tokens=sum(rank.total_num_scheduled_tokens for rank in ranks),
            scheduled_spec_decode_tokens={},
            scheduled_encoder_inputs={},
            finished_req_ids=set(),
            free_encoder_mm_hashes=[],
            has_structured_output_requests=any(rank.has_structured_output_requests for rank in ranks),
            has_structured_output_spec_decode=any(rank.has_structured_output_spec_decode for rank in ranks),
            pending_structured_output_tokens=any(rank.pending_structured_output_tokens for rank in ranks),
        )


@dataclass
class RankOutputs(ModelRunnerOutput):
    """Every rank's output, and the requests that could not be sampled."""

    ranks: list[ModelRunnerOutput] = field(default_factory=list)
    failures: dict[str, int] = field(default_factory=dict)
    # By request: the routing that is due, and the number of its sampled tokens, each of which ends one more entry.
    routed_experts: dict[str, tuple[np.ndarray, int]] = field(default_factory=dict)
    status: WorkerStatus | None = None  # if the worker did not run the step

    @classmethod
    def void(
        cls, schedules: RankSchedules, status: WorkerStatus, reports: Sequence[KVConnectorOutput]
    ) -> "RankOutputs":
        """Of a step that was not run."""
        names = (list(rank.num_scheduled_tokens) for rank in schedules.ranks)
        ranks = [ModelRunnerOutput(req_ids=own, sampled_token_ids=[[] for _ in own]) for own in names]
        return cls(req_ids=[], ranks=ranks, status=status).with_reports(reports)

    @classmethod
    def empty(cls, ranks: int, reports: Sequence[KVConnectorOutput] = ()) -> "RankOutputs":
        return cls(req_ids=[], ranks=[ModelRunnerOutput(req_ids=[]) for _ in range(ranks)]).with_reports(reports)

    def with_reports(self, reports: Sequence[KVConnectorOutput]) -> "RankOutputs":
        for output, report in zip(self.ranks, reports, strict=False):
            output.kv_connector_output = report
        return self

    def attach_routed_experts(self, outputs: Sequence[EngineCoreOutput]) -> None:
        """The scheduler has dropped the tokens that were sampled after a stop."""
        for output in outputs:
            if output.new_token_ids:
                due, sampled = self.routed_experts[output.request_id]
                output.routed_experts = due[: len(due) - sampled + len(output.new_token_ids)]

    def lost_prompts(self) -> list[tuple[str, str]]:
        """The requests whose prompts did not arrive from a prefill server, and why."""
        reports = filter(None, (output.kv_connector_output for output in self.ranks))
        return [failure for report in reports for failure in report.kv_connector_worker_meta.failures.items()]


def plan_of(
    schedules: RankSchedules, seeds: random.Random, *, page_tokens: int, adapters: Mapping[str, Adapter]
) -> StepPlan:
    plan = StepPlan(
        state_orders=schedules.state_orders, scheduled=schedules.num_scheduled_tokens, slices=schedules.slices
    )
    for rank, schedule in enumerate(schedules.ranks):
        # The order of a set differs between hosts, and would free the request indices in different orders.
        plan.released.extend(sorted([*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())]))
        plan.forgotten.extend((rank, key) for key in schedule.free_encoder_mm_hashes)
        plan.to_encode.update(schedule.scheduled_encoder_inputs)
        for new in schedule.scheduled_new_reqs:
            cached_pages = cdiv(new.num_computed_tokens, page_tokens)
            adapter = adapters[new.lora_request.lora_path] if new.lora_request else None
            plan.admitted.append(_new_request(new, rank, seeds, cached_pages=cached_pages, adapter=adapter))
            plan.new_pages[new.req_id] = new.block_ids[PAGES][cached_pages:]
        running = schedule.scheduled_cached_reqs
        grown = zip(running.req_ids, running.new_block_ids, strict=True)
        plan.new_pages.update({request_id: ids[PAGES] for request_id, ids in grown if ids})
    return plan


def _new_request(
    new: NewRequestData, rank: int, seeds: random.Random, *, cached_pages: int, adapter: Adapter | None
) -> NewRequest:
    return NewRequest(
        id=new.req_id,
        rank=rank,
        token_ids=new.prefill_token_ids,
        prompt_length=new.prompt_len,
        sampling=sampling_of(new.sampling_params, seeds),
        cached_tokens=new.num_computed_tokens,
        cached_pages=new.block_ids[PAGES][:cached_pages],
        mm_items=list(map(mm_item_of, new.mm_features)),
        adapter=adapter,
    )


@dataclass
class PendingOutputs(AsyncModelRunnerOutput):
    schedules: RankSchedules
    pending: PendingResult
    reports: Sequence[KVConnectorOutput] = ()  # by rank, if there is a connector

    def get_output(self) -> RankOutputs:
        result = self.pending.wait()
        each = len(self.pending.sampled)  # tokens with logprobs, for a request
        prompts = {name: LogprobsTensors(*map(torch.from_numpy, own)) for name, own in result.prompt_logprobs.items()}
        of_token_ids = {name: torch.from_numpy(own) for name, own in result.prompt_token_logprobs.items()}
        ends = itertools.accumulate((len(rank.num_scheduled_tokens) for rank in self.schedules.ranks), initial=0)
        ranks = [
            ModelRunnerOutput(
                req_ids=list(schedule.num_scheduled_tokens),
                sampled_token_ids=result.token_ids[start:end],
                logprobs=result.logprobs and LogprobsLists(*result.logprobs, range(start * each, end * each, each)),
                prompt_logprobs_dict=prompts,
                prompt_token_id_logprobs_dict=of_token_ids,
            )
            for schedule, (start, end) in zip(self.schedules.ranks, itertools.pairwise(ends), strict=True)
        ]
        outputs = RankOutputs(req_ids=[], ranks=ranks, failures=result.failures)
        if due := result.routed_experts:
            sampled = zip(self.schedules.num_scheduled_tokens, result.token_ids, strict=True)
            outputs.routed_experts = {name: (due[name], len(tokens)) for name, tokens in sampled if tokens}
        return outputs.with_reports(self.reports)

    def get_kv_connector_output(self) -> None:
        """Only the executor of several hosts asks, and there is no connector with it."""
