"""Every kernel and every program of the 397B lowers for Ironwood, to the hash that the record expects."""

import re
from importlib import metadata
from pathlib import Path

import pytest

import vllm_ironwood.kernels
from tests.compile import record
from tests.compile.kernel_cases import KERNEL_CASES
from tests.compile.program_cases import DEFAULT_PROGRAMS, PROGRAM_CASES, default, programs_of
from vllm_ironwood.parallel.mesh import make_mesh
from vllm_ironwood.parallel.topology import compile_only_devices
from vllm_ironwood.specs.slice import describe_slice

REPOSITORY = Path(__file__).parents[2]
SMALLER_BUCKETS = ("default/forward_16", "default/forward_64", "default/forward_256")


def thorough_if(condition, name):
    return pytest.param(name, marks=[pytest.mark.thorough] if condition else [])


@pytest.mark.parametrize("name", [thorough_if(name in SMALLER_BUCKETS, name) for name in record.CASES])
def test_it_lowers_to_the_recorded_hash(name):
    assert record.CASES[name].hash() == record.present_hash(record.read()[name]), (
        f"{name} has changed. Undo the change, compile it with `make test-compiler`, "
        "or mark it as not compiled with `make record`."
    )


@pytest.mark.compiler
@pytest.mark.thorough
@pytest.mark.parametrize("name", record.CASES)
def test_the_compiler_accepts_it(name, pytestconfig):
    case = record.CASES[name]
    compiled = case.lower(case.mesh(compile_only_devices(case.topology))).compile()
    assert name in PROGRAM_CASES or "tpu_custom_call" in compiled.as_text()
    if pytestconfig.getoption("accept_hashes"):
        record.write(record.read() | {name: {"accepted": case.hash(), "libtpu": metadata.version("libtpu")}})


def test_the_record_has_every_kernel_and_every_program():
    assert list(record.read()) == list(record.CASES), "Run `make record`."
    kernels = Path(vllm_ironwood.kernels.__file__).parent.glob("*/pallas.py")
    assert {name.split("/")[0] for name in KERNEL_CASES} == {kernel.parent.name for kernel in kernels}
    mesh = make_mesh(describe_slice(), dp=8, tp=1).abstract_mesh
    assert tuple(programs_of(default, mesh)) == DEFAULT_PROGRAMS


def test_marking_a_change_never_accepts_it():
    accepted = {"accepted": "old", "libtpu": "1"}
    assert record.marked(accepted, "new") == accepted | {"not_compiled": "new"}
    assert record.marked(record.marked(accepted, "new"), "old") == accepted
    assert record.marked(record.NEVER_ACCEPTED, "new") == {"accepted": None, "libtpu": None, "not_compiled": "new"}


def test_the_docs_say_what_has_not_been_compiled():
    not_compiled = {name for name, entry in record.read().items() if "not_compiled" in entry}
    listed = (REPOSITORY / "docs/testing.md").read_text().partition("### Not compiled")[2].partition("\n#")[0]
    assert set(re.findall(r"`(\w+/\w+)`", listed)) == not_compiled

    first_screen = " ".join((REPOSITORY / "README.md").read_text().partition("```")[0].replace("\n>", " ").split())
    for cases, words in [(KERNEL_CASES, "kernel cases"), (PROGRAM_CASES, "programs")]:
        assert f"{len(cases.keys() - not_compiled)} of {len(cases)} {words}" in first_screen
