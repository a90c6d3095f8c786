"""Empties a rank's running queue, and keeps it empty, without resetting its caches or logging a pause."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_ironwood.plugin.internals.checks import require

require(Scheduler, "_preempt_request", "_pause_state", "running")


def preempt_all(rank: Scheduler) -> None:
    """They keep their order and their tokens, except those of steps that are still in flight."""
    while rank.running:
        rank._preempt_request(rank.running.pop(), time.monotonic(), drop_stale_output=True)


@contextmanager
def admitting_none(ranks: Sequence[Scheduler]) -> Iterator[None]:
    """Only a request that holds pages already may start."""
    unpaused = [rank for rank in ranks if rank._pause_state == PauseState.UNPAUSED]
    for rank in unpaused:
        rank._pause_state = PauseState.PAUSED_NEW
    try:
        yield
    finally:
        for rank in unpaused:
            rank._pause_state = PauseState.UNPAUSED
