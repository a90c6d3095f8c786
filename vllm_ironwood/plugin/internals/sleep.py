"""Refuses a deep sleep before the engine has changed anything."""

import sys

from vllm_ironwood.plugin.internals.checks import require_source
from vllm_ironwood.plugin.worker.unsupported import KEEPS_MEMORY

require_source("v1/engine/core.py", "def sleep(", "def release_kv_cache_memory(", "level >= 1")


def refuse_to_free_memory() -> None:
    """Raise if the engine is calling the scheduler on its way to a deep sleep, or to releasing the caches.

    It asks the worker only after it has aborted every request, paused and emptied the caches, and undoes none of that.
    The scheduler is the first that it calls, and is not told why, so this looks at the callers.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals["__name__"] == "vllm.v1.engine.core":
        name = frame.f_code.co_name
        if name == "release_kv_cache_memory" or (name == "sleep" and frame.f_locals["level"] >= 1):
            raise NotImplementedError(KEEPS_MEMORY)
        frame = frame.f_back
