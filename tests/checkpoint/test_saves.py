"""The same weights, as trainers and converters save them. Most cases need only the headers."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.checkpoint.loaded import SMALLEST, assert_same_weights, configure, load, numbers
from tests.deployments import config_folder
from tests.oracle import conditional_generation, read_shards, write_checkpoint, write_shards
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.headers import StoredTensor
from vllm_ironwood.checkpoint.inventory import as_stored, find_tensors
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.planning.checkpoint import read_checkpoint
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.worker.checkpoint import served_model
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.flagship import FP8_CONFIG, VISION_CONFIG
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.quantization import EXPERTS
from vllm_ironwood.specs.weights import weights_of

DRAFTS = "--spec-method mtp --spec-tokens 1"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ATTENTION = "model.layers.1.self_attn."


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), fp8=True, with_draft=True, **SMALLEST)


@pytest.fixture
def save(source, tmp_path):
    def save(tensors, **config):
        (tmp_path / "config.json").write_text(json.dumps(source.config | config))
        write_shards(tensors, tmp_path)
        return tmp_path

    return save


def places(model, headers, *, with_kv_scales=False):
    """Where each of the model's tensors would be read from."""
    model = as_stored(model, headers, with_draft=True)
    weights = weights_of(model, Layout(1), with_draft=True, with_kv_scales=with_kv_scales)
    return {name: tensor[:4] for name, tensor in find_tensors(headers, model, weights).items()}


@pytest.fixture(scope="module")
def headers(source):
    tower = {"model.visual.merger.norm.weight": StoredTensor("tower", 0, "BF16", (4,))}
    return find_contents(Folder(source.folder)).tensors | tower


@pytest.mark.parametrize(
    "prefixes",
    [
        {r"model\.visual\.": "model.language_model.visual.", r"model\.": "model.language_model."},
        {r"model\.visual\.": "visual.", r"model\.": "language_model.model.", "lm_head": "language_model.lm_head"},
        {r"model\.": "model.language_model.language_model.language_model.", "mtp": "model.mtp"},
        {r"model\.": ""},
        {"": "base_model.model."},
        {"": "_orig_mod.module."},
    ],
)
def test_any_prefix_finds_the_same_tensors(source, headers, prefixes):
    def respelt(name):
        return next((re.sub(f"^{old}", new, name) for old, new in prefixes.items() if re.match(old, name)), name)

    model = read_model(source.config)
    assert places(model, {respelt(name): tensor for name, tensor in headers.items()}) == places(model, headers)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("model.language_model.norm.weight", "model.norm.weight in model-.* and model.language_model.norm.weight in b"),
        (ATTENTION + "q_proj.lora_A.default.weight", "adapter that is not merged"),
        ("mtp.embed_tokens.weight", "no place for the tensor mtp.embed_tokens.weight"),
        ("model.layers.2.input_layernorm.weight", "no place for .* are of one model"),
        ("model.layers.0.mlp.experts.gate_up_proj", r"is BF16 \[256\], which is no stack of 4 experts"),
    ],
)
def test_a_tensor_that_leaves_doubt_is_refused_and_the_files_are_not_blamed(source, headers, extra, message):
    with pytest.raises(ValueError, match=message) as refusal:
        places(read_model(source.config), headers | {extra: StoredTensor("b", 0, "BF16", (256,))})
    assert "download" not in str(refusal.value)


@pytest.mark.parametrize(
    "name", ["{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale"]
)
def test_every_tools_name_for_the_scales_of_the_cache_is_found(source, headers, name):
    scales = {kind: StoredTensor(name.format(kind), 0, "F32", ()) for kind in "kv"}
    stored = headers | {ATTENTION + name.format(kind): tensor for kind, tensor in scales.items()}
    found = places(read_model(source.config), stored, with_kv_scales=True)
    assert {kind: found[f"{ATTENTION}{kind}_scale"] for kind in "kv"} == {
        kind: tensor[:4] for kind, tensor in scales.items()
    }


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan"), float("inf")])
def test_a_scale_that_was_never_calibrated_is_refused_for_fp8_pages_and_harms_no_others(source, save, scale):
    folder = save(read_shards(source.folder) | {ATTENTION + "k_scale": torch.tensor(scale)})
    assert not configure(folder)[1].scales_pages
    with pytest.raises(ValueError, match=r"self_attn\.k_scale is no usable scale"):
        load(folder, "--kv-cache-dtype fp8")


def test_scales_for_a_4_bit_cache_are_not_applied_to_fp8_pages(source, save):
    stored = read_shards(source.folder) | {ATTENTION + "k_scale": torch.tensor(0.01)}
    for bits in (4, 8):
        config = source.config["quantization_config"] | {"kv_cache_scheme": {"type": "float", "num_bits": bits}}
        assert configure(save(stored, quantization_config=config), "--kv-cache-dtype fp8")[1].scales_pages == (
            bits == 8
        )


def test_nothing_about_a_tower_or_a_draft_head_matters_unless_it_is_served(source, headers):
    odd = ("mtp.layers.0.mlp.experts.down_proj", "vision_tower.merger.norm.weight")
    model = read_model(source.config)
    assert as_stored(model, headers | dict.fromkeys(odd, StoredTensor("b", 0, "BF16", (7,))), with_draft=False) == model


def test_transposed_experts_and_another_models_sizes_are_named_as_such(source, headers):
    model = read_model(source.config)
    stack = StoredTensor("b", 0, "BF16", (4, 128, 256))
    with pytest.raises(ValueError, match="down_proj is transposed"):
        places(model, headers | {"model.layers.0.mlp.experts.down_proj": stack})
    with pytest.raises(ValueError, match=r"has the shape \[128, 256\], not \[256, 256\]; check that .* of one model"):
        places(replace(model, experts=replace(model.experts, width=256)), headers)


def test_a_conversion_by_mlx_is_known_by_its_convolution_and_refused(source, headers):
    name = "model.layers.0.linear_attn.conv1d.weight"
    with pytest.raises(ValueError, match=r"has the shape \[1024, 4, 1\], not \[1024, 1, 4\]; MLX converted"):
        places(read_model(source.config), headers | {name: headers[name]._replace(shape=(1024, 4, 1))})


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head_is_the_stored_one_if_both_are_stored_and_else_whichever_is(source, save, names):
    stored = read_shards(source.folder)
    tables = {name: stored.pop(name) for name in (EMBEDDING, HEAD)}
    _, weights = load(save(stored | {name: tables[name] for name in names}, tie_word_embeddings=True))
    embedding = weights.vocabulary.embedding
    head = weights.vocabulary.head
    assert (head is None) == (len(names) == 1)
    for table, name in ((embedding, names[0]), (embedding if head is None else head, names[-1])):
        np.testing.assert_array_equal(np.float32(table)[: len(tables[name])], tables[name].float())


def test_a_head_that_is_neither_stored_nor_tied_is_refused(source, headers):
    without = {name: tensor for name, tensor in headers.items() if name != HEAD}
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight; .*tie_word_embeddings"):
        places(read_model(source.config), without)
    assert HEAD not in places(replace(read_model(source.config), tied_embeddings=True), without)


def test_a_save_with_no_tower_and_no_processor_is_compiled_and_planned_as_it_is_served(source, tmp_path):
    config = conditional_generation(source.config) | {"quantization_config": FP8_CONFIG, "vision_config": VISION_CONFIG}
    write_shards(read_shards(source.folder), tmp_path)
    compiled = served_model(serve_config(config_folder(tmp_path, config), []))
    assert compiled == read_model(config)
    assert read_checkpoint(str(tmp_path), with_vision=True).model == read_model(config)


def test_stacked_experts_and_matrices_left_unquantised_load_as_the_same_numbers(source, save):
    """The config is not told of the draft head, of one layer's shared expert, or of the attention."""
    stored = read_shards(source.folder)
    for name in [name for name in stored if re.search(r"(^mtp|0.mlp.shared_expert|self_attn).*scale_inv", name)]:
        scales = stored.pop(name).float().repeat_interleave(128, 0).repeat_interleave(128, 1)
        stored[name.removesuffix("_scale_inv")] = stored[name.removesuffix("_scale_inv")].float() * scales
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts."
        for suffix in ("", "_scale_inv"):
            for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                own = [[stored.pop(f"{experts}{e}.{part}_proj.weight{suffix}") for part in parts] for e in range(4)]
                stored[experts + stack + suffix] = torch.stack(list(map(torch.cat, own)))
    flags = f"-dp 2 --dtype float32 {DRAFTS}"
    folder = save(stored)
    deployment, weights = load(folder, flags)
    in_fp8 = {weight.path for weight in deployment.weights if deployment.form_of(weight).format.is_fp8}
    assert in_fp8 == {*EXPERTS, "delta_net.qkv", "delta_net.gate", "delta_net.out"}
    assert (
        read_checkpoint(str(folder), with_vision=False, with_draft=True).model == deployment.model
    )  # as a plan sees it
    assert_same_weights(weights, load(source.folder, flags)[1])
    assert numbers(weights.draft.feed_forward.experts.up).any()
