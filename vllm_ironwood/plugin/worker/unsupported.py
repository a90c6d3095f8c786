"""The operations on a running engine that we refuse. Each is refused before anything has changed."""

from collections.abc import Callable
from typing import Any, NoReturn

NO_SLEEP_MODE = "To free device memory, start the server with --enable-sleep-mode; without it, use sleep level 0."
NO_TRANSPORT = "Start the server with --weight-transfer-config, naming inproc or sparse_disk; or call reload_weights."
NO_CHECKSUMS = "vllm-ironwood cannot reset or checksum its weights; compare its logprobs with the trainer's instead."
NO_SAVING = "vllm-ironwood cannot save its weights; save the trainer's, or serve the checkpoint that they came from."
NO_SNAPSHOT = "vllm-ironwood cannot checkpoint its process; use /sleep and /wake_up."
FIXED_LAYOUT = "vllm-ironwood cannot change its ranks while it runs; start a server with another --data-parallel-size."
NO_TORCH_MODEL = "vllm-ironwood's model is JAX functions, with no torch module; load the checkpoint with transformers."


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(reason)

    return refuse


class RefusingWorker:
    """What vLLM may ask of a worker and ours cannot do. Without these the error would name no cause."""

    get_model = _refusal(NO_TORCH_MODEL)
    reset_weights = compute_weight_checksums = _refusal(NO_CHECKSUMS)
    save_sharded_state = _refusal(NO_SAVING)
