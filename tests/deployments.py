"""Deployments for tests that go below the engine."""

import json

import jax

from tests.oracle import conditional_generation
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG, VISION_CONFIG

WITH_TOWER = conditional_generation(FLAGSHIP_CONFIG) | {
    "quantization_config": FP8_CONFIG,
    "vision_config": VISION_CONFIG,
}


def deploy(config, devices):
    """The deployment and its mesh. `devices` may be real, simulated, compile-only, or only described (`slices.py`)."""
    deployment, _ = choose_deployment(config, devices)
    return deployment, mesh_for(deployment, devices)


def config_folder(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def deployment_of(folder, config, flags="", *, devices=None):
    """Return the deployment and the mesh that `vllm serve` would make, for text."""
    return deploy(
        serve_config(config_folder(folder, config), [*flags.split(), "--language-model-only"]), devices or jax.devices()
    )
