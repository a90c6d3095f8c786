"""The bytes that the 397B's compiled decode step moves."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import step
from benchmarks.prices import decode_step_bytes
from tests.compile.flagship_decode import compiled_decode
from vllm_ironwood.compilation.hlo import parse

pytestmark = [pytest.mark.compiler, pytest.mark.xdist_group("compile/test_flagship")]  # it compiles the same step


def test_the_arithmetic_agrees_with_the_compiler_on_the_bytes_that_a_step_moves():
    """libtpu writes its schedules only if it is told to before it is loaded, so the kernels' bytes take a process."""
    decode = compiled_decode()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        kernels = process.submit(step.kernel_costs, num_seqs=64, tokens=1, bucket=64).result()
    texts = decode.text, decode.programs["sample"]().compile().as_text()
    programs = [step.costs_of(parse(text), kernels) for text in texts]
    moved = sum(cost.hbm_bytes for program in programs for cost in program.values())
    predicted = decode_step_bytes(decode.deployment, requests=512, context=step.CONTEXT)
    assert predicted == pytest.approx(moved, rel=0.1)
    assert moved < 78e9
    assert sum(program[step.REARRANGING].hbm_bytes for program in programs) < 0.03 * moved


@pytest.mark.thorough
def test_8_requests_under_tp_8_move_little_more_than_they_must():
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        assert 1 < process.submit(step.few_requests).result() < 1.15
