"""Loads a folder as the worker does, and compares what the devices hold."""

import json
from types import SimpleNamespace

import jax
import numpy as np

from tests.deployments import deploy
from tests.oracle import write_shards
from tests.small import small_config
from vllm_ironwood.compilation.compiler import Compilation
from vllm_ironwood.compilation.lowering import lower_and_compile
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.worker.checkpoint import open_checkpoint

SMALLEST = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}

_programs = {}


def compile_once(name, lower):
    lowered = lower()
    key = lowered.as_text(), str(lowered.in_tree), str(lowered.out_tree)
    if key not in _programs:
        _programs[key] = lower_and_compile(name, lambda: lowered)
    return _programs[key]


def configure(model, flags=""):
    """Return vLLM's config, the deployment and the mesh."""
    config = serve_config(str(model), ["--language-model-only", "--no-use-tqdm-on-load", *flags.split()])
    return config, *deploy(config, jax.devices())


def load(model, flags=""):
    """Return the deployment and its weights."""
    config, deployment, mesh = configure(model, flags)
    return deployment, load_configured(config, deployment, mesh)


def load_configured(config, deployment, mesh):
    cache = SimpleNamespace(get=compile_once)
    with open_checkpoint(config, deployment, mesh) as loader, Compilation(cache, {}) as compilation:
        return loader.load(compilation)


def save_float32(checkpoint):
    """Return a folder that holds the weights of the checkpoint's transformers model."""
    folder = checkpoint.folder / "float32"
    folder.mkdir()
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(small_config() | config))
    write_shards(checkpoint.model.state_dict(), folder)
    return folder


def numbers(weight):
    """What a matrix or an array stands for."""
    if not isinstance(weight, Matrix):
        return np.asarray(weight)
    whole = jax.device_get(weight)
    return np.asarray(whole.values if len(jax.tree.leaves(whole)) == 1 else jax.jit(type(whole).decode)(whole))


def numbers_by_path(weights):
    leaves = jax.tree.leaves_with_path(weights, is_leaf=lambda node: isinstance(node, Matrix))
    arrays = {jax.tree_util.keystr(path): np.float32(numbers(leaf)) for path, leaf in leaves}
    if (scales := arrays.pop(".vocabulary.head_scales", None)) is not None:
        arrays[".vocabulary.head"] = arrays[".vocabulary.head"] * scales[:, None]
    return arrays


def assert_same_weights(found, expected, *, rtol=0.0):
    found = numbers_by_path(found)
    expected = numbers_by_path(expected)
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_allclose(found[path], array, rtol=rtol, err_msg=path)
