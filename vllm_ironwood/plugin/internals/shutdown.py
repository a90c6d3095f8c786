"""Stopping an API server: requests in progress get --shutdown-timeout to finish, and no client is left waiting.

A lone API server owns the engine, and vLLM lets that drain. Of several, each would drop its requests at once, so these
take the signal themselves and pass it on when they are done.
"""

import asyncio
import signal
from http import HTTPStatus
from typing import Any

import zmq
from starlette.datastructures import State
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve import create_error_response
from vllm.v1.engine.core_client import AsyncMPClient, BackgroundResources

from vllm_ironwood.plugin.internals.checks import require, require_source

require(AsyncMPClient, "client_count", "resources")
require(BackgroundResources, "output_socket")
require_source("entrypoints/launchers/launcher.py", "state.server =", "state.draining =", "state.request_shutdown =")

FLUSH_SECONDS = 1  # for answers and errors that are on their way to reach the clients
CUT_OFF_SECONDS = 5  # after the engine has gone, for slow clients to read what they were sent
STOPPING = "The server is shutting down; send the request to another one."


class GracefulShutdown:
    """ASGI middleware. It counts the requests in progress, and turns new ones away once the server is stopping."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        if scope["type"] == "lifespan" and hasattr(state, "server"):
            await self._run(state, scope, receive, send)
        elif scope["type"] != "http" or scope["path"].rstrip("/").endswith("/metrics"):
            await self._app(scope, receive, send)
        elif getattr(state, "draining", False):
            error = create_error_response(STOPPING, "ServiceUnavailableError", HTTPStatus.SERVICE_UNAVAILABLE)
            await JSONResponse(error.model_dump(), error.error.code, {"Connection": "close"})(scope, receive, send)
        else:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._requests += 1
        self._idle.clear()
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            if not self._requests:
                self._idle.set()

    async def _run(self, state: State, scope: Scope, receive: Receive, send: Send) -> None:
        # uvicorn would wait for ever on a call to a dead engine, a half-sent body or a client that does not read.
        state.server.config.timeout_graceful_shutdown = CUT_OFF_SECONDS
        engine = state.engine_client
        shares_engine = engine is not None and engine.engine_core.client_count > 1
        draining = asyncio.create_task(self._drain_on_signal(state)) if shares_engine else None
        try:
            await self._app(scope, receive, send)
        finally:
            if draining:
                draining.cancel()

    async def _drain_on_signal(self, state: State) -> None:
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        engine_lost = asyncio.create_task(_wait_until_lost(state.engine_client))
        try:
            await signalled.wait()
            state.draining = True
            # The parent kills this process when the whole timeout has passed.
            seconds = max(state.engine_client.vllm_config.shutdown_timeout - FLUSH_SECONDS, 0)
            idle = asyncio.create_task(self._idle.wait())
            await asyncio.wait([idle, engine_lost], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            state.request_shutdown()
        finally:
            engine_lost.cancel()


async def _wait_until_lost(engine: Any) -> None:
    """An engine that is killed tells nobody, and the parent then sends the same signal as for an orderly stop."""
    with engine.engine_core.resources.output_socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events:
        await events.recv_multipart()
    await asyncio.sleep(FLUSH_SECONDS)
