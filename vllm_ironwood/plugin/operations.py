"""The operations on a running engine that we refuse. Each is refused before anything has changed."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

KEEPS_MEMORY = "vllm-ironwood cannot give up its weights or caches; pause it with sleep level 0, or stop the server."
FIXED_WEIGHTS = "vllm-ironwood cannot update, save or checksum its weights; start a server on the new checkpoint."
FIXED_LAYOUT = "vllm-ironwood cannot change its ranks while it runs; start a server with another --data-parallel-size."
NO_LORA = "vllm-ironwood does not support LoRA; merge the adapter into the checkpoint."
NO_TORCH_MODEL = "vllm-ironwood's model is JAX functions, with no torch module; load the checkpoint with transformers."


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(reason)

    return refuse


class RefusingWorker:
    """What vLLM may ask of a worker and ours cannot do. Without these the error would name no cause."""

    sleep = wake_up = discard = _refusal(KEEPS_MEMORY)
    add_lora = remove_lora = pin_lora = _refusal(NO_LORA)
    get_model = _refusal(NO_TORCH_MODEL)
    init_weight_transfer_engine = shutdown_weight_transfer_engine = _refusal(FIXED_WEIGHTS)
    start_weight_update = start_draft_weight_update = update_weights = finish_weight_update = _refusal(FIXED_WEIGHTS)
    reload_weights = reset_weights = compute_weight_checksums = save_sharded_state = _refusal(FIXED_WEIGHTS)

    def list_loras(self) -> set[int]:
        return set()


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
