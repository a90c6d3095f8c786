"""What the worker tells the scheduler about the devices' memory. vLLM tells the scheduler of no weight update."""

from dataclasses import dataclass

WEIGHTS = "weights"  # vLLM's tags for what sleeps
KV_CACHE = "kv_cache"
TAGS = (WEIGHTS, KV_CACHE)
UNCHANGED = "Nothing has changed."  # a refusal ends with this. vLLM carries only an error's text to the API server


def refusal(reason: str) -> ValueError:
    return ValueError(f"{reason} {UNCHANGED}")


@dataclass(frozen=True)
class WorkerStatus:
    epoch: int = 0  # it rises with each change here, and no page or state outlasts it
    weights_epoch: int = 0  # the last in which a weight changed; no offloaded block outlasts it
    fault: str | None = None  # why nothing can be served
    is_updating: bool = False  # the fault then ends when the trainer has sent the rest
    vision_fault: str | None = None  # why no image or video can be served
