import json
import math
import re
import shutil
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from tests.checkpoint.loaded import configure, load
from tests.deployments import deployment_of
from tests.flagship import flagship_config
from tests.kernels.instruments import ironwood_devices
from tests.oracle import read_shards, write_checkpoint, write_shards
from tests.recipes import RECIPES
from tests.slices import describe_slice
from vllm_ironwood.checkpoint.dummy import dummy_weights
from vllm_ironwood.checkpoint.files import find_contents
from vllm_ironwood.checkpoint.headers import StoredTensor
from vllm_ironwood.checkpoint.inventory import as_stored, expected_tensors, find_tensors
from vllm_ironwood.checkpoint.load import load_weights, loading_programs
from vllm_ironwood.checkpoint.place import placing_programs
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.costs.memory import weight_bytes
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.quantization import EXPERTS
from vllm_ironwood.specs.weights import weights_of

PUBLISHED = Path(__file__).parents[3] / "shared" / "models"
LAYER = "model.language_model.layers.1."


@pytest.fixture
def folder(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint.folder, tmp_path / "model"))


def rewrite(folder, change):
    stored = read_shards(folder)
    change(stored)
    write_shards(stored, folder)


def flagship_tensors(*, fp8):
    model = read_model(flagship_config(fp8=fp8))
    return dict(expected_tensors(model, weights_of(model, Layout(1), with_draft=False, with_kv_scales=False)))


@pytest.mark.parametrize(
    ("fp8", "count", "size"), [(True, 185_613, 398_581_114_752), (False, 1_038 + 60 * (3 * 512 - 2), 792_692_717_952)]
)
def test_the_397b_has_the_published_number_of_tensors_and_bytes(fp8, count, size):
    """The published totals, less those of the vision tower and the draft head. Stacked experts count one by one."""
    tensors = flagship_tensors(fp8=fp8)
    item_bytes = {name: 4 if name.endswith(("A_log", "linear_attn.norm.weight")) else 2 for name in tensors}
    assert len(tensors) == count
    assert (
        sum(math.prod(t.shape) * (1 if "F8_E4M3" in t.dtypes else item_bytes[name]) for name, t in tensors.items())
        == size
    )


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published tensor tables are not beside this checkout")
@pytest.mark.parametrize("model", ["Qwen3.5-397B-A17B", "Qwen3.5-397B-A17B-FP8"])
def test_the_397b_has_the_published_names_and_shapes(model):
    spans = {"L": range(60), "A": range(3, 60, 4), "G": [n for n in range(60) if n % 4 != 3], "E": range(512)}
    spans["V"] = range(27)
    published = {}
    for entry in json.loads((PUBLISHED / model / "tensors.json").read_text())["tensors"]:
        names = [entry["name"]]
        for key in re.findall(r"{([LAGEV])}", entry["name"]):
            names = [name.replace(f"{{{key}}}", str(number)) for name in names for number in spans[key]]
        published |= dict.fromkeys(names, StoredTensor("", 0, entry["dtype"], tuple(entry["shape"])))
    config = json.loads((PUBLISHED / model / "config.json").read_text())
    assert read_model(config) == read_model(flagship_config(fp8=model.endswith("FP8")))
    declared = read_model(config, with_vision=True)
    assert as_stored(declared, published, with_draft=True) == declared
    weights = weights_of(declared, Layout(1), with_draft=True, with_kv_scales=False)
    assert {tensor.stored_name for tensor in find_tensors(published, declared, weights).values()} == published.keys()


@pytest.mark.parametrize(("precision", "tolerance"), [("checkpoint", 0), ("fast", 2**-4)])
def test_fp8_stays_fp8_on_the_devices_and_each_holds_only_its_own_experts(checkpoint, folder, precision, tolerance):
    _, weights = load(folder, f"-dp 8 --additional-config.precision {precision}")
    down = weights.feed_forward.experts.down
    assert (down.values.dtype, down.takes_fp8) == (FP8, precision == "fast")
    assert {shard.data.shape[1] for shard in down.values.addressable_shards} == {2}
    true = np.stack([layer.mlp.experts.down_proj.detach().mT.numpy() for layer in checkpoint.model.model.layers])
    np.testing.assert_allclose(down.decode(), true, rtol=tolerance, atol=tolerance * 1e-5)


@pytest.mark.parametrize("flags", ["-dp 8", "-dp 2 --dtype float32 --spec-method mtp --spec-tokens 1"])
def test_dummy_weights_take_the_bytes_that_the_arithmetic_says(checkpoint, tmp_path, flags):
    deployment, mesh = deployment_of(tmp_path, checkpoint.config, flags)
    leaves = jax.tree.leaves(dummy_weights(QwenWeights.abstract(deployment, mesh), seed=0))
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves) == weight_bytes(deployment)
    assert all(0 < np.abs(np.float32(leaf)).max() < 1 for leaf in leaves)


def test_drafts_are_refused_for_a_checkpoint_without_a_draft_head(folder):
    rewrite(folder, lambda stored: [stored.pop(name) for name in list(stored) if name.startswith("mtp.")])
    with pytest.raises(ValueError, match=r"lacks the tensor mtp\..*; remove --speculative-config, or copy"):
        load(folder, "--spec-method mtp --spec-tokens 1")


@pytest.mark.parametrize("stored_as", [{}, pytest.param({"recipe": RECIPES["gptq"]}, marks=pytest.mark.thorough)])
def test_the_host_holds_less_than_one_layer_however_many_there_are(tmp_path, stored_as):
    shape = {"num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4}
    shape |= {"num_experts": 8, "moe_intermediate_size": 1024}
    write_checkpoint(tmp_path, **shape, **stored_as)
    _, deployment, mesh = configure(tmp_path, "-dp 2 --quantization " + ("gptq" if stored_as else "fp8"))
    programs = {name: lower().compile() for name, lower in loading_programs(deployment, mesh).items()}
    tracemalloc.start()
    try:
        folder = Folder(tmp_path)
        load_weights(
            folder,
            find_contents(folder).tensors,
            deployment,
            mesh,
            compile=lambda name, _: programs[name],
            show_progress=False,
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    layer_bytes = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors")) / 8
    assert layer_bytes / 10 < peak_bytes < layer_bytes


@pytest.mark.compiler
def test_a_layer_of_experts_is_placed_on_a_tpu_with_no_copy_of_the_stack_and_no_collective(tmp_path):
    deployment, mesh = deployment_of(tmp_path, flagship_config(), devices=ironwood_devices())
    ((_, lower),) = [one for (path, _), one in placing_programs(Shapes(deployment, mesh)).items() if path == EXPERTS[0]]
    program = lower().compile()
    layer_bytes = 64 * 1024 * 4096
    assert program.memory_analysis().alias_size_in_bytes >= 60 * layer_bytes
    assert program.memory_analysis().temp_size_in_bytes < 60 * layer_bytes / 4
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", program.as_text())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("config", "flags"),
    [(None, "--quantization fp8"), *((RECIPES[name].config, "") for name in ("gptq", "awq", "compressed_channel"))],
    ids=["on_loading", "gptq", "awq", "compressed_channel"],
)
def test_the_397bs_loading_programs_lower_for_a_tpu_and_update_their_stacks_in_place(tmp_path, config, flags):
    config = FLAGSHIP_CONFIG | ({"quantization_config": config} if config else {})
    deployment, mesh = deployment_of(tmp_path, config, f"-dp 4 -tp 2 {flags}", devices=describe_slice())
    for name, lower in dict(placing_programs(Shapes(deployment, mesh.abstract_mesh)).values()).items():
        text = lower().as_text()
        assert not re.search("all_gather|all_reduce|all_to_all|collective_permute", text)
        assert ("jax.buffer_donor" in text or "tf.aliasing_output" in text) == name.startswith("place")


def truncate(path, length):
    path.write_bytes(path.read_bytes()[:length])


FAULTS = {
    "lacks 1 of its 3 shards, first model-1": lambda f: (f / "model-1.safetensors").unlink(),
    "model-1.safetensors is truncated, at": lambda f: truncate(f / "model-1.safetensors", -1),
    "model-1.safetensors is truncated, or is not": lambda f: truncate(f / "model-1.safetensors", 0),
    "model-2.safetensors is truncated, or is not": lambda f: (f / "model-2.safetensors").write_text("version https:"),
    "has a damaged header": lambda f: (f / "model-1.safetensors").write_bytes(b"\x02" + bytes(9)),
    "is not JSON with a weight_map": lambda f: truncate(f / "model.safetensors.index.json", 20),
    "holds no .safetensors file": lambda f: [file.unlink() for file in f.glob("model*")],
    "lacks the tensor .*experts.3.up_proj.weight_scale_inv;": lambda f: rewrite(
        f, lambda stored: stored.pop(LAYER + "mlp.experts.3.up_proj.weight_scale_inv")
    ),
    r"dt_bias has the shape \[5\], not \[4\]": lambda f: rewrite(
        f, lambda stored: stored.update({LAYER + "linear_attn.dt_bias": torch.zeros(5)})
    ),
    "no place for the tensor .*out_proj.weight_scale_inv; no format fits": lambda f: rewrite(
        f, lambda stored: stored.update({LAYER + "linear_attn.out_proj.weight": torch.zeros(256, 512)})
    ),
    "experts.3.up_proj.weight is stored as F32, not F8_E4M3.* must share a format": lambda f: rewrite(
        f, lambda stored: stored.update({LAYER + "mlp.experts.3.up_proj.weight": torch.zeros(128, 256)})
    ),
    "no place for the tensor .*conv1d.bias": lambda f: rewrite(
        f, lambda stored: stored.update({LAYER + "linear_attn.conv1d.bias": torch.zeros(1)})
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_with_its_fault(folder, message):
    FAULTS[message](folder)
    with pytest.raises(ValueError, match=message):
        load(folder)
