"""Starts the ranks afresh when the worker's caches have gone, with its weights or its sleep.

A step carries the epoch that it was scheduled in, and the worker runs none of another epoch. So nothing stale is
computed even before the news arrives, which on several hosts may be with that step's empty output.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from vllm.outputs import RequestError
from vllm.v1.request import Request

from vllm_ironwood.plugin.internals.preemption import admitting_none, preempt_all
from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler
from vllm_ironwood.plugin.worker.status import WorkerStatus

NO_EPOCH = -1


class Renewal:
    def __init__(
        self, ranks: Sequence[RankScheduler], ask_workers: Callable[[str], list] | None, *, hosts: int
    ) -> None:
        self.status = WorkerStatus()
        self._ranks = ranks
        self._ask_workers = ask_workers
        self._is_local = hosts == 1
        self._is_due = False
        self._clears_host = False

    @property
    def epoch(self) -> int:
        """Of the next step."""
        return NO_EPOCH if self._is_due else self.status.epoch

    def keep_up(self, *, is_idle: bool = False) -> None:
        """Asking other hosts would wait for the steps in flight, so they are asked only when none computes."""
        if self._ask_workers and (self._is_local or is_idle or self.status.fault):
            self.hear(self._ask_workers("get_status")[0])
        if self._is_due:
            self._renew()

    def hear(self, status: WorkerStatus | None) -> None:
        if status and status.epoch > self.status.epoch:
            self._clears_host |= status.weights_epoch != self.status.weights_epoch
            self._is_due = True
            self.status = status

    def reset_when_free(self) -> None:
        """Empty all caches, and run no step until then."""
        self._is_due = self._clears_host = True
        self._renew()

    def admissions(self) -> AbstractContextManager[None]:
        return admitting_none(self._ranks) if self._is_due or self.status.fault else nullcontext()

    def fault_for(self, request: Request, *, is_new: bool) -> RequestError | None:
        """A request that was there before an update waits for its end."""
        status = self.status
        if status.fault and (is_new or not status.is_updating):
            return RequestError("weights_unavailable", status.fault, retryable=True)
        if status.vision_fault and not status.is_updating and request.mm_features:
            return RequestError("validation_error", status.vision_fault)
        return None

    def _renew(self) -> None:
        """A copy holds pages until it is reported. A request that has loaded some does until it can be preempted."""
        for rank in self._ranks:
            preempt_all(rank)
        if any(rank.kv_cache_manager.is_held(()) for rank in self._ranks):
            self._clears_host = True  # the steps until then store nothing, though the index will say that they did
            return
        for rank in self._ranks:
            rank.reset_encoder_cache()
        emptied = [rank.reset_prefix_cache(reset_connector=self._clears_host) for rank in self._ranks]
        if all(emptied):
            self._is_due = self._clears_host = False
