"""What the state cache reads of a request. vLLM's `Request` fits, and the names are its own."""

from collections.abc import Sequence
from typing import Protocol


class Request(Protocol):
    request_id: str
    priority: int
    block_hashes: Sequence[bytes]  # each stands for all tokens up to its block's end
    num_prompt_tokens: int
    num_tokens: int  # of the prompt and the answer so far
    num_computed_tokens: int  # once all scheduled steps have ended, if every draft is accepted
    num_in_flight_tokens: int
    shared_prefix_boundary: int  # where its cached pages end, if no state is cached there; otherwise 0

    def is_finished(self) -> bool: ...


def confirmed_tokens(request: Request) -> int:
    """Those of steps that have ended. A step in flight may yet fail the request, so only these are cached."""
    return request.num_computed_tokens - request.num_in_flight_tokens
