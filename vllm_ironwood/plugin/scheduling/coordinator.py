"""Decides what no rank can decide alone: where a request goes, and what each rank may prefill in a step."""

import itertools
from collections.abc import Sequence

from vllm.v1.request import Request

from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.scheduling.placement import place
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler
from vllm_ironwood.plugin.scheduling.steps import RankSchedules


class Coordinator:
    def __init__(self, ranks: Sequence[RankScheduler], settings: Settings) -> None:
        self._ranks = ranks
        self._turns = itertools.cycle(ranks) if settings.placement == "round_robin" else None

    def place(self, request: Request) -> RankScheduler:
        return next(self._turns) if self._turns else place(request, self._ranks)

    def schedule(self, throttle_prefills: bool) -> RankSchedules:
        decoding = any(not request.is_prefill_chunk for rank in self._ranks for request in rank.running)
        schedules = RankSchedules.of([rank.plan(throttle_prefills, someone_decodes=decoding) for rank in self._ranks])
        most_tokens = max(schedule.total_num_scheduled_tokens for schedule in schedules.ranks)
        schedules.bucket = self._ranks[0].deployment.bucket_for(most_tokens)
        return schedules
