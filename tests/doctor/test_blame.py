"""Errors of the steps' programs, which come after the check."""

import re
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import vllm_ironwood.kernels
from tests.deployments import deployment_of
from tests.slices import describe_slice
from tests.small import small_config
from vllm_ironwood.doctor.blame import naming_kernels, watching_warm_up
from vllm_ironwood.doctor.faults import Fault, refusal
from vllm_ironwood.doctor.survey import flagship_deployment
from vllm_ironwood.kernels.select import FOLDERS
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.layout import Layout

SERVED = flagship_deployment(describe_slice())
OUT_OF_MEMORY = "RESOURCE_EXHAUSTED: Ran out of memory in memory space {} for %{}.1 = bf16[16,128] custom-call()"


def test_a_kernel_that_refuses_a_steps_shapes_is_named_and_the_step_lowers_without_it(tmp_path):
    def lower(deployment):
        with naming_kernels(deployment, {}):
            shapes = Signatures.of(deployment, mesh.abstract_mesh, pages=3, state_slots=3)
            define_programs(deployment, mesh.abstract_mesh, shapes)["forward_16"]()

    config = small_config() | {"linear_key_head_dim": 64}
    deployment, mesh = deployment_of(tmp_path, config, "-dp 8 --max-num-seqs 2", devices=describe_slice())
    deployment = replace(deployment, references=("paged_attention", "routed_experts"))
    with pytest.raises(ValueError, match="failed in the gated_delta kernel") as failure:
        lower(deployment)
    assert '{"gated_delta": "reference", "paged_attention": "reference", "routed_experts"' in str(failure.value)
    lower(replace(deployment, references=("gated_delta", *deployment.references)))


@pytest.mark.parametrize(("operation", "folder"), [*FOLDERS.items(), ("routed_experts", "row_sum")])
def test_the_compilers_name_for_each_pallas_call_leads_to_its_operation(operation, folder):
    source = "".join(file.read_text() for file in Path(vllm_ironwood.kernels.__file__).parent.glob(f"{folder}/*.py"))
    calls = re.findall(r'(?:\bname=|else )"(\w+_\w+|attention)"', source)
    assert calls
    for call in calls:
        with pytest.raises(ValueError, match=f'{{"{operation}": "reference"}}'), naming_kernels(SERVED, {}):
            raise jax.errors.JaxRuntimeError(OUT_OF_MEMORY.format("vmem", call))


@pytest.mark.parametrize("text", [OUT_OF_MEMORY.format("hbm", "attention"), "the disk is full"])
def test_an_error_that_is_no_kernels_blames_none(text):
    with pytest.raises(OSError, match=re.escape(text)), naming_kernels(SERVED, {}):
        raise OSError(text)


def test_a_first_run_that_halts_names_the_kernels_in_use():
    with pytest.raises(ValueError, match=r"(?s)core halted.*cause: project, gated_delta"), watching_warm_up(SERVED, {}):
        raise jax.errors.JaxRuntimeError("INTERNAL: core halted")


@pytest.mark.parametrize(("devices", "also"), [(64, False), (128, True)])
def test_the_workaround_without_the_all_to_all_needs_no_kernel_that_cannot_span_the_slice(devices, also):
    text = refusal([Fault("all_to_all", "It is wrong.")], replace(SERVED, layout=Layout(devices)), {})
    assert ('"reduce_scatter": "reference"' in text) == also
