"""Carries the rank that a request is pinned to from the API server to the scheduler, as the request's session id.

vLLM checks X-data-parallel-rank against its one engine, and drops it before the scheduler. A session id gets there from
every route and for each of n answers, and has no other effect here.
"""

import re

from vllm.v1.request import Request

from vllm_ironwood.plugin.internals.checks import require, require_source

RANK_HEADER = "X-data-parallel-rank"
SESSION_HEADER = "X-Session-ID"
SESSION_FIELD = "session_id"  # of a body. vLLM prefers it to the header
PIN_PREFIX = "ironwood-rank:"

require(Request, SESSION_FIELD)
require_source("entrypoints/serve/engine/serving.py", f'headers.get("{RANK_HEADER}")')
require_source("entrypoints/generate/base/serving.py", f'SESSION_ID_HEADER = "{SESSION_HEADER}"')


def parse_rank(text: str, ranks: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) >= ranks:
        raise ValueError(f"{RANK_HEADER} cannot be {text[:40]!a}; give a rank from 0 to {ranks - 1}, or leave it out.")
    return int(text)


def is_pin(session_id: object) -> bool:
    return isinstance(session_id, str) and session_id.startswith(PIN_PREFIX)


def pinned_rank(request: Request, ranks: int) -> int | None:
    """Raise ValueError if there is no such rank: not every request has come through our API server."""
    return parse_rank(request.session_id.removeprefix(PIN_PREFIX), ranks) if is_pin(request.session_id) else None
