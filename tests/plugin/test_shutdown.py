"""vLLM's HTTP server and our middleware, around an engine that only notes when it is let go."""

import asyncio
import signal
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import zmq.asyncio
from fastapi import FastAPI, Request
from vllm.entrypoints.launchers.launcher import serve_http

from vllm_ironwood.plugin.internals import shutdown

PATIENCE_SECONDS = 60  # only a failing test waits this long
AN_HOUR = 3600


class Server:
    def __init__(self, outputs, *, servers, timeout):
        self.entered = asyncio.Event()
        self.may_finish = asyncio.Event()
        self.released = False
        self.app = FastAPI()
        self.app.add_middleware(shutdown.GracefulShutdown)
        self.app.post("/work")(self.work)
        self.app.post("/metrics")(lambda: None)
        self.app.state.engine_client = SimpleNamespace(
            vllm_config=SimpleNamespace(shutdown_timeout=timeout),
            engine_core=SimpleNamespace(client_count=servers, resources=SimpleNamespace(output_socket=outputs)),
            shutdown=lambda timeout: setattr(self, "released", True),
            errored=False,
            should_keep_api_server_alive=False,
        )

    async def work(self, request: Request):
        self.entered.set()
        await request.body()
        await self.may_finish.wait()
        return "cut off" if self.released else "finished"

    async def post(self, path, *, missing_bytes=0):
        """All that the server sends until it closes the connection."""
        reader, writer = await asyncio.open_connection(*self.address)
        headers = f"Host: test\r\nConnection: close\r\nContent-Length: {missing_bytes}"
        writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        answer = await reader.read()
        writer.close()
        return answer.decode()

    async def stop_during_a_request(self, **request):
        client = asyncio.create_task(self.post("/work", **request))
        await self.entered.wait()
        signal.raise_signal(signal.SIGTERM)
        while not self.app.state.draining:
            await asyncio.sleep(0.01)
        return client


@asynccontextmanager
async def serving(**settings):
    """Leaving it waits for the server to exit."""
    with (
        zmq.asyncio.Context() as context,
        context.socket(zmq.PULL) as outputs,
        context.socket(zmq.PUSH) as engine,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = Server(outputs, **settings)
        server.engine = engine
        server.address = listener.getsockname()
        engine.connect(outputs.bind("tcp://127.0.0.1:*").addr)
        await engine.send(b"")
        await outputs.recv()

        async def run():
            await (await serve_http(server.app, listener, port=server.address[1], log_config=None))

        async with asyncio.timeout(PATIENCE_SECONDS):
            running = asyncio.create_task(run())
            yield server
            await running


@pytest.fixture(autouse=True)
def brief_waits(monkeypatch):
    monkeypatch.setattr(shutdown, "CUT_OFF_SECONDS", 0.1)
    monkeypatch.setattr(shutdown, "FLUSH_SECONDS", 0.1)


def test_one_of_several_servers_finishes_its_requests_and_turns_new_ones_away():
    async def scene():
        async with serving(servers=2, timeout=AN_HOUR) as server:
            client = await server.stop_during_a_request()
            refusal = await server.post("/work")
            assert "503" in refusal and shutdown.STOPPING in refusal
            assert "200 OK" in await server.post("/metrics")
            server.may_finish.set()
            assert "finished" in await client

    asyncio.run(scene())


@pytest.mark.parametrize("missing_bytes", [0, 9], ids=["a call that is never answered", "a half-sent body"])
@pytest.mark.parametrize(("servers", "timeout"), [(1, 0), (1, AN_HOUR), (2, 0), (2, 0.2)])
def test_a_stuck_request_gets_an_error_and_the_server_exits(servers, timeout, missing_bytes):
    async def scene():
        async with serving(servers=servers, timeout=timeout) as server:
            client = await server.stop_during_a_request(missing_bytes=missing_bytes)
            assert (await client).startswith("HTTP/1.1 500")

    asyncio.run(scene())


def test_a_server_does_not_wait_for_an_engine_that_was_killed():
    async def scene():
        async with serving(servers=2, timeout=AN_HOUR) as server:
            client = await server.stop_during_a_request()
            server.engine.close()
            assert (await client).startswith("HTTP/1.1 500")

    asyncio.run(scene())
