"""The operations on a running engine that we refuse. Each is refused before anything has changed."""

from collections.abc import Callable
from typing import Any, NoReturn

KEEPS_MEMORY = "vllm-ironwood cannot give up its weights or caches; pause it with sleep level 0, or stop the server."
FIXED_WEIGHTS = "vllm-ironwood cannot update, save or checksum its weights; start a server on the new checkpoint."
FIXED_LAYOUT = "vllm-ironwood cannot change its ranks while it runs; start a server with another --data-parallel-size."
NO_TORCH_MODEL = "vllm-ironwood's model is JAX functions, with no torch module; load the checkpoint with transformers."


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(reason)

    return refuse


class RefusingWorker:
    """What vLLM may ask of a worker and ours cannot do. Without these the error would name no cause."""

    sleep = wake_up = discard = _refusal(KEEPS_MEMORY)
    get_model = _refusal(NO_TORCH_MODEL)
    init_weight_transfer_engine = shutdown_weight_transfer_engine = _refusal(FIXED_WEIGHTS)
    start_weight_update = start_draft_weight_update = update_weights = finish_weight_update = _refusal(FIXED_WEIGHTS)
    reload_weights = reset_weights = compute_weight_checksums = save_sharded_state = _refusal(FIXED_WEIGHTS)
