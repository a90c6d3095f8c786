"""`ironwood demo`: the real server and API, on a small trained model and 8 simulated devices."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import requests

from vllm_ironwood.demo import MODEL_FOLDER, chats

START_SECONDS = 900
STOP_SECONDS = 20
# Few sizes of step mean few programs to compile, and each further API server takes long to start on a small machine.
FLAGS = shlex.split(
    "--data-parallel-size 8 --enable-expert-parallel --max-num-seqs 16 --max-num-batched-tokens 64 "
    "--api-server-count 1 --served-model-name demo"
)
RECALL_DEPTHS = (8, 20, 100, 500, 1000, 2000)
COPY_TOKENS = (8, 20)
SHOWN_CHARACTERS = 200


def run_demo() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped then too
    rng = Random(0)
    questions = [chats.recall(rng, depth_tokens=depth) for depth in RECALL_DEPTHS]
    questions += [chats.copying(rng, tokens=tokens) for tokens in COPY_TOKENS]
    print(f"Starting, which takes a minute or two:\n  vllm serve {MODEL_FOLDER} {shlex.join(FLAGS)}\n", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="ironwood-demo-") as folder,
        local_server(MODEL_FOLDER, FLAGS, log=Path(folder, "server.log")) as url,
        ThreadPoolExecutor(len(questions)) as threads,
    ):
        print(f"Sending {len(questions)} chats at once to {url}/v1/chat/completions\n", flush=True)
        for chat, answer in zip(questions, threads.map(partial(_ask, url), questions), strict=True):
            verdict = "right" if answer == chat.answer else f"wrong; it should be: {chat.answer}"
            print(f"{textwrap.indent(_shown(chat), '> ')}\n  {answer}  ({verdict})\n", flush=True)
    print("The server has stopped. The model has learnt only to recall such facts and to repeat such text.")


def _ask(url: str, chat: chats.Chat) -> str:
    body: dict = {"model": "demo", "messages": chat.messages, "temperature": 0, "max_tokens": 60}
    response = loopback().post(f"{url}/v1/chat/completions", json=body, timeout=300)
    response.raise_for_status()
    return response.json()["choices"][0]["message"]["content"]


def _shown(chat: chats.Chat) -> str:
    """Of a long text, the fact that is asked for and the question."""
    text = chat.messages[-1]["content"]
    if len(text) <= SHOWN_CHARACTERS or text.startswith(chats.REPEAT):
        return text
    between, _, question = text.partition(chat.answer)[2].rpartition(". ")
    return f"... {chat.answer} [{chats.count_tokens(between):,} more tokens] {question}"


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
