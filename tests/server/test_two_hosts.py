"""Two processes on loopback, of two simulated devices each, stand in for two hosts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.oracle import FLOAT32_LIMIT, write_checkpoint
from vllm_ironwood.cli.demo import local_server, loopback

PATIENCE_SECONDS = 300  # tells a hang from a slow machine


@contextlib.contextmanager
def follower(folder, flags, *, log):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--node-rank", "1", "--headless"], stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.thorough
def test_two_hosts_give_right_answers_and_the_loss_of_one_ends_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    checkpoint = write_checkpoint(tmp_path, fp8=True, max_position_embeddings=2**16, **layers)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-dp 2 -tp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --dtype float32".split()
    flags += ["--max-num-seqs", "3", "--max-num-batched-tokens", "32"]

    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0, "return_token_ids": True}
        answer = loopback().post(f"{url}/v1/completions", json=body | {"ignore_eos": True}, timeout=PATIENCE_SECONDS)
        answer.raise_for_status()
        (choice,) = answer.json()["choices"]
        return checkpoint.errors(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]).max()

    with (
        follower(tmp_path, flags, log=tmp_path / "follower.log") as other,
        local_server(tmp_path, [*flags, "--api-server-count", "1"], log=tmp_path / "leader.log") as url,
        ThreadPoolExecutor(12) as clients,
    ):
        assert max(clients.map(complete, [list(range(n, 5 * n)) for n in range(1, 13)])) < FLOAT32_LIMIT

        (leader,) = (child for child in psutil.Process().children() if url.rpartition(":")[2] in child.cmdline())
        os.killpg(other.pid, signal.SIGSTOP)  # unlike a kill, this closes no socket, as when a cable is cut
        with pytest.raises((requests.HTTPError, requests.ConnectionError)):
            complete([1, 2, 3])
        with contextlib.suppress(requests.ConnectionError):
            assert loopback().get(f"{url}/health", timeout=PATIENCE_SECONDS).status_code == 503
        leader.wait(PATIENCE_SECONDS)
