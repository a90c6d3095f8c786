"""Measures each step and each rank, for `server/metrics.py`. Only LoRA makes it look at the requests."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from vllm.v1.request import RequestStatus

from vllm_ironwood.plugin.internals.stat_loggers import ADAPTERS, Figures
from vllm_ironwood.plugin.scheduling.figures import BUCKET, HELD_PROMPTS, NANOSECONDS, SPLIT_TOKENS, TOKENS, RankFigures
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler
from vllm_ironwood.plugin.scheduling.steps import RankSchedules


class Meter:
    def __init__(self, ranks: Sequence[RankScheduler], clock_ns: Callable[[], int] = time.monotonic_ns) -> None:
        self._ranks = ranks
        self._keys = [RankFigures.key(name, rank) for rank in range(len(ranks)) for name in RankFigures._fields]
        self._clock_ns = clock_ns
        self._launches_ns: deque[int] = deque()  # of the steps in flight, which end in this order
        self._last_end_ns = 0

    def launch_step(self) -> None:
        self._launches_ns.append(self._clock_ns())

    def end_step(self, step: RankSchedules) -> Figures:
        """A step that was launched behind another only starts when that one ends."""
        start_ns = max(self._launches_ns.popleft(), self._last_end_ns)
        self._last_end_ns = self._clock_ns()
        return {
            NANOSECONDS: self._last_end_ns - start_ns,
            BUCKET: step.bucket,
            TOKENS: step.total_num_scheduled_tokens,
            SPLIT_TOKENS: sum(map(sum, step.slices.values())),
            HELD_PROMPTS: step.held_prompts,
        }

    def read_ranks(self) -> Figures:
        values = [figure for rank in self._ranks for figure in _read(rank)]
        figures: Figures = dict(zip(self._keys, values, strict=True))
        if self._ranks[0].deployment.lora:
            figures[ADAPTERS] = self._count_adapters()
        return figures

    def _count_adapters(self) -> tuple[dict[str, int], dict[str, int]]:
        running = Counter[str]()
        waiting = Counter[str]()
        for rank in self._ranks:
            for request in rank.requests.values():
                if request.lora_request and not request.is_finished():
                    counts = running if request.status == RequestStatus.RUNNING else waiting
                    counts[request.lora_request.lora_name] += 1
        # In a fixed order, since each order would be a series of its own.
        return dict(sorted(running.items())), dict(sorted(waiting.items()))


def _read(rank: RankScheduler) -> RankFigures:
    running, waiting = rank.get_request_counts()
    pages = rank.kv_cache_manager
    states = rank.states.pool
    return RankFigures(running, waiting, pages.used_pages, states.used_slots, pages.evicted_pages, states.evictions)
