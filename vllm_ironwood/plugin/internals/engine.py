"""The engine that is building a scheduler. vLLM gives a scheduler no way to ask its workers anything."""

import sys
import traceback
from typing import Any

from vllm_ironwood.plugin.internals.checks import require_source

require_source("v1/engine/core.py", "self.scheduler: SchedulerInterface = Scheduler(", "def collective_rpc(")


def engine_of_caller() -> Any:
    """The `EngineCore`, or None for a scheduler that is built without one."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "vllm.v1.engine.core" and frame.f_code.co_name == "__init__":
            return frame.f_locals["self"]
    return None
