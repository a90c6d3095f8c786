"""Measures each step and each rank, for `server/metrics.py`. Nothing here looks at a request."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from vllm_ironwood.plugin.internals.stat_loggers import Figures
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
        return dict(zip(self._keys, [figure for rank in self._ranks for figure in _read(rank)], strict=True))


def _read(rank: RankScheduler) -> RankFigures:
    running, waiting = rank.get_request_counts()
    pages = rank.kv_cache_manager
    states = rank.states.pool
    return RankFigures(running, waiting, pages.used_pages, states.used_slots, pages.evicted_pages, states.evictions)
