"""Replays the agents of `agents.py` across three real servers, through a router that follows their cache events.

    python -m benchmarks.routing [CONVERSATIONS]

The router stands in for llm-d's, and is not for serving. It weighs the fraction of the prompt that a server has
cached against its load.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import zmq
from tabulate import tabulate

from benchmarks.agents import BLOCK_TOKENS, CONVERSATIONS, FLAGS, Agents, hit_rates
from tests.plugin.indexer import Indexer
from vllm_ironwood.cli.demo import local_server, loopback
from vllm_ironwood.demo import MODEL_FOLDER

SERVERS = 3
RANKS = 2
RENDER = "/v1/chat/completions/render"  # where llm-d gets a prompt's tokens
PREFIX_WEIGHT = 3
LOAD_WEIGHT = 2
LOAD = ("vllm:num_requests_running", "vllm:num_requests_waiting")
ANSWERED = "vllm:request_success_total"

type Pick = Callable[[dict[str, Any]], str]


class Server:
    """A server's URL, and what its events and metrics say."""

    def __init__(self, stack: contextlib.ExitStack, log: Path) -> None:
        self._events = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
        self._events.subscribe("kv@")
        port = self._events.bind_to_random_port("tcp://127.0.0.1")
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}", "topic": f"kv@{port}@demo"}
        flags = [
            *FLAGS,
            "--data-parallel-size",
            str(RANKS),
            "--enable-scale-out",
            "--kv-events-config",
            json.dumps(events),
        ]
        self.url = stack.enter_context(local_server(MODEL_FOLDER, flags, log=log))
        self._index = Indexer(BLOCK_TOKENS)

    def match(self, token_ids: list[int]) -> int:
        while self._events.poll(0):
            self._index.read(self._events.recv_multipart()[-1])
        return self._index.match(token_ids)

    def count(self, *names: str) -> int:
        lines = loopback().get(f"{self.url}/metrics", timeout=60).text.splitlines()
        return int(sum(float(line.split()[-1]) for line in lines if line.partition("{")[0] in names))


def in_turn(servers: list[Server]) -> Pick:
    turns = itertools.cycle(servers)
    return lambda _: next(turns).url


def by_events(servers: list[Server]) -> Pick:
    lock = threading.Lock()
    order = list(servers)

    def pick(body: dict[str, Any]) -> str:
        token_ids = loopback().post(f"{servers[0].url}{RENDER}", json=body, timeout=60).json()["token_ids"]
        loads = {server: server.count(*LOAD) for server in servers}

        def score(server: Server) -> float:
            cached_fraction = server.match(token_ids) / len(token_ids)
            load = loads[server] / max(sum(loads.values()), 1)
            return PREFIX_WEIGHT * cached_fraction - LOAD_WEIGHT * load

        with lock:
            order.remove(best := max(order, key=score))
            order.append(best)  # a tie goes to the one that has waited longest
        return best.url

    return pick


@contextlib.contextmanager
def router(pick: Pick) -> Iterator[str]:
    class Forward(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = loopback().post(pick(body) + self.path, json=body, timeout=900)
            self.send_response_only(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def replay(servers: list[Server], pick: Pick, conversations: int) -> tuple[int, float, float, str]:
    for server in servers:
        loopback().post(f"{server.url}/reset_prefix_cache", timeout=60).raise_for_status()
    before = [server.count(ANSWERED) for server in servers]
    with router(pick) as url, ThreadPoolExecutor(conversations) as threads:
        list(threads.map((agents := Agents(url)).converse, range(conversations)))
    exchanges = agents.exchanges
    by_server = ", ".join(
        str(server.count(ANSWERED) - earlier) for server, earlier in zip(servers, before, strict=True)
    )
    return len(exchanges), *hit_rates(exchanges), by_server


def main() -> None:
    os.environ.update(VLLM_PLUGINS="ironwood", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # for /reset_prefix_cache
    conversations = int(sys.argv[1]) if sys.argv[1:] else CONVERSATIONS
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        servers = [Server(stack, Path(folder, f"{number}.log")) for number in range(SERVERS)]
        picks = {"round robin": in_turn(servers), "events": by_events(servers)}
        rows = [(name, *replay(servers, pick, conversations)) for name, pick in picks.items()]
    print(tabulate(rows, ("router", "requests", "hit rate", "possible", "by server"), floatfmt=".1%"))


if __name__ == "__main__":
    main()
