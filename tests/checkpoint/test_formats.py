import json
from pathlib import Path

import jax
import numpy as np
import pytest
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from tests.checkpoint.loaded import SMALLEST, assert_same_weights, load, numbers, save_float32
from tests.deployments import deployment_of
from tests.flagship import MXFP4_CONFIG, NVFP4_CONFIG
from tests.oracle import DENSE, read_shards, write_checkpoint, write_shards
from tests.recipes import AWQ, GPTQ, RECIPES, compressed_tensors, modelopt_mixed, round_to_blocks
from tests.small import small_config
from vllm_ironwood.checkpoint.dummy import dummy_weights
from vllm_ironwood.costs.kernel_prices import ExpertPrices
from vllm_ironwood.costs.memory import expert_bytes, gib, plan_memory, weight_bytes
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.plugin.config.summary import summarise
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.quantization import EXPERTS, HEAD

PUBLISHED = Path(__file__).parents[3] / "shared" / "models"
QUICK = ("compressed_mxfp4", "compressed_mixed", "gptq_ordered", "awq")


def quantization_of(config):
    return read_model(small_config() | {"quantization_config": config}).quantization


def summary_of(deployment):
    return summarise(deployment, plan_memory(deployment, pages=2, state_slots=2), hardware="CPU", reason="")


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.thorough) for name in RECIPES if "mixed" not in name]
    + ["compressed_mixed"],
)
def test_each_device_holds_its_shard_of_the_numbers_that_the_writers_library_decodes(tmp_path, recipe):
    """The shared expert is padded under this layout, and the one KV head is repeated."""
    checkpoint = write_checkpoint(tmp_path, recipe=RECIPES[recipe], **SMALLEST)
    deployment, weights = load(tmp_path, "-tp 2 --dtype float32")
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(weights)) == weight_bytes(deployment)
    # NVFP4's two scales are multiplied in another order.
    assert_same_weights(weights, load(save_float32(checkpoint), "-tp 2 --dtype float32")[1], rtol=2**-22)
    # Programs that were compiled from the config alone must serve the files.
    assert repr(read_model(checkpoint.config)) == repr(deployment.model)
    if deployment.model.quantization.held(EXPERTS[2]).group:
        assert weights.feed_forward.experts.down.values.nbytes == 2 * 4 * 128 * 256 // 2


def test_a_model_that_compressed_tensors_saves_by_itself_loads_as_that_library_decodes_it(tmp_path):
    """One of each of its kinds of FP8 scale, under the config that it writes."""
    checkpoint = write_checkpoint(tmp_path, **DENSE, **SMALLEST)
    model = checkpoint.model
    targets = {"FP8_BLOCK": ["re:.*mlp.*"], "FP8_DYNAMIC": ["re:.*self_attn.*proj"]}
    config = compressed_tensors(targets | {"FP8": ["Linear"]}, ["lm_head"])
    apply_quantization_config(model, QuantizationConfig.model_validate(config))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.001, 0.002)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_shards(model.state_dict(), tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    deployment, weights = load(tmp_path, "--dtype float32")
    assert set(deployment.model.quantization.kept.values()) == {
        Format.FP8_BLOCKS,
        Format.FP8_CHANNEL,
        Format.FP8_TENSOR,
    }
    first, second = model.model.layers
    for matrix, layer, true in [
        (weights.feed_forward.down, 1, second.mlp.down_proj.weight),
        (weights.attention.key, 0, second.self_attn.k_proj.weight),
        (weights.delta_net.qkv, 0, first.linear_attn.in_proj_qkv.weight),
    ]:
        np.testing.assert_array_equal(numbers(matrix)[layer], true.detach().mT)


def test_the_default_rounds_only_the_routed_experts_and_the_summary_gives_the_cost_of_widening(tmp_path):
    write_checkpoint(tmp_path, recipe=RECIPES["compressed_mixed"], **SMALLEST)
    (deployment, rounded) = load(tmp_path)
    (exact_deployment, exact) = load(tmp_path, "--dtype float32")
    for part in (lambda w: w.attention.out, lambda w: w.delta_net.qkv, lambda w: w.delta_net.out):
        assert (part(rounded).values.dtype, part(rounded).takes_fp8) == (FP8, False)
        np.testing.assert_array_equal(numbers(part(rounded)), numbers(part(exact)))
    up = rounded.feed_forward.experts.up
    true = numbers(exact.feed_forward.experts.up)
    assert (up.values.dtype, up.takes_fp8) == (FP8, True)
    np.testing.assert_allclose(numbers(up), true, rtol=2**-4)
    assert f"INT4, widened to FP8 ({gib(expert_bytes(deployment))} per device): experts" in summary_of(deployment)
    assert "INT4, widened to float32" in summary_of(exact_deployment)


def test_the_397b_fits_one_host_from_gptq_and_from_bf16_with_the_flag(tmp_path):
    def held(config, flags=""):
        deployment, _ = deployment_of(tmp_path, FLAGSHIP_CONFIG | config, f"-dp 8 --max-model-len 1024 {flags}")
        return weight_bytes(deployment), summary_of(deployment)

    fp8_bytes, _ = held({"quantization_config": FP8_CONFIG})
    assert held({}, "--quantization fp8")[0] == fp8_bytes
    assert fp8_bytes < held({})[0] / 1.9
    gptq_bytes, summary = held({"quantization_config": RECIPES["gptq"].config}, "--quantization gptq_marlin")
    assert fp8_bytes < gptq_bytes < 1.2 * fp8_bytes
    assert held({"quantization_config": RECIPES["awq_later_experts"].config})[0] == gptq_bytes
    assert "GPTQ, widened to FP8 (45.09 GiB per device): experts" in summary


def test_quantising_on_loading_gives_the_very_numbers_that_compressed_tensors_would_store(tmp_path):
    checkpoint = write_checkpoint(tmp_path, **SMALLEST)
    flags = "-tp 2 --dtype float32"
    deployment, weights = load(tmp_path, f"{flags} --quantization fp8")
    assert "quantised on loading to FP8 in blocks: q_proj" in summary_of(deployment)
    assert weights.feed_forward.experts.up.values.dtype == FP8
    assert weights.attention.key.values.dtype == FP8
    round_to_blocks(checkpoint.model)
    assert_same_weights(weights, load(save_float32(checkpoint), flags)[1])


@pytest.mark.parametrize(
    ("config", "flag", "message"),
    [(None, "awq", "cannot quantise a checkpoint to awq; use --quantization fp8"), (AWQ, "fp8", "quantised by awq")],
)
def test_a_flag_that_the_checkpoint_cannot_follow_is_refused(tmp_path, config, flag, message):
    with pytest.raises(ValueError, match=message):
        deployment_of(tmp_path, small_config() | ({"quantization_config": config} if config else {}), f"-q {flag}")


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("gptq_v2", {"sym": True}, "qzeros has other zero points than symmetric weights do"),
        ("gptq_ordered", {"checkpoint_format": "gptq_v2"}, "qzeros has the zero points of GPTQ v1; set"),
        ("gptq_v2", {"checkpoint_format": "gptq"}, 'qzeros has the zero points of GPTQ v2; set .*: "gptq_v2"'),
        ("gptq", {"group_size": 64}, r"has the shape .* declares GPTQ in groups of 64"),
        ("gptq", AWQ | {"checkpoint_format": None, "group_size": 128}, "qweight has the shape .* declares AWQ"),
        ("compressed_nvfp4", RECIPES["compressed_mxfp4"].config, "weight_scale is stored as F8_E4M3, not U8"),
        ("compressed_channel", RECIPES["compressed_block"].config, "weight_scale has the shape .* declares block"),
        ("awq", None, "lacks the tensor .* and has .*; the weights look quantised, so give config.json the quantiz"),
    ],
)
def test_weights_under_another_formats_config_are_refused(tmp_path, recipe, change, message):
    config = write_checkpoint(tmp_path, recipe=RECIPES[recipe], **SMALLEST).config
    own = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(
        json.dumps(config | ({"quantization_config": own | change} if change else {}))
    )
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_g_idx_that_is_only_a_placeholder_is_refused(tmp_path):
    write_checkpoint(tmp_path, recipe=RECIPES["gptq"], **SMALLEST)
    write_shards({name: 0 * t if "g_idx" in name else t for name, t in read_shards(tmp_path).items()}, tmp_path)
    with pytest.raises(ValueError, match="g_idx does not deal the inputs evenly"):
        load(tmp_path)


def test_experts_that_are_quantised_in_only_some_layers_are_all_held_in_fp8_by_default(tmp_path):
    checkpoint = write_checkpoint(tmp_path, recipe=RECIPES["awq_later_experts"], **SMALLEST)
    deployment, weights = load(tmp_path)
    down = weights.feed_forward.experts.down
    assert (down.values.dtype, down.takes_fp8) == (FP8, True)
    true = np.stack([layer.mlp.experts.down_proj.detach().mT for layer in checkpoint.model.model.layers])
    np.testing.assert_allclose(numbers(down), true, rtol=2**-4, atol=1e-6)
    assert "matrices whose layers differ in format are rounded to FP8" in summary_of(deployment)


def test_the_flag_quantises_a_merged_checkpoint_that_kept_its_bases_config(tmp_path):
    config = write_checkpoint(tmp_path, **SMALLEST).config | {"quantization_config": FP8_CONFIG}
    forms = [deployment_of(tmp_path, config, flags)[0].form("attention.key") for flags in ("", "-q fp8")]
    assert [form.format for form in forms] == [Format.PLAIN, Format.FP8_BLOCKS]


def test_the_published_list_of_what_is_not_converted_is_honoured_without_any_weights():
    names = ["self_attn", "mtp", "model.language_model.layers.0.linear_attn.out_proj", "mlp.gate"]
    kept = quantization_of(FP8_CONFIG | {"modules_to_not_convert": names}).kept
    shared = {f"feed_forward.shared.{name}" for name in ("gate", "up", "down")}
    assert kept == dict.fromkeys(["delta_net.qkv", "delta_net.gate", *shared, *EXPERTS], Format.FP8_BLOCKS) | {
        "delta_net.out": Format.MIXED
    }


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

    experts = dict.fromkeys(EXPERTS, Format.NVFP4)
    mixers = [f"attention.{name}" for name in ("query", "gate", "key", "value", "out")]
    mixers += [f"delta_net.{name}" for name in ("qkv", "gate", "out")]
    shared = {f"feed_forward.shared.{name}": Format.NVFP4 for name in ("gate", "up", "down")}
    assert read("Qwen3.5-397B-A17B-NVFP4").kept == experts
    assert read("Qwen3.6-35B-A3B-NVFP4").kept == experts | shared | dict.fromkeys(mixers, Format.FP8_TENSOR)
    assert read("Qwen3.6-35B-A3B-NVFP4").encoding(HEAD, 0).format == Format.NVFP4


def test_a_mixed_table_that_is_only_in_its_own_file_is_found(tmp_path):
    whole = RECIPES["modelopt_mixed"].config
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": whole})
    )
    short = {key: value for key, value in whole.items() if key != "quantized_layers"}
    for config in ({}, {"quantization_config": short}):
        assert deployment_of(tmp_path, small_config() | config)[0].model.quantization == quantization_of(whole)


def test_experts_that_differ_in_one_layer_or_matrix_are_all_of_mixed_formats():
    quantization = quantization_of(NVFP4_CONFIG | {"ignore": [*NVFP4_CONFIG["ignore"], "*.2.mlp.experts.*.up_proj"]})
    assert (quantization.kept, set(quantization.stored)) == (dict.fromkeys(EXPERTS, Format.MIXED), set(EXPERTS))
    assert [quantization.encoding(EXPERTS[1], layer).format for layer in (1, 2)] == [Format.NVFP4, Format.PLAIN]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "mxfp4"}, "'mxfp4'"),
        (NVFP4_CONFIG | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (NVFP4_CONFIG | {"group_size": 32}, "groups of 32"),
        (modelopt_mixed({"lm_head": "MXFP8"}), "MXFP8"),
        (compressed_tensors({"W8A8": ["Linear"]}, []), "8-bit int weights"),
        (compressed_tensors({"MXFP8": ["Linear"]}, []), "8-bit float weights, scaled by 32"),
        (FP8_CONFIG | {"weight_block_size": [64, 64]}, "weight_block_size"),
        (GPTQ | {"bits": 8}, "GPTQ with 8 bits"),
        (GPTQ | {"dynamic": {"+:.*attn.*": {"bits": 8}}}, "GPTQ with 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (AWQ | {"version": "GEMV"}, "gemv, which is not gemm"),
        (RECIPES["compressed_mxfp4"].config | {"transform_config": {"config_groups": {}}}, "transform_config"),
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
    summary = summary_of(deployment)
    for words in (
        "KV format are not used",
        "to bfloat16 (0.00 GiB per device): in_proj_z",
        "4-bit weights are rounded",
    ):
        assert words in summary
    assert ("cached in FP8, with the checkpoint's scales" in summary) == bool(flags)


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
        return expert_bytes(deployment), 60 * ExpertPrices.of(deployment).read_weights

    (fp8_bytes, _), (fast_bytes, fast), (_, exact) = map(
        costs, (FP8_CONFIG, NVFP4_CONFIG, NVFP4_CONFIG), ("fast", "fast", "checkpoint")
    )
    assert fast_bytes / fp8_bytes == pytest.approx(4.5 / 8, rel=0.005)
    # The schedules load 2,048 bfloat16 weights in a cycle.
    assert exact - fast == pytest.approx(60 * 64 * 3 * 4096 * 1024 / 2048 / 2.2e9 - fast_bytes / 3.7e12, rel=0.01)
