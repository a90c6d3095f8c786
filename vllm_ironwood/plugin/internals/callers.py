"""What our hooks can learn only from the stack. Every process imports this, so it imports little.

The hook itself must call each function, which looks two frames up.
"""

import itertools
import sys
import traceback
from argparse import Namespace
from types import FrameType
from typing import Any

from vllm_ironwood.plugin.internals.checks import require_source

require_source("entrypoints/llm.py", "current_platform.is_tpu()")
require_source("entrypoints/llm.py", "**kwargs,")
require_source("distributed/parallel_state.py", "def cleanup_dist_env_and_memory(", "current_platform.is_cpu()")
require_source("engine/arg_utils.py", "current_platform.pre_register_and_update()", "headless: bool")
require_source("v1/engine/core.py", "def sleep(", "def release_kv_cache_memory(", "level >= 1", "def _finish_pause(")
require_source("v1/engine/core.py", "def pause_scheduler(", "_, model_executed = self.step_fn()")


def is_called_by_llm() -> bool:
    return sys._getframe(2).f_globals["__name__"] == "vllm.entrypoints.llm"


def is_called_at_exit() -> bool:
    return sys._getframe(2).f_code.co_name == "cleanup_dist_env_and_memory"


def engine_args_of_caller() -> tuple[Any, bool]:
    """The `EngineArgs` whose `create_engine_config` is running, and its `headless`."""
    variables = sys._getframe(2).f_locals
    return variables["self"], variables["headless"]


def command_line_of_caller() -> Namespace | None:
    """The flags of `vllm serve`, if that is what runs. A plugin is given the frontend's only once the engine is up."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        is_command = frame.f_globals.get("__name__", "").startswith(("vllm.entrypoints.", "vllm_ironwood."))
        if is_command and isinstance(args := frame.f_locals.get("args"), Namespace):
            return args
    return None


def llm_was_not_given(name: str) -> bool:
    """Whether `LLM()` is what runs, without this among the keywords that it passes on to `EngineArgs`."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__") == "vllm.entrypoints.llm" and frame.f_code.co_name == "__init__":
            return name not in frame.f_locals["kwargs"]
    return False


def sleep_level_of_caller() -> int:
    """The level of the sleep that the engine is on its way to, or 0. Releasing the caches counts as 1.

    It asks the worker only after it has aborted every request, paused and emptied the caches, and undoes none of that.
    The scheduler is the first that it calls, and is not told why, so this looks at the callers.
    """
    for frame in _engine_frames():
        if frame.f_code.co_name == "release_kv_cache_memory":
            return 1
        if frame.f_code.co_name == "sleep":
            return max(frame.f_locals["level"], 0)
    return 0


def is_called_to_empty_a_paused_engine() -> bool:
    return any(frame.f_code.co_name in ("_finish_pause", "release_kv_cache_memory") for frame in _engine_frames())


def is_called_by_a_pause() -> bool:
    """An engine in the caller's process may run steps as it pauses, and throws their outputs away."""
    return any(frame.f_code.co_name == "pause_scheduler" for frame in _engine_frames())


def _engine_frames() -> list[FrameType]:
    """Those of the engine's methods that led to the hook, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(3)))
    return list(itertools.takewhile(lambda frame: frame.f_globals.get("__name__") == "vllm.v1.engine.core", frames))
