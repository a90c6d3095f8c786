"""Hints are dropped, and all that is refused comes in one message."""

import dataclasses
import os
import shlex
import subprocess
import sys

import jax
import pytest
from vllm import LLM, EngineArgs

from tests.deployments import config_folder
from tests.small import small_config
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.plugin.command_line import serve_config
from vllm_ironwood.plugin.deployment import deploy, size_pools
from vllm_ironwood.plugin.flag_fates import ENGINE
from vllm_ironwood.plugin.flags import drop_hints, refuse_unsupported
from vllm_ironwood.plugin.refusals import Refusals
from vllm_ironwood.plugin.settings import Settings
from vllm_ironwood.plugin.summary import summarise

HINTS = """
    --enforce-eager --cudagraph-capture-sizes 1 2 -cc.cudagraph_mode FULL -O3 --performance-mode throughput
    --attention-backend FLASHINFER --moe-backend triton --gdn-prefill-backend triton --all2all-backend deepep_v2
    --enable-dbo --mm-processor-cache-type shm --mm-shm-cache-buffer-name mine --mm-tensor-ipc torch_shm
    --enable-extensible-kv-cache --use-replayssm --safetensors-load-strategy prefetch --release-weight-page-cache
    --speculative-config.moe_backend triton
"""
DRAFTS = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 2"
FAULTS = {
    "--grpc-port 1": "Remove --grpc-port",
    "--api-key ''": "empty",
    "--enable-lora": "Remove --enable-lora",
    "-pp 2": "Remove --pipeline-parallel-size",
    "--block-size 16": "--block-size 16",
    "--kv-cache-dtype fp8_e5m2": "--kv-cache-dtype fp8_e5m2",
    "--max-logprobs 500": "--max-logprobs 500",
    "--spec-method ngram": "speculative method 'ngram'",
    "--spec-tokens 9": "num_speculative_tokens 9",
    """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'""": "connector NixlConnector",
    "--kv-offloading-size 0": "--kv-offloading-size cannot be 0",
    "--max-num-seqs 0": "--max-num-seqs cannot be 0",
    "--additional-config.kernel pallas": "Unknown key 'kernel'",
    "--additional-config.precision best": "Unknown value 'best'",
    "--max-model-len 5000": "4,096 positions",
}


@pytest.fixture
def folder(tmp_path):
    return config_folder(tmp_path, small_config())


def test_hints_leave_vllms_configuration_as_it_is_without_them_and_get_one_line(folder):
    plain, hinted = (serve_config(folder, shlex.split(flags)) for flags in (DRAFTS, f"{DRAFTS} {HINTS}"))
    hints = Settings.of(hinted).sizes.hints
    for part in ("cache", "load", "attention", "kernel", "scheduler"):
        assert repr(getattr(hinted, f"{part}_config")) == repr(getattr(plain, f"{part}_config"))
    assert (hinted.optimization_level, hinted.performance_mode) == (plain.optimization_level, plain.performance_mode)
    assert hinted.speculative_config.moe_backend == plain.speculative_config.moe_backend

    deployment, _ = deploy(hinted, jax.devices())
    memory = size_pools(hinted, deployment, on_tpu=False)
    usual, summary = (summarise(deployment, memory, hardware="", reason="", hints=given) for given in ((), hints))
    (line,) = set(summary.splitlines()) - set(usual.splitlines())
    assert len(hints) == 17
    assert all(flag in line for flag in ("--enforce-eager", "--compilation-config", "--speculative-config.moe_backend"))


def test_each_harmless_flag_gets_its_default_back(folder):
    defaults = EngineArgs(model=folder)
    nested = ("compilation_config", "attention_config", "kernel_config", "mamba_config")
    args = dataclasses.replace(defaults)
    for name in ENGINE.harmless_names:
        setattr(args, name, {"any": 1} if name in nested else "shm")
    drop_hints(args)
    assert dataclasses.replace(args, mm_shm_cache_buffer_name=defaults.mm_shm_cache_buffer_name) == defaults


def test_each_refused_flag_is_refused_by_name(folder):
    args, refusals = EngineArgs(model=folder), Refusals()
    for name in ENGINE.why_refused:
        setattr(args, name, 12345)
    refuse_unsupported(args, refusals)
    with pytest.raises(ValueError, match=f"for {len(ENGINE.why_refused)} reasons") as refusal:
        refusals.raise_together()
    assert all(f"Remove --{name.replace('_', '-')}:" in str(refusal.value) for name in ENGINE.why_refused)


def test_faults_of_every_kind_come_in_one_message(folder):
    with pytest.raises(ValueError, match=f"for {len(FAULTS)} reasons") as refusal:
        serve_config(folder, shlex.split(" ".join(FAULTS)))
    assert [text for text in FAULTS.values() if text not in str(refusal.value)] == []


def test_offline_the_refusal_is_an_exception(folder):
    with pytest.raises(ValueError, match=r"(?s)2 reasons.*Remove --enable-lora.*Cannot split 16 experts over 3"):
        LLM(folder, enable_lora=True, data_parallel_size=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 2 --enable-lora --block-size 16", "cannot start, for 2 reasons"),  # -dp sets the number of API servers
        pytest.param("--enable-lora --block-size 16", "cannot start, for 2 reasons", marks=pytest.mark.thorough),
        pytest.param("--gpu-memory-utilization 2", "gpu_memory_utilization: ", marks=pytest.mark.thorough),
        pytest.param("--num-gpu-blocks-override 2 --max-model-len 1000", "a rank has 2", marks=pytest.mark.thorough),
        pytest.param("--api-server-count 2 --max-num-active-seqs 65", "A rank holds 64", marks=pytest.mark.thorough),
    ],
)
def test_vllm_serve_ends_with_the_refusal_and_no_traceback(flags, message):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL_FOLDER]
    command += ["--host", "127.0.0.1", "--port", "0"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    ended = subprocess.run([*command, *flags.split()], env=environment, capture_output=True, text=True, timeout=600)
    printed = ended.stdout + ended.stderr
    assert (ended.returncode, printed.count(message), "Traceback" in printed) == (1, 1, False), printed
