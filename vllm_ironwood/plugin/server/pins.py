"""Honours X-data-parallel-rank. A bad value is refused here, since by the scheduler's check a stream has begun."""

import json
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Scope
from vllm.exceptions import VLLMValidationError

from vllm_ironwood.plugin.internals.pins import (
    PIN_PREFIX,
    RANK_HEADER,
    SESSION_FIELD,
    SESSION_HEADER,
    is_pin,
    parse_rank,
)


def pin_request(scope: Scope, body: dict[str, Any], content: bytes) -> bytes:
    """Rewrite the headers in `scope`, and return the content to pass on."""
    given = Headers(scope=scope)
    if any(map(is_pin, [body.get(SESSION_FIELD), *given.getlist(SESSION_HEADER)])):
        raise VLLMValidationError(
            f"A session id cannot start with {PIN_PREFIX!r}; choose a rank with the {RANK_HEADER} header.",
            parameter=SESSION_FIELD,
        )
    if RANK_HEADER not in given:
        return content
    try:
        rank = parse_rank(", ".join(given.getlist(RANK_HEADER)), scope["app"].state.ranks)
    except ValueError as fault:
        raise VLLMValidationError(str(fault)) from None
    headers = MutableHeaders(scope=scope)
    del headers[RANK_HEADER]
    headers[SESSION_HEADER] = f"{PIN_PREFIX}{rank}"
    if isinstance(body.get(SESSION_FIELD), str):
        content = json.dumps({**body, SESSION_FIELD: None}).encode()
        headers["Content-Length"] = str(len(content))
    return content
