"""`vllm serve` on two processes, with a kernel that never ends on one of them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from vllm_ironwood.demo import MODEL_FOLDER

PATIENCE_SECONDS = 600  # tells a hang from a slow machine

# Every process that vLLM spawns runs the top of this script again.
SERVE = """
import jax, pytest
from tests.doctor.stand_ins import never_ending, replace_kernels
from vllm_ironwood.doctor import case, start_up

def reduce_scatter(right, x, **keywords):
    return right(never_ending(lambda x: x, x) if jax.process_index() == 1 else x, **keywords)

replace_kernels(pytest.MonkeyPatch(), reduce_scatter=reduce_scatter)
start_up.CHECKED = ("interpret",)
case.RUN_SECONDS["interpret"] = 15
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main
    main()
"""


@contextlib.contextmanager
def host(script, flags, *, log):
    environment = os.environ | {"PYTHONPATH": os.getcwd(), "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, script, "serve", MODEL_FOLDER, *flags],
            stdout=output,
            stderr=output,
            env=environment | {"GLOO_SOCKET_IFNAME": "lo"},
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.thorough
def test_a_kernel_that_hangs_on_one_host_ends_both_by_name(tmp_path):
    (script := tmp_path / "serve.py").write_text(SERVE)
    flags = f"-dp 2 --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --language-model-only".split()
    flags += ["--additional-config", '{"kernels": {"reduce_scatter": "interpret"}}']
    logs = tmp_path / "leader.log", tmp_path / "follower.log"
    with (
        host(
            script, [*flags, *f"--host 127.0.0.1 --port {free_port()} --api-server-count 1".split()], log=logs[0]
        ) as a,
        host(script, [*flags, "--node-rank", "1", "--headless"], log=logs[1]) as b,
    ):
        assert a.wait(PATIENCE_SECONDS) and b.wait(PATIENCE_SECONDS)
    texts = [log.read_text() for log in logs]
    assert all("Checking the reduce_scatter kernel" in text and "Loading weights" not in text for text in texts)
    assert "The reduce_scatter kernel hangs: it did not run within 15 s." in "".join(texts)
    assert """--additional-config '{"kernels": "reference"}'""" in "".join(texts)
