"""Runs `vllm serve` on loopback for the length of a `with` block."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import requests

START_SECONDS = 900
STOP_SECONDS = 20


@contextlib.contextmanager
def local_server(model: Path, flags: Sequence[str], *, log: Path) -> Iterator[str]:
    """Yield the server's URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + START_SECONDS
        while not _is_healthy(url):
            if server.poll() is not None or time.monotonic() > deadline:
                raise OSError(f"The server did not start. Its log ends:\n{log.read_text()[-4000:]}")
            time.sleep(0.5)
        yield url
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def loopback() -> requests.Session:
    """A client that no proxy setting can send elsewhere."""
    session = requests.Session()
    session.trust_env = False
    return session


def _is_healthy(url: str) -> bool:
    try:
        return loopback().get(f"{url}/health", timeout=5).ok
    except requests.RequestException:
        return False
