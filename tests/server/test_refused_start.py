"""What `vllm serve` prints when it cannot start."""

import os
import subprocess
import sys

import pytest

from vllm_ironwood.demo import MODEL_FOLDER


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 2 --enable-eplb --block-size 16", "cannot start, for 2 reasons"),  # -dp sets the number of API servers
        ("--enable-eplb --block-size 16", "cannot start, for 2 reasons"),
        ("--enable-auto-tool-choice --tool-call-parser nope", "invalid tool call parser: nope"),
        ("--gpu-memory-utilization 2", "gpu_memory_utilization: "),
        ("--num-gpu-blocks-override 2 --max-model-len 1000", "a rank has 2"),  # this and the next are the engine's
        ("--api-server-count 2 --max-num-active-seqs 65", "A rank holds 64"),
    ],
)
def test_vllm_serve_ends_with_the_refusal_and_no_traceback(flags, message):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL_FOLDER]
    command += ["--host", "127.0.0.1", "--port", "0"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    ended = subprocess.run([*command, *flags.split()], env=environment, capture_output=True, text=True, timeout=600)
    printed = ended.stdout + ended.stderr
    assert (ended.returncode, printed.count(message), "Traceback" in printed) == (1, 1, False), printed
