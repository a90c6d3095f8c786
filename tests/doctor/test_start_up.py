"""The short form, which `vllm serve` runs."""

from dataclasses import replace

import jax
import pytest

from tests.deployments import deployment_of
from tests.doctor.stand_ins import replace_kernels
from tests.engines import Engine
from tests.small import small_config
from vllm_ironwood.costs.memory import plan_memory
from vllm_ironwood.demo import MODEL_FOLDER
from vllm_ironwood.doctor import start_up
from vllm_ironwood.doctor.start_up import check_kernels, check_programs
from vllm_ironwood.doctor.survey import flagship_deployment
from vllm_ironwood.kernels.reduce_scatter import pallas
from vllm_ironwood.parallel.mesh import make_mesh
from vllm_ironwood.runner.program_cache import ProgramCache
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.quantization import EXPERTS, Quantization
from vllm_ironwood.specs.slice import describe_slice

WAY_ON = '{"kernels": "reference"} to --additional-config'


@pytest.fixture
def small():
    deployment = replace(flagship_deployment(jax.devices()), kernels="pallas", seats=1, max_tokens=16)
    return deployment, make_mesh(jax.devices(), dp=deployment.ranks, tp=1)


def test_a_wrong_kernel_stops_the_engine(monkeypatch):
    """It is the real kernel, in the interpreter, with its rows mixed up. Slower programs are left out."""
    right = pallas.reduce_scatter
    monkeypatch.setattr(pallas, "reduce_scatter", lambda x, **keywords: right(x, **keywords)[::-1])
    monkeypatch.setattr(start_up, "CHECKED", ("interpret",))
    monkeypatch.setattr("vllm_ironwood.plugin.worker.define_programs", lambda *_: {})
    monkeypatch.setattr(start_up, "kernels_of", lambda _: ["reduce_scatter"])
    with pytest.raises(ValueError, match="The reduce_scatter kernel disagrees with its reference") as refusal:
        Engine(MODEL_FOLDER, dtype="bfloat16", data_parallel_size=2, additional_config={"kernels": "interpret"})
    assert WAY_ON in str(refusal.value)


def test_programs_built_ahead_are_all_that_it_needs_and_it_frees_its_arrays(small, tmp_path, monkeypatch, caplog):
    replace_kernels(monkeypatch)
    cache = ProgramCache(tmp_path, *small, plan_memory(small[0], pages=2, slots=2))
    for name, lower in check_programs(*small).items():
        cache.get(name, lower)
    built, before = list(cache.compiled), jax.live_arrays()
    with jax.log_compiles():
        checked = check_kernels(*small, compile=cache.get)
    assert checked == ["project", "gated_delta", "paged_attention", "routed_experts", "reduce_scatter"]
    assert cache.loaded == cache.compiled == built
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


def test_a_wrong_block_scaled_projection_stops_a_server_at_the_default_precision(small, monkeypatch):
    replace_kernels(monkeypatch, project=lambda right, matrix, x, layer: 1.02 * right(matrix, x, layer=layer))
    with pytest.raises(ValueError, match="The project kernel disagrees"):
        check_kernels(*small)


def test_each_format_of_a_mixed_checkpoints_projections_is_checked(small, monkeypatch):
    monkeypatch.setattr(start_up, "kernels_of", lambda _: ["project"])
    deployment, mesh = small
    kept = {"attention.key": Format.NVFP4, "attention.out": Format.FP8_CHANNEL, EXPERTS[0]: Format.MXFP4}
    mixed = replace(deployment.model, quantization=Quantization("compressed-tensors", kept=kept))
    names = check_programs(replace(deployment, model=mixed), mesh)
    assert {name.partition("_project")[0] for name in names} == {"check_nvfp4", "check_fp8_channel"}


def test_a_kernel_that_raises_is_named_with_the_way_on(small, monkeypatch):
    replace_kernels(monkeypatch, gated_delta=lambda *_, **__: 1 / 0)
    with pytest.raises(ValueError, match="gated_delta kernel could not be checked: division by zero") as refusal:
        check_kernels(*small)
    assert WAY_ON in str(refusal.value)


@pytest.mark.parametrize(("precision", "buckets"), [("balanced", [64, 256, 1024]), ("checkpoint", [64, 256, 1024])])
def test_each_form_of_the_397bs_expert_kernel_is_checked(precision, buckets):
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
    (deployment, mesh), model = small, small[0].model
    kept = {path: format for path, format in model.quantization.kept.items() if not path.startswith("draft.")}
    model = replace(model, quantization=replace(model.quantization, kept=kept))
    assert len(check_programs(replace(deployment, drafts=1), mesh)) == 2
    assert len(check_programs(replace(deployment, model=model, drafts=1), mesh)) == 4
    with pytest.raises(ValueError, match="The routed_experts kernel disagrees"):
        check_kernels(replace(deployment, model=model, drafts=1), mesh)


def test_the_way_on_runs_no_check(small):
    deployment, mesh = replace(small[0], kernels="reference"), small[1]
    assert check_programs(deployment, mesh) == {}
    assert check_kernels(deployment, mesh, compile=pytest.fail) == []
