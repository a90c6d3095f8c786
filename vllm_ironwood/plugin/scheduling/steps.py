"""A step's messages between the scheduler and the worker, and their translation to and from the runner's."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_ironwood.plugin.cache.pools import PAGES, STATES
from vllm_ironwood.plugin.worker.multimodal import mm_item_of
from vllm_ironwood.plugin.worker.sampling import sampling_of
from vllm_ironwood.runner.host.results import PendingResult
from vllm_ironwood.runner.plan import NewRequest, StateCheckpoint, StepPlan


@dataclass
class RankSchedules(SchedulerOutput):
    """Every rank's schedule. Of the inherited fields, only those that the engine reads are filled."""

    ranks: Sequence[SchedulerOutput] = ()
    snapshots: dict[str, StateCheckpoint] = field(default_factory=dict)

    @classmethod
    def of(cls, ranks: Sequence[SchedulerOutput], snapshots: Sequence[dict[str, StateCheckpoint]]) -> "RankSchedules":
        scheduled: dict[str, int] = {}
        for rank in ranks:
            scheduled |= rank.num_scheduled_tokens
        return cls(
            ranks=ranks,
            snapshots={name: snapshot for rank in snapshots for name, snapshot in rank.items()},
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

    @classmethod
    def empty(cls, ranks: int, reports: Sequence[KVConnectorOutput] = ()) -> "RankOutputs":
        return cls(req_ids=[], ranks=[ModelRunnerOutput(req_ids=[]) for _ in range(ranks)]).with_reports(reports)

    def with_reports(self, reports: Sequence[KVConnectorOutput]) -> "RankOutputs":
        for output, report in zip(self.ranks, reports, strict=False):
            output.kv_connector_output = report
        return self

    def lost_prompts(self) -> list[tuple[str, str]]:
        """The requests whose prompts did not arrive from a prefill server, and why."""
        reports = filter(None, (output.kv_connector_output for output in self.ranks))
        return [failure for report in reports for failure in report.kv_connector_worker_meta.failures.items()]


def plan_of(schedules: RankSchedules, seeds: random.Random, *, page_tokens: int) -> StepPlan:
    released, admitted, new_pages, forgotten, to_encode = [], [], {}, [], dict[str, list[int]]()
    for rank, schedule in enumerate(schedules.ranks):
        released += [*schedule.finished_req_ids, *(schedule.preempted_req_ids or ())]
        forgotten += [(rank, key) for key in schedule.free_encoder_mm_hashes]
        to_encode |= schedule.scheduled_encoder_inputs
        for new in schedule.scheduled_new_reqs:
            slots, pages, cached = (
                new.block_ids[STATES],
                new.block_ids[PAGES],
                -(-new.num_computed_tokens // page_tokens),
            )
            new_pages[new.req_id] = pages[cached:]
            request = NewRequest(
                id=new.req_id,
                rank=rank,
                token_ids=new.prefill_token_ids,
                prompt_length=new.prompt_len,
                slot=slots[-1],
                sampling=sampling_of(new.sampling_params, seeds),
                cached_tokens=new.num_computed_tokens,
                cached_pages=pages[:cached],
                cached_slot=slots[0] if cached else None,
                mm_items=list(map(mm_item_of, new.mm_features)),
            )
            admitted.append(request)
        running = schedule.scheduled_cached_reqs
        new_pages |= {name: ids[PAGES] for name, ids in zip(running.req_ids, running.new_block_ids, strict=True) if ids}
    # The order of a set differs between hosts, and would free the seats in different orders.
    scheduled = schedules.num_scheduled_tokens
    return StepPlan(sorted(released), admitted, schedules.snapshots, new_pages, scheduled, forgotten, to_encode)


@dataclass
class PendingOutputs(AsyncModelRunnerOutput):
    schedules: RankSchedules
    pending: PendingResult
    reports: Sequence[KVConnectorOutput] = ()  # by rank, if there is a connector

    def get_output(self) -> RankOutputs:
        result, ranks, first = self.pending.wait(), [], 0
        each = len(self.pending.sampled)  # rows of logprobs for a request
        prompts = {name: LogprobsTensors(*map(torch.from_numpy, rows)) for name, rows in result.prompt_logprobs.items()}
        for schedule in self.schedules.ranks:
            rows = slice(first, first := first + len(schedule.num_scheduled_tokens))
            output = ModelRunnerOutput(
                req_ids=list(schedule.num_scheduled_tokens),
                sampled_token_ids=result.token_ids[rows],
                logprobs=result.logprobs
                and LogprobsLists(*result.logprobs, range(rows.start * each, rows.stop * each, each)),
                prompt_logprobs_dict=prompts,
            )
            ranks.append(output)
        return RankOutputs(req_ids=[], ranks=ranks, failures=result.failures).with_reports(self.reports)

    def get_kv_connector_output(self) -> None:
        """Only the executor of several hosts asks, and there is no connector with it."""
