"""Every kernel and every program of the 397B lowers for Ironwood, to the hash that the record expects."""

import re
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

import pytest

import vllm_ironwood.kernels
from tests.compile import record
from tests.compile.kernel_cases import KERNEL_CASES, projection_case
from tests.compile.program_cases import PROGRAM_CASES, PROGRAMS, programs_of
from tests.slices import describe_slice
from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.parallel.mesh import make_mesh
from vllm_ironwood.specs.formats import Format

REPOSITORY = Path(__file__).parents[2]
# CI lowers these apart from `make test`. Each takes seconds.
OTHER_STEPS = {name for name in PROGRAM_CASES if re.search("/forward|/draft", name)} - {"default/forward_1024"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] if name in OTHER_STEPS else []) for name in record.CASES]
)
def test_it_lowers_to_the_recorded_hash(name):
    entry = record.read()[name]
    assert record.marked(entry, record.CASES[name].hash()) == entry, (
        f"{name}, or the pinned libtpu, has changed. Undo the change, compile it with `make test-compiler`, "
        "or mark it as not compiled with `make record`."
    )


@pytest.mark.compiler
@pytest.mark.thorough
@pytest.mark.parametrize("name", record.CASES)
def test_the_compiler_accepts_it(name, pytestconfig):
    """The hash is that of the lowering without devices, as JAX writes Mosaic in a later version for libtpu's."""
    case = record.CASES[name]
    lowered = case.lower(case.mesh(compile_only_devices(case.topology)))
    is_recorded = pytestconfig.getoption("accept_hashes")
    with record.verdict_on(name, libtpu=metadata.version("libtpu")) if is_recorded else nullcontext():
        assert name in PROGRAM_CASES or "tpu_custom_call" in lowered.as_text()
        lowered.compile()


def test_the_record_has_every_kernel_and_every_program():
    assert record.read().keys() == record.CASES.keys(), "Run `make record`."
    kernels = Path(vllm_ironwood.kernels.__file__).parent.glob("*/pallas.py")
    assert {name.split("/")[0] for name in KERNEL_CASES} == {kernel.parent.name for kernel in kernels}
    mesh = make_mesh(describe_slice(), dp=8, tp=1).abstract_mesh
    assert tuple(programs_of("default", mesh)) == PROGRAMS["default"]


def test_marking_a_change_never_accepts_it():
    accepted = {"accepted": "old", "libtpu": record.PINNED_LIBTPU}
    assert record.marked(accepted, "new") == accepted | {"not_compiled": "new"}
    assert record.marked(record.marked(accepted, "new"), "old") == accepted
    assert record.marked(record.NEVER_ACCEPTED, "new") == {"accepted": None, "libtpu": None, "not_compiled": "new"}
    assert record.marked(accepted | {"libtpu": "0.0.1"}, "old")["not_compiled"] == "old"


def test_a_compile_that_passes_accepts_a_hash_and_one_that_fails_withdraws_it(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "RECORD", tmp_path / "record.json")
    name = "projection/fp8"
    present = record.CASES[name].hash()
    record.write({name: record.marked(record.NEVER_ACCEPTED, present)})
    with record.verdict_on(name, libtpu=record.PINNED_LIBTPU):
        pass
    assert record.read()[name] == {"accepted": present, "libtpu": record.PINNED_LIBTPU}
    with pytest.raises(MemoryError), record.verdict_on(name, libtpu=record.PINNED_LIBTPU):
        raise MemoryError
    assert record.read()[name] == {"accepted": None, "libtpu": None, "not_compiled": present}


def test_the_docs_say_what_has_not_been_compiled():
    not_compiled = {name for name, entry in record.read().items() if "not_compiled" in entry}
    listed = (REPOSITORY / "docs/testing.md").read_text().partition("### Not compiled")[2].partition("\n#")[0]
    assert set(re.findall(r"`(\w+/\w+)`", listed)) == not_compiled

    first_screen = " ".join((REPOSITORY / "README.md").read_text().partition("```")[0].replace("\n>", " ").split())
    for cases, words in [(KERNEL_CASES, "kernel cases"), (PROGRAM_CASES, "programs")]:
        assert f"{len(cases.keys() - not_compiled)} of {len(cases)} {words}" in first_screen


def test_a_projection_by_channel_is_the_very_kernel_of_one_in_blocks():
    assert projection_case(Format.FP8_CHANNEL, tokens=1024).hash() == KERNEL_CASES["projection/fp8"].hash()
