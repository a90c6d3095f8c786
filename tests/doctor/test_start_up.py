"""The short form, which `vllm serve` runs."""

import json
import shlex
import shutil
from dataclasses import replace

import jax
import pytest
from jax._src.dispatch import runtime_tokens

from tests.deployments import deployment_of
from tests.doctor.stand_ins import halting, replace_kernels
from tests.engines import Engine
from tests.slices import describe_slice
from tests.small import small_config
from vllm_ironwood.compilation.program_cache import ProgramCache
from vllm_ironwood.costs.memory import plan_memory
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.doctor import start_up
from vllm_ironwood.doctor.faults import Fault
from vllm_ironwood.doctor.start_up import check_kernels, check_programs
from vllm_ironwood.doctor.survey import flagship_deployment
from vllm_ironwood.kernels.reduce_scatter import pallas, reference
from vllm_ironwood.parallel.mesh import make_mesh
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.kernel_choice import OPERATIONS, KernelChoice
from vllm_ironwood.specs.quantization import EXPERTS, Quantization


@pytest.fixture
def small():
    deployment = replace(flagship_deployment(jax.devices()), kernels="pallas", max_num_seqs=1, max_tokens=16)
    return deployment, make_mesh(jax.devices(), dp=deployment.ranks, tp=1)


def workaround(refusal):
    """The --additional-config that an error gives, as a shell would pass it on."""
    (line,) = (line for line in str(refusal).splitlines() if line.startswith("To go on"))
    *_, flag, value = shlex.split(line)
    assert flag == "--additional-config"
    return json.loads(value)


def following(refusal, deployment):
    choice = KernelChoice.read(workaround(refusal)["kernels"])
    return replace(deployment, references=choice.references, unchecked=choice.unchecked)


def only(deployment, *kernels):
    return replace(deployment, references=tuple(one for one in OPERATIONS if one not in kernels))


def off_by_one(right, x, **keywords):
    return right(x, **keywords) + 1


def test_a_wrong_kernel_stops_the_engine_before_any_weight_is_fetched(monkeypatch):
    """It is the real kernel, in the interpreter, with its rows mixed up."""
    right = pallas.reduce_scatter
    monkeypatch.setattr(pallas, "reduce_scatter", lambda x, **keywords: right(x, **keywords)[::-1])
    monkeypatch.setattr(start_up, "CHECKED", ("interpret",))
    flags = {"dtype": "bfloat16", "data_parallel_size": 2, "language_model_only": True}
    given = {"placement": "round_robin", "kernels": {"reduce_scatter": "interpret"}}
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="reduce_scatter kernel disagrees") as refusal:
        patch.setattr("vllm_ironwood.plugin.worker.checkpoint._downloaded", pytest.fail)
        Engine(MODEL_FOLDER, **flags, additional_config=dict(given))
    assert workaround(refusal.value) == given | {"kernels": "reference"}


def test_a_bad_checkpoint_is_refused_before_any_kernel_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_ironwood.plugin.worker.worker.check_programs", pytest.fail)
    shutil.copytree(MODEL_FOLDER, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    with pytest.raises(ValueError, match="safetensors"):
        Engine(tmp_path)


def test_all_suspects_are_named_together_and_the_workaround_keeps_the_other_choices(small, monkeypatch):
    replace_kernels(
        monkeypatch,
        project=lambda right, matrix, x, layer: 1.02 * right(matrix, x, layer=layer),
        gated_delta=lambda *_, **__: 1 / 0,
        routed_experts=pytest.fail,
        reduce_scatter=off_by_one,
    )
    deployment, mesh = small
    deployment = replace(deployment, references=("routed_experts",))
    with pytest.raises(ValueError) as refusal:
        check_kernels(deployment, mesh, settings={"compile_cache": "/mnt/Ada's", "kernels": {}})
    assert "The project kernel disagrees" in str(refusal.value)
    assert "The gated_delta kernel failed to compile: ZeroDivisionError" in str(refusal.value)
    assert "The reduce_scatter kernel disagrees" in str(refusal.value)
    references = dict.fromkeys(["project", "gated_delta", "routed_experts", "reduce_scatter"], "reference")
    assert workaround(refusal.value) == {"compile_cache": "/mnt/Ada's", "kernels": references}
    assert check_kernels(following(refusal.value, deployment), mesh) == ["paged_attention"]


def test_after_a_kernel_halts_a_device_no_other_is_run_or_blamed(small, monkeypatch, request):
    request.addfinalizer(runtime_tokens.clear)  # or JAX would raise the error again at exit
    replace_kernels(monkeypatch, project=halting, reduce_scatter=off_by_one)
    with pytest.raises(ValueError, match="The project kernel failed to run") as refusal:
        check_kernels(only(small[0], "project", "reduce_scatter"), small[1])
    assert "reduce_scatter" not in workaround(refusal.value)["kernels"]
    assert "The next start will check reduce_scatter" in str(refusal.value)


def test_a_fault_of_the_check_itself_does_not_cost_the_kernel(small, monkeypatch):
    replace_kernels(monkeypatch)
    monkeypatch.setattr(reference, "reduce_scatter", lambda *_, **__: 1 / 0)
    deployment, mesh = small
    deployment = only(deployment, "reduce_scatter")
    with pytest.raises(ValueError, match="The check of reduce_scatter, and not its kernel, failed") as refusal:
        check_kernels(deployment, mesh)
    deployment = following(refusal.value, deployment)
    assert deployment.uses_kernel("reduce_scatter")
    assert check_kernels(deployment, mesh) == []


def test_a_kernel_that_cannot_be_tiled_for_the_model_is_named_with_the_workaround(small):
    model = replace(small[0].model, experts=replace(small[0].model.experts, width=192), quantization=Quantization())
    deployment = only(replace(small[0], model=model), "routed_experts")
    with pytest.raises(ValueError, match=r"routed_experts kernel failed to compile: .* multiples of 128") as refusal:
        check_kernels(deployment, small[1])
    assert workaround(refusal.value) == {"kernels": "reference"}


def test_a_fault_on_another_host_stops_this_one_with_the_same_workaround(small, monkeypatch):
    replace_kernels(monkeypatch)
    theirs = iter([None, Fault("reduce_scatter", "It is wrong on device 9."), None])
    deployment, mesh = small
    deployment = only(deployment, "reduce_scatter")
    with pytest.raises(ValueError, match="wrong on device 9") as refusal:
        check_kernels(deployment, mesh, gather=lambda own: [own, next(theirs)])
    assert workaround(refusal.value) == {"kernels": "reference"}


def test_programs_built_ahead_are_all_that_it_needs_and_it_frees_its_arrays(small, tmp_path, monkeypatch, caplog):
    replace_kernels(monkeypatch)
    cache = ProgramCache(tmp_path, *small, plan_memory(small[0], pages=2, state_slots=2))
    for name, lower in check_programs(*small).items():
        cache.get(name, lower)
    built = list(cache.compiled)
    before = jax.live_arrays()
    with jax.log_compiles():
        checked = check_kernels(*small, compile=cache.get)
    assert checked == ["project", "gated_delta", "paged_attention", "routed_experts", "reduce_scatter"]
    assert cache.loaded == built
    assert cache.compiled == built
    assert "Compiling" not in caplog.text
    assert {id(array) for array in jax.live_arrays()} <= set(map(id, before))


@pytest.mark.parametrize(("flags", "last"), [("-tp 4", "all_reduce"), ("-dp 2 -tp 2", "reduce_scatter")])
def test_under_tensor_parallelism_the_collectives_in_use_are_checked(flags, last, tmp_path, monkeypatch):
    replace_kernels(monkeypatch)
    deployment, mesh = deployment_of(tmp_path, small_config(), f"{flags} --max-num-seqs 1 --max-num-batched-tokens 16")
    assert check_kernels(replace(deployment, kernels="pallas"), mesh)[-1] == last
    replace_kernels(
        monkeypatch, **{last: lambda right, x, axes: right(x, axes=axes) + (axes == ("tp",) or last == "all_reduce")}
    )
    with pytest.raises(ValueError, match=f"The {last} kernel disagrees"):
        check_kernels(replace(deployment, kernels="pallas"), mesh)


def test_each_format_of_a_mixed_checkpoints_projections_is_checked(small, monkeypatch):
    monkeypatch.setattr(start_up, "kernels_of", lambda _: ["project"])
    deployment, mesh = small
    kept = {"attention.key": Format.NVFP4, "attention.out": Format.FP8_CHANNEL, EXPERTS[0]: Format.MXFP4}
    mixed = replace(deployment.model, quantization=Quantization("compressed-tensors", kept=kept))
    names = check_programs(replace(deployment, model=mixed), mesh)
    assert {name.partition("_project")[0] for name in names} == {"check_nvfp4", "check_fp8_channel"}


@pytest.mark.parametrize(("precision", "buckets"), [("balanced", [64, 256, 1024]), ("checkpoint", [64, 256, 1024])])
def test_each_variant_of_the_397bs_expert_kernel_is_checked(precision, buckets):
    """With bfloat16 activations, the largest bucket is summed on the SparseCores."""
    deployment = replace(flagship_deployment(describe_slice()), precision=precision)
    names = check_programs(deployment, make_mesh(describe_slice(), dp=8, tp=1))
    assert [name for name in names if "experts" in name and "pallas" in name] == [
        f"check_routed_experts_{bucket}_pallas" for bucket in buckets
    ]


@pytest.mark.thorough
def test_a_draft_heads_experts_are_checked_too_if_their_format_is_not_the_models(small, monkeypatch):
    def wrong_if_unquantised(right, weights, tokens, **where):
        return right(weights, tokens, **where) * (2 if weights.gate.scales is None else 1)

    replace_kernels(monkeypatch, routed_experts=wrong_if_unquantised)
    monkeypatch.setattr(start_up, "kernels_of", lambda _: ["routed_experts"])
    deployment, mesh = small
    model = deployment.model
    kept = {path: format for path, format in model.quantization.kept.items() if not path.startswith("draft.")}
    model = replace(model, quantization=replace(model.quantization, kept=kept))
    assert len(check_programs(replace(deployment, drafts=1), mesh)) == 2
    assert len(check_programs(replace(deployment, model=model, drafts=1), mesh)) == 4
    with pytest.raises(ValueError, match="The routed_experts kernel disagrees"):
        check_kernels(replace(deployment, model=model, drafts=1), mesh)


def test_the_workaround_runs_no_check(small):
    deployment, mesh = small
    deployment = replace(deployment, kernels="reference")
    assert check_programs(deployment, mesh) == {}
    assert check_kernels(deployment, mesh, compile=pytest.fail) == []
