"""Speaks vLLM's protocol. vLLM calls these two entry points in each of its processes, so they import little."""

import os
from importlib.util import find_spec

NAME = "ironwood"
MODEL_CLASSES = {
    "Qwen3_5ForCausalLM": "IronwoodText",
    "Qwen3_5MoeForCausalLM": "IronwoodText",
    "Qwen3_5ForConditionalGeneration": "IronwoodDense",
    "Qwen3_5MoeForConditionalGeneration": "IronwoodMoe",
    "Qwen3NextForCausalLM": "IronwoodNext",
}


def activate() -> str | None:
    """Name our platform if the user chose it, or if this is a TPU installation that Google's plugin does not claim."""
    if (chosen := os.environ.get("VLLM_PLUGINS")) is not None:
        active = NAME in chosen.split(",")
    else:
        active = find_spec("libtpu") is not None and find_spec("tpu_inference") is None
    return "vllm_ironwood.plugin.platform.IronwoodPlatform" if active else None


def register() -> None:
    """Register the model, the attention backends, the quantisation methods and the connector."""
    if not activate():
        return
    from vllm import ModelRegistry

    from vllm_ironwood.plugin.backends import register_backends
    from vllm_ironwood.plugin.connector.settings import register_connector
    from vllm_ironwood.plugin.quantization import register_methods

    for architecture, name in MODEL_CLASSES.items():
        ModelRegistry.register_model(architecture, f"vllm_ironwood.plugin.model:{name}")
    register_backends()
    register_methods()
    register_connector()
