"""With an API key set, only health and metrics answer without it. vLLM itself guards just four path prefixes."""

from collections.abc import Sequence
from http import HTTPStatus

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware import authenticate

from vllm_ironwood.plugin.internals.checks import require

require(authenticate, "get_route_path")
require(authenticate.AuthenticationMiddleware, "app", "verify_token")

get_route_path = authenticate.get_route_path  # a guard must read a path as the router does, or it could be evaded
# Probes and scrapers hold no key. /health_generate takes no prompt and gives no token: it runs an empty step, and only
# on an idle engine. /ping is /health under SageMaker's name.
OPEN_PATHS = frozenset({"/health", "/health_generate", "/ping", "/metrics"})


def require_key(app: FastAPI) -> None:
    if keys := checked_keys(app.state.args.api_key):
        app.add_middleware(RequireKey, tokens=keys)


def checked_keys(flag: Sequence[str | None] | None) -> list[str]:
    """The keys of --api-key, or else of VLLM_API_KEY. vLLM takes an empty one to mean that none is needed."""
    if not flag and envs.VLLM_API_KEY is None:
        return []
    source = "--api-key" if flag else "VLLM_API_KEY"
    keys = [key or "" for key in flag or [envs.VLLM_API_KEY]]
    if not all(keys):
        raise ValueError(f"{source} is empty; give it a key, or remove it to serve without one.")
    if any(key != key.rstrip() for key in keys):
        raise ValueError(f"{source} ends in a space or a line break, which no client can send; remove that.")
    return keys


class RequireKey(authenticate.AuthenticationMiddleware):
    """ASGI middleware. It lists what is open, so any route that vLLM or another plugin adds is closed.

    A browser's preflight carries no key, and never gets here: vLLM's CORS middleware answers it first.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope.get("method") == "GET" and get_route_path(scope) in OPEN_PATHS
        if scope["type"] == "lifespan" or is_open or self.verify_token(Headers(scope=scope)):
            await self.app(scope, receive, send)
        else:  # as vLLM answers under /v1
            await JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)(scope, receive, send)
