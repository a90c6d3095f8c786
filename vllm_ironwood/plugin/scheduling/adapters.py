"""Names each request's adapter by its content, and keeps a step within --max-loras over all ranks.

vLLM hashes an adapter's name and path into its blocks, so new weights saved to the same path would meet the old ones'
pages. Its own limit counts only the requests that a step schedules, while a held prompt keeps its adapter too.
"""

from collections.abc import Callable, Iterable

import msgspec
from vllm.outputs import RequestError
from vllm.v1.request import Request, RequestStatus


def key_of(request: Request) -> str | None:
    return request.lora_request.lora_path if request.lora_request else None


def name_by_content(request: Request, ask_workers: Callable[..., list]) -> RequestError | None:
    """Have the workers hold the request's adapter, and put its key in place of its path."""
    key, fault = ask_workers("hold_adapter", args=(request.lora_request,))[0]
    if fault:
        return RequestError("validation_error", fault)
    request.lora_request = msgspec.structs.replace(request.lora_request, lora_path=key)
    request.block_hashes.clear()
    request.update_block_hashes()
    return None


def open_adapters(requests: Iterable[Request], *, slots: int, by_priority: bool) -> set[str | None]:
    """The adapters whose waiting requests may start in this step. None stands for the base model.

    Free slots go to the longest waits. If one is left out, an adapter whose running requests all came after it takes no
    new ones, so a busy adapter cannot keep its slot for ever.
    """
    running: dict[str | None, tuple] = {}
    waiting: dict[str | None, tuple] = {}
    holds_pages = set()
    for request in requests:
        turns = running if request.status == RequestStatus.RUNNING else waiting
        turn = request.priority if by_priority else 0, request.arrival_time
        key = key_of(request)
        turns[key] = min(turn, turns.get(key, turn))
        if request.num_computed_tokens:
            holds_pages.add(key)
    # A request that has loaded its prefix comes first: the others may be waiting for its pages.
    queue = sorted(waiting.keys() - running.keys(), key=lambda key: (key not in holds_pages, waiting[key]))
    free = slots - len(running)
    first_left_out = min((waiting[key] for key in queue[free:]), default=None)
    kept = (key for key, turn in running.items() if first_left_out is None or turn <= first_left_out)
    return {None, *kept, *queue[:free]}
