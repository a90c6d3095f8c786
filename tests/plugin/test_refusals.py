"""Hints are dropped, and all that is refused comes in one message."""

import dataclasses
import json
import multiprocessing
import shlex
import sys

import jax
import pytest
from vllm import LLM, EngineArgs

from tests.deployments import config_folder, deploy
from tests.small import small_config
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import size_pools
from vllm_ironwood.plugin.config.flag_support import ENGINE
from vllm_ironwood.plugin.config.flags import drop_hints, refuse_unsupported
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.config.summary import summarise
from vllm_ironwood.plugin.internals.tracebacks import refusal_ends_the_engine, show_refusals_plainly
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.layout import Layout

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
    "--enable-eplb": "Remove --enable-eplb",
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
    "--aux-output-config.max_bytes 9": "Remove 'max_bytes'",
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
    args = EngineArgs(model=folder)
    refusals = Refusals()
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
    with pytest.raises(ValueError, match=r"(?s)2 reasons.*Remove --enable-eplb.*Cannot split 16 experts over 3"):
        LLM(folder, enable_eplb=True, data_parallel_size=3)


def test_a_refused_start_prints_only_its_message_and_any_other_error_goes_to_the_usual_hook(monkeypatch, capsys):
    def create_engine_config(kind):
        raise kind("Remove --enable-eplb")

    passed_on = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: passed_on.append(kind))
    show_refusals_plainly()
    for kind in (ValueError, OSError):
        with pytest.raises(kind) as raised:
            create_engine_config(kind)
        sys.excepthook(kind, raised.value, raised.tb)
    assert capsys.readouterr().err == "Remove --enable-eplb\n"
    assert passed_on == [OSError]


def refuse_in_our_code():
    Layout(3).check(read_model(small_config()))


@pytest.mark.parametrize(
    ("process", "fail", "ending"),
    [
        ("EngineCore", refuse_in_our_code, SystemExit),
        ("EngineCore", lambda: json.loads("{"), ValueError),
        ("MainProcess", refuse_in_our_code, ValueError),
    ],
)
def test_only_our_own_refusal_in_the_engines_process_loses_its_traceback(monkeypatch, process, fail, ending):
    monkeypatch.setattr(multiprocessing.current_process(), "name", process)
    with pytest.raises(ending), refusal_ends_the_engine():
        fail()
