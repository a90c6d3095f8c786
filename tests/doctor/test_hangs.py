"""A hang ends the process, so each test has one of its own. The limits are lowered to seconds."""

import subprocess
import sys

import pytest

PATIENCE_SECONDS = 300  # tells a hang from a slow machine

SET_UP = """
import logging, sys, dataclasses, jax, pytest
from tests.doctor.stand_ins import never_ending, replace_kernels
from vllm_ironwood.doctor import case, survey
from vllm_ironwood.parallel.mesh import mesh_for
logging.basicConfig(level=logging.INFO)
case.RUN_SECONDS.update(pallas=4, interpret=4)
small = dataclasses.replace(survey.flagship_deployment(jax.devices()), kernels="pallas", max_num_seqs=1, max_tokens=16)
"""


def ending_of(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert ended.returncode == 1
    return ended.stderr


def test_a_kernel_that_hangs_ends_the_start_by_name_with_the_suspects_so_far():
    log = ending_of(
        SET_UP
        + """
from vllm_ironwood.doctor.start_up import check_kernels
replace_kernels(pytest.MonkeyPatch(), project=lambda *_, **__: 1 / 0, reduce_scatter=never_ending)
small = dataclasses.replace(small, references=("gated_delta", "paged_attention", "routed_experts"))
check_kernels(small, mesh_for(small, jax.devices()), settings={"precision": "balanced"})
"""
    )
    before, _, after = log.partition("Checking the reduce_scatter kernel (1 of 1, on 16 tokens). It has 4 s.")
    assert "hangs" not in before
    assert "The project kernel failed to compile" in after
    assert "The reduce_scatter kernel hangs: it did not run within 4 s." in after
    references = "project", "gated_delta", "paged_attention", "routed_experts", "reduce_scatter"
    kernels = ", ".join(f'"{operation}": "reference"' for operation in references)
    assert f"""--additional-config '{{"precision": "balanced", "kernels": {{{kernels}}}}}'""" in after


@pytest.mark.thorough
def test_a_kernel_that_hangs_ends_the_doctor_with_a_report_that_names_it(tmp_path):
    script = """
from vllm_ironwood.cli import doctor, main
replace_kernels(pytest.MonkeyPatch(), all_reduce=never_ending)
doctor.plan_survey = lambda devices: survey.plan_survey(devices)[-3:]
main.main(["doctor", "--report", sys.argv[1]])
"""
    assert "2 of 3: all_reduce" in ending_of(SET_UP + script, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert "1 ok, 1 failed, 1 unfinished" in report
    assert "The all_reduce kernel hangs: it did not run within 4 s." in report
    assert """--additional-config '{"kernels": {"all_reduce": "reference"}}'""" in report


@pytest.mark.thorough
def test_a_first_run_of_the_programs_that_hangs_ends_the_start_with_the_kernels_in_use():
    script = """
import threading
from vllm_ironwood.doctor import blame
blame.WARM_UP_SECONDS = 1
with blame.watching_warm_up(dataclasses.replace(small, references=("project",)), {}):
    threading.Event().wait()
"""
    log = ending_of(SET_UP + script)
    assert "did not end within 1 s" in log
    assert "may be the cause: gated_delta, paged_attention, routed_experts, reduce_scatter." in log


def test_a_thread_that_hangs_with_the_interpreters_lock_still_ends_the_process():
    log = ending_of(
        """
import ctypes
from vllm_ironwood.doctor import deadline
deadline.GRACE_SECONDS = 0.1
def stuck():
    ctypes.PyDLL(None).sleep(1000)
with deadline.deadline(0.5, print):
    stuck()
"""
    )
    assert "in stuck" in log
