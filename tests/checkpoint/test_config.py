"""What config.json and --hf-overrides come to, in the server and in a plan."""

import copy
import json
import pickle
from dataclasses import replace
from unittest.mock import patch

import pytest
import transformers
from vllm import EngineArgs, ModelRegistry
from vllm.plugins import load_general_plugins
from vllm.tokenizers import cached_tokenizer_from_config

from tests.deployments import config_folder
from tests.flagship import NVFP4_CONFIG
from tests.oracle import DENSE, conditional_generation
from tests.small import small_config, write_tokenizer
from vllm_ironwood.planning.checkpoint import read_checkpoint
from vllm_ironwood.plugin import MODEL_CLASSES
from vllm_ironwood.plugin.config import hf_config
from vllm_ironwood.plugin.config.hf_config import model_spec
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.flagship import FP8_CONFIG, VISION_CONFIG
from vllm_ironwood.specs.model import AttentionSpec, Yarn
from vllm_ironwood.specs.standard_config import standard_config

# None of these is a default, so one that is lost shows.
BASE = {"rope_theta": 5e6, "partial_rotary_factor": 0.5}
MROPE = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
ROPE = {"rope_type": "default"} | BASE | MROPE
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 4096}
YARN = {"rope_type": "yarn"} | STRETCH
MTP = {"method": "mtp", "num_speculative_tokens": 2}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def flat(**changes):
    return small_config() | {"rope_parameters": ROPE} | changes


def nested(**changes):
    return conditional_generation(flat(**changes)) | {"vision_config": VISION_CONFIG}


def qwen3_next(**changes):
    names = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "torch_dtype": "bfloat16"}
    own = {"rope_scaling": None, "full_attention_interval": 2, "decoder_sparse_step": 1, "use_sliding_window": False}
    return without(small_config(), "rope_parameters", "layer_types", "dtype") | names | BASE | own | changes


@pytest.fixture(scope="module")
def imported_classes():
    """vLLM would start a process to inspect each class that it knows only by name."""
    load_general_plugins()
    with patch.dict(ModelRegistry.models):
        for architecture in (*MODEL_CLASSES, "Qwen3_5MTP", "Qwen3_5MoeMTP", "Qwen3NextMTP"):
            ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
        yield


@pytest.fixture
def serve(tmp_path, imported_classes):
    """vLLM's config for a folder with a tokenizer. vLLM reads config.json again for that, and for the sampler."""
    write_tokenizer(tmp_path)

    def serve(config, *, processor=True, **flags):
        if processor:
            (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
        served = EngineArgs(model=config_folder(tmp_path, config), **copy.deepcopy(flags)).create_engine_config()
        served.model_config.try_get_generation_config()
        assert cached_tokenizer_from_config(served.model_config)
        return served

    return serve


@pytest.fixture
def read(serve, tmp_path):
    """The server's model, which must also be the plan's."""

    def read(config, **flags):
        model = model_spec(serve(config, **flags))
        assert model == read_checkpoint(str(tmp_path), with_vision=True).model
        return model

    return read


def attention(shape, *, yarn):
    sections = (24, 20, 20) if shape is nested else (11, 11, 10)
    stretch = Yarn(4, 4096, attention_factor=pytest.approx(1.1386294)) if yarn else None
    return AttentionSpec(4, 2, 256, rotary_dim=128, rope_theta=5e6, rope_sections=sections, yarn=stretch)


YARN_SPELLINGS = {
    "whole": {"rope_parameters": ROPE | YARN},
    "type": {"rope_parameters": BASE | MROPE | STRETCH | {"type": "yarn"}},
    "scaling beside": {"rope_scaling": YARN},
    "scaling beside, with type": {"rope_scaling": STRETCH | {"type": "yarn"}},
    "scaling instead": {"rope_parameters": None, "rope_scaling": MROPE | STRETCH | {"type": "yarn"}} | BASE,
    "theta beside": {"rope_parameters": MROPE | YARN, "rope_scaling": None} | BASE,
    "no original length": {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
}


@pytest.mark.parametrize("shape", [flat, nested])
@pytest.mark.parametrize("spelling", YARN_SPELLINGS)
def test_yarn_in_config_json_keeps_the_checkpoints_rotary_settings_and_allows_the_length(read, shape, spelling):
    model = read(shape(**YARN_SPELLINGS[spelling]), max_model_len=16384)
    assert model.attention == attention(shape, yarn=True)


@pytest.mark.parametrize("shape", [flat, nested])
@pytest.mark.parametrize("keys", [*YARN_SPELLINGS.values(), {"rope_parameters": YARN}])
def test_yarn_in_the_overrides_means_the_same_at_either_level(shape, keys):
    for overrides in (keys, {"text_config": keys}):
        assert read_model(standard_config(shape(), overrides)).attention == attention(shape, yarn=True)


def set_rope_scaling(config):
    config.get_text_config().rope_parameters = dict(YARN)
    return config


@pytest.mark.parametrize("shape", [flat, nested])
@pytest.mark.parametrize(
    "overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_scaling": YARN}}, set_rope_scaling]
)
def test_yarn_in_the_overrides_reaches_the_server_and_its_draft(serve, shape, overrides):
    served = serve(shape(), hf_overrides=overrides, max_model_len=16384, speculative_config=MTP)
    assert model_spec(served).attention == attention(shape, yarn=True)
    assert served.model_config.max_model_len == 16384
    assert served.speculative_config.draft_model_config.max_model_len == 16384
    assert pickle.loads(pickle.dumps(served.model_config)).hf_config == served.model_config.hf_config


@pytest.mark.parametrize("keys", [{"rope_scaling": YARN}, {"rope_parameters": YARN}])
def test_yarn_above_text_config_in_config_json_is_refused_with_its_place(serve, keys):
    with pytest.raises(ValueError, match="into text_config's rope_parameters"):
        serve(nested() | keys)


@pytest.mark.parametrize("keys", [{"rope_scaling": None}, {"rope_theta": 5e6}, {"rope_parameters": ROPE}])
def test_the_text_models_rotary_settings_may_be_repeated_above_it(read, keys):
    assert read(nested() | keys).attention == attention(nested, yarn=False)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": None},
        {"rope_scaling": MROPE | {"type": "mrope"}},
        {"rope_parameters": ROPE | {"type": "mrope"}, "partial_rotary_factor": 0.25},
        {"rope_parameters": None, "rope_scaling": MROPE | {"type": "mrope", "rope_type": "default"}} | BASE,
    ],
)
def test_older_spellings_of_plain_rotary_positions_change_nothing(read, keys):
    assert read(nested(**keys)).attention == attention(nested, yarn=False)


@pytest.mark.parametrize("overrides", [{"rope_scaling": None}, {"rope_parameters": {"rope_type": "default"}}])
def test_an_override_turns_a_checkpoints_yarn_off(serve, overrides):
    served = serve(flat(rope_scaling=YARN), hf_overrides=overrides)
    assert model_spec(served).attention == attention(flat, yarn=False)
    assert served.model_config.max_model_len == 4096


def test_an_override_changes_one_rotary_setting_alone():
    rope = read_model(standard_config(nested(rope_scaling=YARN), {"rope_theta": 2e6})).attention
    assert rope == replace(attention(nested, yarn=True), rope_theta=2e6)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"rope_parameters": None}, "no rope_theta"),
        ({"rope_parameters": YARN}, "no rope_theta"),
        ({"rope_theta": 1e4}, "both 5000000.0 and 10000.0"),
        ({"rope_parameters": ROPE | {"type": "yarn"}}, "has the types"),
        ({"rope_scaling": {"type": "mrope"}}, "lacks an mrope_section"),
        ({"rope_scaling": STRETCH}, "A factor needs"),
        ({"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ({"rope_scaling": YARN | {"factor": "4"}}, "'factor'"),
        ({"rope_scaling": YARN | {"facter": 4}}, "Remove 'facter'"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale is 0.7"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type is 'linear'"),
        ({"rope_parameters": {"full_attention": ROPE}}, "Remove 'full_attention'"),
        ({"rope_parameters": ROPE | {"mrope_interleaved": False}}, "mrope_interleaved is False"),
        ({"rope_parameters": ROPE | {"mrope_section": [32, 32]}}, "three counts"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 2}}, "turns 512"),
    ],
)
def test_rotary_settings_in_doubt_are_refused_by_server_and_plan_with_the_right_spelling(serve, tmp_path, keys, cause):
    for reader in (lambda: serve(nested(**keys)), lambda: read_checkpoint(str(tmp_path), with_vision=True)):
        with pytest.raises(ValueError, match=cause) as refusal:
            reader()
        assert "rope_parameters" in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("linear_allow_neg_eigval", True),
        ("layer_scale", True),
        ("qkv_bias", True),
        ("decoder_sparse_step", 2),
        ("use_sliding_window", True),
    ],
)
def test_a_key_that_changes_the_equations_is_refused_wherever_it_stands(key, value):
    change = {key: value}
    for config in (flat(**change), nested(**change), nested() | change, standard_config(nested(), change)):
        with pytest.raises(ValueError, match=f"whose {key} is {value}"):
            read_model(config)


def test_a_missing_key_or_a_wrong_type_is_named():
    optional = {"architectures", "dtype", "layer_types", "tie_word_embeddings"}
    for key in flat().keys() - {"eos_token_id"}:
        broken = [flat(**{key: wrong}) for wrong in (-1, [[]])] + [without(flat(), key)] * (key not in optional)
        for config in broken:
            with pytest.raises(ValueError, match=key):
                read_model(config)
    for key in VISION_CONFIG.keys() - {"out_hidden_size"}:
        for tower in (without(VISION_CONFIG, key), VISION_CONFIG | {key: 1.5}):
            with pytest.raises(ValueError, match=f"vision_config lacks '{key}'|'{key}' in vision_config"):
                read_model(nested() | {"vision_config": tower}, with_vision=True)


def test_the_server_does_not_take_transformers_default_for_a_missing_key(serve):
    with pytest.raises(ValueError, match="lacks 'num_experts_per_tok'"):
        serve(without(flat(), "num_experts_per_tok"))


@pytest.mark.parametrize(
    ("config", "names", "architecture"),
    [
        (flat(), {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}, "Qwen3_5MoeForCausalLM"),
        (flat(), {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_moe"}, "Qwen3_5MoeForCausalLM"),
        (flat(), {"architectures": None}, "Qwen3_5MoeForCausalLM"),
        (flat(**DENSE), {"architectures": ["FSDPQwen3_5MoeForCausalLM"]}, "Qwen3_5ForCausalLM"),
        (nested(), {"architectures": ["Qwen3_5MoeForCausalLM"]}, "Qwen3_5MoeForConditionalGeneration"),
        (nested(), {"architectures": ["Qwen3_5Model"]}, "Qwen3_5MoeForConditionalGeneration"),
        (without(nested(), "vision_config"), {}, "Qwen3_5MoeForCausalLM"),
    ],
)
def test_the_configs_content_decides_the_architecture(serve, tmp_path, config, names, architecture):
    served = serve(config | names, hf_overrides={"max_position_embeddings": 4096}, speculative_config=MTP)
    model = model_spec(served)
    assert served.model_config.architecture == architecture
    assert (bool(model.experts), bool(model.vision)) == ("Moe" in architecture, "Conditional" in architecture)
    assert model == read_checkpoint(str(tmp_path), with_vision=True).model


def test_overriding_the_architecture_with_a_causal_lm_leaves_the_tower_out(serve):
    assert model_spec(serve(nested(), hf_overrides={"architectures": ["Qwen3_5MoeForCausalLM"]})) == read_model(flat())


@pytest.mark.parametrize(
    "names", [{"architectures": ["Qwen3_5ForSequenceClassification"]}, {"architectures": None, "model_type": "qwen3"}]
)
def test_another_model_is_refused_even_beside_overrides(serve, names):
    with pytest.raises(ValueError, match="is not in it"):
        serve(flat(**names), hf_overrides={"rope_scaling": YARN})


def test_either_level_ties_the_head_and_an_override_unties_both(read):
    in_text_only = without(nested(tie_word_embeddings=True), "tie_word_embeddings")
    assert read(in_text_only).tied_embeddings
    assert read(nested() | {"tie_word_embeddings": True}).tied_embeddings
    assert not read_model(standard_config(in_text_only, {"tie_word_embeddings": False})).tied_embeddings


def test_a_float16_save_under_the_older_key_is_served_in_bfloat16(serve, tmp_path):
    served = serve(without(flat(), "dtype") | {"torch_dtype": "float16"})
    assert str(served.model_config.dtype) == "torch.bfloat16"
    assert read_checkpoint(str(tmp_path), with_vision=True).dtype == "float16"


def test_without_processor_files_text_is_served_with_a_warning_unless_images_were_asked_for(serve, monkeypatch):
    warnings = []
    monkeypatch.setattr(hf_config.logger, "warning", lambda form, *values: warnings.append(form % values))
    assert model_spec(serve(nested(), processor=False)).vision is None
    assert "no preprocessor_config.json, so only text is served" in warnings.pop()
    serve(nested(), processor=False, limit_mm_per_prompt={"image": 0, "video": 0})
    assert not warnings
    with pytest.raises(ValueError, match="--language-model-only"):
        serve(nested(), processor=False, limit_mm_per_prompt={"image": 2})


def test_routing_and_section_keys_count_outside_their_usual_places(read):
    config = nested()
    rope = config["text_config"]["rope_parameters"]
    config["text_config"]["rope_parameters"] = {key: value for key, value in rope.items() if key != "mrope_section"}
    model = read(config | {"norm_topk_prob": False, "mrope_section": [8, 12, 12]})
    assert (model.experts.renormalises, model.attention.rope_sections) == (False, (8, 12, 12))


def test_a_folder_that_is_not_there_is_named(tmp_path, monkeypatch):
    # As users run it. The hub's client rejects such a name before it sends anything.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(ValueError, match=r"Cannot read the config of .*absent; give a checkpoint's folder"):
        EngineArgs(model=str(tmp_path / "absent")).create_engine_config()


def test_qwen3_next_is_read_as_transformers_reads_it_and_can_draft(read):
    config = qwen3_next(norm_topk_prob=False)
    model = read(config, speculative_config=MTP | {"method": "qwen3_next_mtp"})
    assert (model.fused_projections, model.block_layers, model.experts.renormalises) == (True, 2, False)
    assert model.attention == attention(flat, yarn=False)
    assert model == read_model(transformers.AutoConfig.for_model(**config).to_dict())
    assert read(qwen3_next(rope_scaling=YARN), max_model_len=16384).attention == attention(flat, yarn=True)


@pytest.mark.parametrize(
    "config",
    [flat(mtp_num_hidden_layers=0), flat(mtp_use_dedicated_embeddings=True), qwen3_next(num_nextn_predict_layers=2)],
)
def test_a_draft_head_of_another_form_is_refused_only_when_it_is_asked_for(serve, tmp_path, config):
    serve(config)
    assert read_checkpoint(str(tmp_path), with_vision=True).draft_layers == 0
    with pytest.raises(ValueError, match=r"cannot draft: .* remove --speculative-config"):
        serve(config, speculative_config=MTP)


def test_the_quantization_config_is_found_in_each_place(read, tmp_path):
    fp8 = read_model(flat(quantization_config=FP8_CONFIG)).quantization
    assert fp8 != read_model(flat()).quantization
    assert read(nested(quantization_config=FP8_CONFIG)).quantization == fp8
    assert read(flat(compression_config=FP8_CONFIG)).quantization == fp8
    nvfp4 = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
    apart = {"producer": {"name": "modelopt"}, "quantization": nvfp4 | {"exclude_modules": NVFP4_CONFIG["ignore"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(apart))
    assert read(flat()) == read_model(flat(quantization_config=NVFP4_CONFIG))
    assert read(flat(quantization_config=FP8_CONFIG)).quantization == fp8


def test_a_null_override_removes_the_quantization_config_from_every_place():
    config = nested(quantization_config=FP8_CONFIG)
    standard = standard_config(config, {"quantization_config": None}, read_file=lambda _: NVFP4_CONFIG)
    assert read_model(standard) == read_model(nested())
