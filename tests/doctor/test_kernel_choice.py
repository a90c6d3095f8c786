"""The `kernels` setting, from the flag to the programs."""

import json
from dataclasses import replace
from functools import partial

import jax
import pytest

from tests.deployments import WITH_TOWER, config_folder
from tests.engines import Engine
from tests.model.test_family import errors
from tests.model.test_layouts import TWO_LAYERS
from tests.oracle import FLOAT32_LIMIT, write_checkpoint
from tests.slices import describe_slice
from vllm_ironwood.compilation.cache_key import subject
from vllm_ironwood.costs.dispatch import all_to_all_buckets
from vllm_ironwood.costs.memory import plan_memory, reserve_bytes
from vllm_ironwood.costs.references import reference_encoding_bytes, reference_step_bytes
from vllm_ironwood.doctor.case import kernels_of
from vllm_ironwood.doctor.start_up import check_programs
from vllm_ironwood.kernels.matrix import FP8, Matrix
from vllm_ironwood.kernels.select import select_kernels
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment
from vllm_ironwood.plugin.config.summary import summarise
from vllm_ironwood.runner.programs import Signatures, define_programs
from vllm_ironwood.specs.kernel_choice import OPERATIONS, KernelChoice
from vllm_ironwood.specs.layout import Layout


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The 397B, with the reference of one operation and another unchecked."""
    flags = ["-dp", "8", "--additional-config", '{"kernels": {"gated_delta": "reference", "project": "unchecked"}}']
    config = serve_config(config_folder(tmp_path_factory.mktemp("397b"), WITH_TOWER), flags)
    return choose_deployment(config, describe_slice())[0]


def all_but(*operations):
    return tuple(operation for operation in OPERATIONS if operation not in operations)


@pytest.mark.parametrize(
    ("setting", "choice"),
    [
        ({}, KernelChoice()),
        ("pallas", KernelChoice("pallas")),
        ("reference", KernelChoice("reference")),
        ("interpret", KernelChoice("interpret")),
        ("unchecked", KernelChoice("pallas", unchecked=OPERATIONS)),
        ({"all_reduce": "reference", "project": "reference"}, KernelChoice(None, ("project", "all_reduce"))),
        ({"default": "reference", "project": "pallas"}, KernelChoice("pallas", all_but("project"))),
        ({"project": "interpret"}, KernelChoice("interpret", all_but("project"))),
        ({"default": "interpret", "project": "reference"}, KernelChoice("interpret", ("project",))),
        (dict.fromkeys(OPERATIONS, "reference"), KernelChoice("reference")),
    ],
)
def test_a_setting_is_read_and_written_back_with_the_same_meaning(setting, choice):
    assert KernelChoice.read(setting) == choice
    again = KernelChoice.read(json.loads(json.dumps(choice.setting())))
    assert replace(again, kernels=again.kernels or "pallas") == replace(choice, kernels=choice.kernels or "pallas")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"attention": "reference"}, "Unknown key 'attention' .* paged_attention"),
        ({"project": "xla"}, "Unknown value 'xla' for 'project' .* choose from pallas, reference"),
        ({"project": None}, "Unknown value None"),
        (["project"], "Unknown value \\['project'\\] for 'kernels'"),
        ({"default": "interpret", "project": "pallas"}, 'cannot mix "pallas"'),
    ],
)
def test_a_bad_setting_is_refused_with_the_choices(setting, message):
    with pytest.raises(ValueError, match=message):
        KernelChoice.read(setting)


def test_the_summary_names_the_exceptions_and_the_check_leaves_them_out(served):
    summary = summarise(served, plan_memory(served, pages=2, state_slots=2), hardware="TPU7x", reason="")
    assert "pallas; the reference for gated_delta; no check at start-up for project" in summary
    names = " ".join(check_programs(served, mesh_for(served, describe_slice())))
    assert [operation in names for operation in ("gated_delta", "project", "paged_attention")] == [False, False, True]


def test_a_reference_changes_the_stored_programs_key_and_skipping_a_check_does_not(served):
    key = partial(subject, mesh=mesh_for(served, describe_slice()), memory=plan_memory(served, pages=2, state_slots=2))
    assert key(served) == key(replace(served, unchecked=()))
    assert key(served) != key(replace(served, references=()))


@pytest.mark.parametrize(
    ("operation", "call"), [("paged_attention", "attention"), ("reduce_scatter", "reduce_scatter")]
)
def test_a_step_holds_the_one_kernel_that_is_left_and_no_other(served, operation, call):
    deployment = replace(served, references=all_but(operation))
    mesh = mesh_for(deployment, describe_slice()).abstract_mesh
    text = define_programs(deployment, mesh, Signatures.of(deployment, mesh, pages=3, state_slots=3))[
        "forward_16"
    ]().as_text()
    calls = {part.partition('"')[0] for part in text.split('kernel_name = "')[1:]}
    assert calls - {"attention_append"} == {call}


def test_without_its_kernel_no_step_goes_by_all_to_all(served):
    large = replace(served, layout=Layout(128))
    assert all_to_all_buckets(large) and "reduce_scatter" not in kernels_of(large)
    without = replace(large, references=("all_to_all",))
    assert not all_to_all_buckets(without) and "reduce_scatter" in kernels_of(without)


def test_the_plan_reserves_what_the_compiler_needs_for_the_hungriest_references(served):
    """It is the CPU's compiler, at one device's shapes of the 397B."""

    def temporaries(function, *shapes, **keywords):
        return jax.jit(function).lower(*shapes, **keywords).compile().memory_analysis().temp_size_in_bytes

    array = jax.ShapeDtypeStruct
    references = select_kernels("reference", chip=served.chip)
    usual = replace(served, references=())
    assert reference_encoding_bytes(usual) == 0
    assert reference_step_bytes(usual) == 0

    spec = served.model.vision
    patches = served.patch_buckets[-1]
    q, k = (array((count, spec.heads, spec.head_dim), "bfloat16") for count in (patches // 8, patches))
    bounds = array((patches // 8,), "int32")
    needed = temporaries(references.vision_attention, q, k=k, v=k, starts=bounds, ends=bounds)
    assert needed < reserve_bytes(replace(served, references=("vision_attention",))) - reserve_bytes(usual) < 3 * needed

    hidden = served.model.hidden
    width = served.model.delta_net.conv_channels
    matrix = Matrix(array((2, hidden, width), FP8), array((2, hidden // 128, width // 128), "float32"))
    needed = temporaries(references.project, matrix, array((1024, hidden), "bfloat16"), layer=array((), "int32"))
    assert needed < reference_step_bytes(replace(served, references=("project",))) < 3 * needed


@pytest.mark.parametrize(
    ("interpreted", "flags"),
    [
        (["paged_attention"], {"drafts": 1}),
        pytest.param(
            ["project", "paged_attention", "reduce_scatter"],
            {"drafts": 1, "data_parallel_size": 2},
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            ["gated_delta", "routed_experts", "all_reduce"],
            {"drafts": 1, "tensor_parallel_size": 2, "max_num_batched_tokens": 32},
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_kernels_and_references_side_by_side_match_transformers(tmp_path, interpreted, flags):
    """The draft head appends to the pages that attention reads."""
    checkpoint = write_checkpoint(tmp_path, fp8=True, with_draft=True, **TWO_LAYERS)
    engine = Engine(tmp_path, **flags, additional_config={"kernels": dict.fromkeys(interpreted, "interpret")})
    assert engine.runner.deployment.references == all_but(*interpreted)
    assert errors(engine, checkpoint, (1, 20), max_tokens=4).max() < FLOAT32_LIMIT
