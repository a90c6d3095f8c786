import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from tests.four_bits import RECIPES, compressed_tensors, modelopt_mixed

from tests.deployments import deployment_of
from tests.oracle import write_checkpoint
from tests.small import small_config
from vllm_ironwood.checkpoint.dummy import dummy_weights
from vllm_ironwood.checkpoint.load import load_weights
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.costs.memory import expert_bytes, plan_memory, weight_bytes
from vllm_ironwood.costs.step import StepSeconds
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.plugin.summary import summarise
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG, MXFP4_CONFIG, NVFP4_CONFIG
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.quantization import ATTENTION, DELTA_NET, EXPERTS, MLP, Quantization

PUBLISHED = Path(__file__).parents[3] / "shared" / "models"


def quantization_of(config):
    return read_model(small_config() | {"quantization_config": config}).quantization


@pytest.mark.parametrize(
    "recipe", [pytest.param("quark", marks=pytest.mark.thorough), "compressed_nvfp4", "compressed_mxfp4"]
)
def test_a_checkpoint_loads_packed_as_the_numbers_that_its_library_decodes(tmp_path, recipe):
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
    checkpoint = write_checkpoint(tmp_path, recipe=RECIPES[recipe], **shape)
    deployment, mesh = deployment_of(tmp_path, checkpoint.config, "-dp 2 --dtype float32")
    weights = load_weights(Folder(tmp_path), deployment.model, QwenWeights.abstract(deployment, mesh))
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(weights)) == weight_bytes(deployment)
    assert weights.feed_forward.experts.down.values.nbytes == 2 * 4 * 128 * 256 // 2

    first, second = checkpoint.model.model.layers
    gates = torch.cat([first.linear_attn.in_proj_b.weight, first.linear_attn.in_proj_a.weight])
    for matrix, layer, true in [
        (weights.feed_forward.experts.down, 1, second.mlp.experts.down_proj),
        (weights.feed_forward.experts.up, 0, first.mlp.experts.gate_up_proj[:, 128:]),
        (weights.attention.gate, 0, second.self_attn.q_proj.weight.unflatten(0, (-1, 2, 256))[:, 1].flatten(0, 1)),
        (weights.delta_net.beta_and_time_step, 0, gates),
    ]:
        # NVFP4's two scales are multiplied in another order.
        np.testing.assert_allclose(jax.jit(type(matrix).decode)(matrix)[layer], true.detach().mT, rtol=2**-22)
    head = checkpoint.model.lm_head.weight.detach()
    np.testing.assert_array_equal(np.asarray(weights.vocabulary.head)[: len(head)], head)


def test_a_share_that_is_padded_under_tensor_parallelism_stands_for_zeros(tmp_path):
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
    checkpoint = write_checkpoint(tmp_path, recipe=RECIPES["compressed_mxfp4"], **shape)
    deployment, mesh = deployment_of(tmp_path, checkpoint.config, "-tp 2 --dtype float32")
    down = load_weights(
        Folder(tmp_path), deployment.model, QwenWeights.abstract(deployment, mesh)
    ).feed_forward.shared.down
    true = torch.stack(
        [layer.mlp.shared_expert.down_proj.weight.detach().mT for layer in checkpoint.model.model.layers]
    )
    np.testing.assert_array_equal(jax.jit(type(down).decode)(down), np.concatenate([true, 0 * true]))


def test_ignoring_a_parent_in_compressed_tensors_leaves_its_projections_quantised():
    config = RECIPES["compressed_nvfp4"].config
    assert quantization_of(config | {"ignore": [*config["ignore"], "model.layers.0.linear_attn"]}) == quantization_of(
        config
    )


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not beside this checkout")
@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_nvidias_configs_are_read_alike_from_either_file(file):
    def read(model):
        config, own = (json.loads((PUBLISHED / model / name).read_text()) for name in ("config.json", file))
        return read_model(config | {"quantization_config": own.get("quantization_config", own)}).quantization

    experts, plain = dict.fromkeys(EXPERTS, Format.NVFP4), Quantization("modelopt")
    mixed = dict.fromkeys(ATTENTION + DELTA_NET, Format.FP8_TENSOR) | dict.fromkeys([*MLP, "lm_head"], Format.NVFP4)
    assert read("Qwen3.5-397B-A17B-NVFP4") == Quantization("modelopt", experts, draft=plain)
    assert read("Qwen3.6-35B-A3B-NVFP4") == Quantization("modelopt", experts | mixed, draft=plain)


def test_a_mixed_table_that_is_only_in_its_own_file_is_found(tmp_path):
    whole = RECIPES["modelopt_mixed"].config
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": whole})
    )
    short = {key: value for key, value in whole.items() if key != "quantized_layers"}
    for config in ({}, {"quantization_config": short}):
        assert deployment_of(tmp_path, small_config() | config)[0].model.quantization == quantization_of(whole)


def test_experts_that_differ_in_one_layer_or_matrix_are_all_decoded():
    quantization = quantization_of(NVFP4_CONFIG | {"ignore": [*NVFP4_CONFIG["ignore"], "*.2.mlp.experts.*.up_proj"]})
    assert (quantization.kept, set(quantization.decoded)) == ({}, set(EXPERTS))
    assert [quantization.stored("experts.up_proj", layer) for layer in (1, 2)] == [Format.NVFP4, Format.PLAIN]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "mxfp4"}, "'mxfp4'"),
        (NVFP4_CONFIG | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (NVFP4_CONFIG | {"group_size": 32}, "groups of 32"),
        (modelopt_mixed({"lm_head": "MXFP8"}), "MXFP8"),
        (compressed_tensors("W4", []), "4-bit int weights"),
        (compressed_tensors("MXFP4", []) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (MXFP4_CONFIG | {"layer_quant_config": {"*attn*": {"weight": {"dtype": "fp8_e4m3"}}}}, "fp8_e4m3"),
    ],
)
def test_any_other_format_is_refused_with_those_that_work(config, cause):
    with pytest.raises(ValueError, match=f"{cause}.*; use a checkpoint in BF16, fp8 .*modelopt .*compressed.*quark"):
        quantization_of(config)


@pytest.mark.parametrize(("flags", "pages"), [("", "bfloat16"), ("--kv-cache-dtype fp8", "float8_e4m3fn")])
def test_the_flag_alone_decides_the_pages_and_the_summary_says_so(tmp_path, flags, pages):
    suggestion = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
    config = small_config() | {"quantization_config": RECIPES["modelopt_mixed"].config | suggestion}
    deployment, _ = deployment_of(tmp_path, config, flags)
    assert deployment.paged.dtype == pages
    summary = summarise(deployment, plan_memory(deployment, pages=2, slots=2), hardware="CPU", reason="")
    for words in ("KV format are not used", "decoded to bfloat16: in_proj_z", "4-bit experts are rounded to FP8"):
        assert words in summary


@pytest.mark.thorough
def test_dummy_weights_are_finite_and_take_the_bytes_that_the_arithmetic_says(tmp_path):
    deployment, mesh = deployment_of(
        tmp_path, small_config() | {"quantization_config": RECIPES["modelopt_mixed"].config}
    )
    weights = dummy_weights(QwenWeights.abstract(deployment, mesh), seed=0)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) == weight_bytes(deployment)
    for matrix in (weights.feed_forward.experts.up, weights.feed_forward.shared.up):
        assert 0 < np.abs(jax.jit(type(matrix).decode)(matrix)).max() < 1


def test_exact_4_bit_experts_save_bytes_but_wait_for_the_matrix_unit(tmp_path):
    def costs(config, precision):
        flags = f"-dp 8 --max-model-len 1024 --additional-config.precision {precision}"
        deployment, _ = deployment_of(tmp_path, FLAGSHIP_CONFIG | {"quantization_config": config}, flags)
        return expert_bytes(deployment), StepSeconds.of(deployment).fixed

    (fp8_bytes, _), (fast_bytes, fast), (_, exact) = map(
        costs, (FP8_CONFIG, NVFP4_CONFIG, NVFP4_CONFIG), ("fast", "fast", "checkpoint")
    )
    assert fast_bytes / fp8_bytes == pytest.approx(4.5 / 8, rel=0.005)
    # The schedules load 2,048 bfloat16 weights in a cycle.
    assert exact - fast == pytest.approx(60 * 64 * 3 * 4096 * 1024 / 2048 / 2.2e9 - fast_bytes / 3.7e12, rel=0.01)
