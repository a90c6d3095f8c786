"""PEFT's files, sound and unsound, with no engine."""

import codecs
import dataclasses
import json
import os
import shutil

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from tests.checkpoint import stand_ins
from tests.deployments import deployment_of
from tests.lora.adapters import CONFIG, WEIGHTS, rewrite
from vllm_ironwood.checkpoint.adapters import config
from vllm_ironwood.checkpoint.adapters.read import read_adapter
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.worker.adapter_access import adapter_access
from vllm_ironwood.specs import Layout, LoraSpec

LAYERS = "base_model.model.model.layers."
A = LAYERS + "1.self_attn.q_proj.lora_A.weight"
B = LAYERS + "1.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def deployment(checkpoint, tmp_path_factory):
    flags = "--enable-lora --max-lora-rank 8 --dtype float32"
    return deployment_of(tmp_path_factory.mktemp("config"), checkpoint.config, flags)[0]


@pytest.fixture
def read(deployment):
    access = adapter_access(cache_dir=None, token=None)
    return lambda folder, **changes: read_adapter(str(folder), dataclasses.replace(deployment, **changes), access)


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters[0].folder, tmp_path / "adapter")


def renamed(old, new):
    return lambda stored: {name.replace(old, new): tensor for name, tensor in stored.items()}


def adding(name):
    return lambda stored: stored | {name: torch.ones(8, 8)}


def changing(name, change):
    return lambda stored: stored | {name: change(stored[name])}


def test_every_key_of_pefts_config_is_known():
    keys = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert keys == config.READ | config.HARMLESS | config.VARIANTS.keys()


def test_the_key_follows_the_content_and_not_the_layout_or_the_spelling(read, folder, tmp_path):
    key = read(folder).key
    assert read(folder, layout=Layout(1, 2), lora=LoraSpec(slots=5, rank=64)).key == key
    same = [
        {"tensors": renamed("model.layers", "model.language_model.layers")},
        {"tensors": renamed("base_model.model.", "")},
        {"tensors": renamed(".weight", ".default.weight")},
        {"tensors": lambda stored: {name: 2 * own if "_B" in name else own for name, own in stored.items()}}
        | {"lora_alpha": 8.0},
        {"a_later_variant": None, "init_lora_weights": "gaussian", "lora_dropout": 0.1},
    ]
    assert {read(rewrite(folder, tmp_path / "same", **changes)).key for changes in same} == {key}
    other = [{"lora_alpha": 17}, {"use_rslora": True}, {"tensors": changing(B, lambda b: b.flip(0))}]
    assert len({key, *(read(rewrite(folder, tmp_path / "other", **changes)).key for changes in other)}) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_reads_the_same(read, folder, encoding):
    key = read(folder).key
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding, newline="\r\n")
    assert (folder / CONFIG).read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
    assert read(folder).key == key


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_type_reads_as_its_values_from_safetensors_and_from_a_pickle(read, folder, tmp_path, dtype):
    narrow = {name: tensor.to(dtype) for name, tensor in load_file(folder / WEIGHTS).items()}
    wide = {name: tensor.float() for name, tensor in narrow.items()}
    key = read(rewrite(folder, tmp_path / "wide", tensors=lambda _: wide)).key
    assert read(rewrite(folder, folder, tensors=lambda _: narrow)).key == key
    (folder / WEIGHTS).unlink()
    torch.save(narrow, folder / "adapter_model.bin")
    assert read(folder).key == key


def test_bfloat16_rounds_the_scaled_matrices_once(read, adapters):
    wide = read(adapters[1].folder).updates
    for path, pair in read(adapters[1].folder, dtype="bfloat16").updates.items():
        for half, true in zip(pair, wide[path], strict=True):
            assert half.dtype.name == "bfloat16"
            np.testing.assert_array_equal(half, true.astype(half.dtype))


def test_a_pickle_runs_no_code(read, folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (folder / WEIGHTS).unlink()
    torch.save({A: MakesAFolder()}, folder / "adapter_model.bin")
    with pytest.raises(ValueError, match=r"holds more than tensors.*safe_serialization"):
        read(folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "'IA3'.*merge_and_unload"),
        ({"use_dora": True}, "DoRA.*merge_and_unload"),
        ({"bias": "lora_only"}, "trained biases"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head.*merge_and_unload"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "routed experts.*merge_and_unload"),
        ({"alora_invocation_tokens": [0]}, "Activated LoRA.*train it without"),
        ({"layer_replication": [[0, 2]]}, "repeated layers"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": None}, "None for r"),
        ({"r": 0}, "whole number from 1"),
        ({"r": 4}, r"is \[8, 128\], where .* need \[4, 128\]"),
        ({"r": 16}, "has rank 16, and --max-lora-rank is 8"),
        ({"lora_alpha": "16"}, "must be a number"),
        ({"lora_alpha": float("nan")}, "must be a number"),
        ({"lora_alpha": 1e9}, "the limit is 1e\\+06"),
        ({"use_rslora": "false"}, "true or false"),
        ({"rank_pattern": ["q_proj"]}, "must be an object"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"tensors": adding(LAYERS + "0.mlp.experts.3.up_proj.lora_A.weight")}, "routed experts.*merge_and_unload"),
        ({"tensors": adding(LAYERS + "0.mlp.gate.lora_A.weight")}, "a router"),
        ({"tensors": adding("base_model.model.model.embed_tokens.lora_embedding_A")}, "the embeddings"),
        ({"tensors": adding("base_model.model.lm_head.lora_A.weight")}, "the output head"),
        ({"tensors": adding("base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight")}, "the vision tower"),
        ({"tensors": adding("base_model.model.mtp.layers.1.self_attn.q_proj.lora_A.weight")}, "the draft head"),
        ({"tensors": adding(LAYERS + "0.linear_attn.conv1d.lora_A.weight")}, "conv1d.* no projection"),
        ({"tensors": adding(LAYERS + "0.self_attn.q_proj.lora_A.weight")}, "trained on this model"),
        ({"tensors": adding(LAYERS + "1.self_attn.q_proj.lora_magnitude_vector")}, "neither a lora_A nor"),
        ({"tensors": adding(A.replace("model.layers", "model.language_model.layers"))}, "the same weight"),
        ({"tensors": lambda stored: {A: stored[A]}}, "q_proj has only lora_A"),
        ({"tensors": lambda stored: {}}, "no tensor"),
        ({"tensors": changing(B, lambda b: b.T)}, r"is \[8, 1024\], where .* need \[1024, 8\]"),
        ({"tensors": changing(A, lambda a: a.int())}, "is I32"),
        ({"tensors": changing(A, lambda a: a / 0)}, "lora_A.weight holds NaN or infinity"),
        ({"tensors": changing(B, lambda b: b.double() * 1e300)}, "lora_B.weight holds NaN or infinity"),
        ({"tensors": lambda stored: {A: stored[A] * 1e30, B: stored[B] * 1e-30}}, "the limit is"),
    ],
)
def test_what_is_not_plain_lora_on_this_model_is_refused_by_name(read, folder, changes, message):
    with pytest.raises(ValueError, match=f"^Cannot serve the adapter at {folder}.*{message}"):
        read(rewrite(folder, folder, **changes))


def test_a_pattern_that_backtracks_without_end_is_given_up(read, folder, monkeypatch):
    monkeypatch.setattr(config, "MATCH_SECONDS", 0.01)
    with pytest.raises(ValueError, match="takes too long"):
        read(rewrite(folder, folder, rank_pattern={r"((.|..|\w)+)+\1\d{9}": 8}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (CONFIG, lambda path: path.unlink(), "holds no adapter_config.json"),
        (CONFIG, lambda path: os.truncate(path, 50), "is not JSON"),
        (CONFIG, lambda path: path.write_text("[]"), "not a JSON object"),
        (CONFIG, lambda path: path.write_text("[" * 100_000), "is not JSON"),
        (CONFIG, lambda path: os.truncate(path, 1 << 36), "may have 1,048,576"),
        (WEIGHTS, lambda path: path.unlink(), "holds no adapter_model.safetensors"),
        (WEIGHTS, lambda path: os.truncate(path, 0), "it is empty"),
        (WEIGHTS, lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (WEIGHTS, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not a safetensors"),
    ],
)
def test_a_damaged_file_is_named(read, folder, file, damage, message):
    damage(folder / file)
    with pytest.raises(ValueError, match=message):
        read(folder)


def test_a_huge_tensor_is_refused_unread(read, folder):
    def entry(shape, start):
        return {"dtype": "F32", "shape": shape, "data_offsets": [start, start + 4 * shape[0] * shape[1]]}

    header = json.dumps({B: entry([1024, 8], 0), A: entry([8, 1 << 31], 1 << 15)}).encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / WEIGHTS, 1 << 37)
    with pytest.raises(ValueError, match=r"need \[8, 128\]"):
        read(folder)


def test_a_path_that_is_no_folder_says_so(read, folder):
    for path, message in (folder / WEIGHTS, "It is a file"), (folder / "x", "no such folder"), ("ftp://x", "gs://"):
        with pytest.raises(ValueError, match=message):
            read(path)


def test_an_adapter_on_the_hub_reads_as_its_folder_and_then_from_the_cache(deployment, folder, tmp_path, monkeypatch):
    def key(path):
        return read_adapter(path, deployment, adapter_access(cache_dir=str(tmp_path / "cache"), token=False)).key

    with stand_ins.serving(stand_ins.Hub, folder) as server, monkeypatch.context() as online:
        online.setattr(constants, "ENDPOINT", f"http://{server.address}")
        template = f"http://{server.address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        online.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        online.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        online.setattr(constants, "HF_HUB_OFFLINE", False)
        assert key(stand_ins.REPOSITORY) == key(str(folder))
    assert key(stand_ins.REPOSITORY) == key(str(folder))
    for name in ("Example/Other", "no name"):
        with pytest.raises(ValueError, match=r"^Cannot serve the adapter .* Hugging Face hub"):
            key(name)


def test_an_adapter_in_a_bucket_reads_as_its_folder(read, folder, monkeypatch):
    with stand_ins.serving(stand_ins.CloudStorage, folder.parent) as server:
        for name, value in stand_ins.google_variables(server).items():
            monkeypatch.setenv(name, value)
        assert read(f"gs://{stand_ins.BUCKET}/{folder.name}/").key == read(folder).key


def test_bad_lora_flags_and_modules_stop_the_start_together(checkpoint, adapters, folder, monkeypatch):
    def refusal(flags):
        with pytest.raises(ValueError) as raised:
            serve_config(str(checkpoint.folder), flags.split())
        return str(raised.value)

    off = refusal(f"--max-loras 2 --lora-modules a={folder}")
    assert "remove --max-loras, or pass --enable-lora" in off and "remove --lora-modules" in off
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    modules = f"a={adapters[0].folder} a={adapters[0].folder} b={rewrite(folder, folder, use_dora=True)}"
    bad = refusal(f"--enable-lora --api-server-count 2 --lora-modules {modules}")
    assert all(part in bad for part in ("3 reasons", "give it its own name", "DoRA", "--api-server-count 1"))
