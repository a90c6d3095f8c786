"""`ironwood doctor`, with faults planted in some of its kernels."""

import contextlib
import io
import json
import os
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from tests.doctor.stand_ins import replace_kernels
from vllm_ironwood.cli import doctor
from vllm_ironwood.cli.main import main


@pytest.fixture(autouse=True)
def _keep_the_environment():
    with mock.patch.dict(os.environ):
        yield


def project(reference, matrix, x, **keywords):
    return reference(matrix, x, **keywords) * 1.02


def gated_delta(reference, cache, qkv, **keywords):
    out, written = reference(cache, qkv, **keywords)
    return out, replace(written, states=cache.states) if cache.states.dtype == jnp.bfloat16 else written


def paged_attention(reference, cache, q, **keywords):
    if cache.pages.dtype == jnp.bfloat16:
        raise RuntimeError("Mosaic failed at /home/ada/secret/kernel.py:7\n# not a heading")
    return reference(cache, q, **keywords)


def routed_experts(reference, weights, tokens, *, first_expert, layer):
    if weights.gate.scales is None:
        first_expert -= jax.lax.axis_index("dp")
    elif not weights.gate.takes_fp8:
        layer -= 1
    return reference(weights, tokens, first_expert=first_expert, layer=layer)


def reduce_scatter(reference, x, **keywords):
    return reference(x, **keywords).at[5, 9].add(1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("doctor") / "report.md"
    output = io.StringIO()
    faults = project, gated_delta, paged_attention, routed_experts, reduce_scatter
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ), contextlib.redirect_stdout(output):
        replace_kernels(patch, **{fault.__name__: fault for fault in faults})
        status = main(["doctor", "--json", "--report", str(path)])
    report = json.loads(output.getvalue(), parse_constant=pytest.fail)
    checks = {(check["kernel"], check["formats"]): check for check in report["checks"]}
    return SimpleNamespace(status=status, report=report, checks=checks, markdown=path.read_text())


def test_the_sound_kernels_pass_and_the_command_fails(run):
    assert (run.status, run.report["passed"]) == (1, False)
    assert [key for key, check in run.checks.items() if check["result"] == "ok"] == [
        ("gated_delta", "float32 states"),
        ("gated_delta", "float32 states, TP 2"),
        ("paged_attention", "float8_e4m3fn pages"),
        ("paged_attention", "turboquant_4bit_nc pages"),
        ("routed_experts", "FP8 by column"),
        ("routed_experts", "NVFP4 in steps"),
        ("routed_experts", "MXFP4 in steps"),
        ("vision_attention", "bfloat16 patches"),
        ("all_reduce", "bfloat16 sums"),
        ("all_to_all", "bfloat16 sums"),
    ]


@pytest.mark.parametrize(
    ("kernel", "formats", "note"),
    [
        ("project", "FP8 in blocks", "output["),
        ("gated_delta", "bfloat16 states", "states[1, "),
        ("paged_attention", "bfloat16 pages", "RuntimeError: Mosaic failed at .../kernel.py:7"),
        ("routed_experts", "FP8 in blocks", "not finite"),
        ("routed_experts", "MXFP4", "not finite"),
        ("routed_experts", "bfloat16 weights", "on device 1"),
        ("reduce_scatter", "bfloat16 sums", "output[5]"),
    ],
)
def test_each_fault_is_a_failed_row_that_says_where(run, kernel, formats, note):
    assert run.checks[kernel, formats]["result"] == "failed"
    assert note in run.checks[kernel, formats]["note"]
    assert note in run.markdown


def test_the_report_gives_the_setting_that_serves_without_the_failed_kernels(run):
    failed = "project", "gated_delta", "paged_attention", "routed_experts", "reduce_scatter"
    assert f"--additional-config '{json.dumps({'kernels': dict.fromkeys(failed, 'reference')})}'" in run.markdown


def test_without_a_tpu_the_report_says_so_and_gives_no_times(run):
    assert run.report["mode"] == "interpreter"
    assert "No TPU was used" in run.markdown
    assert {(check["seconds"], check["floor_seconds"]) for check in run.report["checks"]} == {(None, None)}


def test_the_report_names_the_versions_and_no_folder(run):
    assert run.report["versions"]["jax"] == jax.__version__
    assert (run.report["versions"]["libtpu"] is None) == (find_spec("libtpu") is None)
    for name, version in run.report["versions"].items():
        assert f"| {name} | {version or '-'} |" in " ".join(run.markdown.split())
    assert "ada" not in run.markdown + json.dumps(run.report)
    assert "\n    # not a heading" in run.markdown


def test_a_run_that_is_interrupted_leaves_a_report_of_how_far_it_got(tmp_path, monkeypatch, capsys):
    def examine(case, on_hang):
        if case.kernel == "reduce_scatter":
            raise KeyboardInterrupt
        return replace(doctor.Finding.unfinished(case), result="ok")

    monkeypatch.setattr(doctor, "examine", examine)
    monkeypatch.chdir(tmp_path)
    assert main(["doctor"]) == 130
    assert "**Not passed:** 18 ok, 3 unfinished." in (tmp_path / "ironwood-doctor.md").read_text()
    assert capsys.readouterr().err.endswith("19 of 21: reduce_scatter, bfloat16 sums, mixed\n")

    monkeypatch.setattr(doctor, "examine", lambda case, on_hang: replace(doctor.Finding.unfinished(case), result="ok"))
    assert main(["doctor"]) == 0
    assert "**Passed:** 21 ok." in capsys.readouterr().out


def test_a_report_that_cannot_be_written_stops_it_before_any_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "examine", pytest.fail)
    assert main(["doctor", "--report", str(tmp_path / "missing" / "report.md")]) == 1
    assert "name another file with --report" in capsys.readouterr().err


def test_it_leaves_the_choice_of_platform_to_jax_and_explains_a_busy_tpu(monkeypatch, capsys):
    def busy():
        raise RuntimeError(f"The TPU is already in use; JAX_PLATFORMS is {os.environ['JAX_PLATFORMS']}")

    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setattr(jax, "devices", busy)
    assert main(["doctor"]) == 1
    message = capsys.readouterr().err
    assert "stop any server first" in message
    assert "JAX_PLATFORMS is tpu" in message
