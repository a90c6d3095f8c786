"""The engine that is building a scheduler. vLLM gives a scheduler no way to ask its workers anything."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from vllm_ironwood.plugin.internals.checks import require_source

RELEASE_REFUSED = "release_kv_cache_memory() requires"
POLL_SECONDS = 1

require_source("v1/engine/core.py", "self.scheduler: SchedulerInterface = Scheduler(", "def collective_rpc(")
require_source("v1/engine/core.py", RELEASE_REFUSED)
require_source("v1/executor/multiproc_executor.py", "self.response_mqs.append(remote_message_queue)", "self.is_failed")


def engine_of_caller() -> Any:
    """The `EngineCore`, or None for a scheduler that is built without one."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "vllm.v1.engine.core" and frame.f_code.co_name == "__init__":
            return frame.f_locals["self"]
    return None


def stop_waiting_for_lost_hosts(executor: Any) -> None:
    """When a host is lost, the first one's worker ends. vLLM would go on waiting for the lost host's answer."""

    def dequeue_until_failure(dequeue: Callable[[float], Any], timeout: float | None = None) -> Any:
        if timeout is not None:
            return dequeue(timeout)
        while not executor.is_failed:
            with suppress(TimeoutError):
                return dequeue(POLL_SECONDS)
        raise RuntimeError("A host was lost; start all hosts again.")

    for queue in executor.response_mqs[1:]:
        queue.dequeue = partial(dequeue_until_failure, queue.dequeue)
