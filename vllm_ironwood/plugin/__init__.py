"""Speaks vLLM's protocol. vLLM loads these entry points in each of its processes, so they import little."""

import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

NAME = "ironwood"
ENDPOINT_GROUP = "vllm.endpoint_plugins"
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
    if "VLLM_PLUGINS" not in os.environ:
        _name_the_plugins()
    from vllm import ModelRegistry

    from vllm_ironwood.plugin.cache.backends import register_backends
    from vllm_ironwood.plugin.config.quantization import register_methods
    from vllm_ironwood.plugin.transfer.settings import register_connector

    for architecture, name in MODEL_CLASSES.items():
        ModelRegistry.register_model(architecture, f"vllm_ironwood.plugin.config.model_classes:{name}")
    register_backends()
    register_methods()
    register_connector()


class EndpointPlugin:
    """vLLM's hook into each API server. It would go on without a plugin that fails to import, so ours does so late."""

    name = NAME
    required_tasks = None

    def attach_router(self, app: Any) -> None:
        from vllm_ironwood.plugin.server.app import attach

        attach(app)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        from vllm_ironwood.plugin.server.app import connect

        if engine_client is not None:  # a server that only renders has none
            await connect(engine_client, state)


def _name_the_plugins() -> None:
    """vLLM loads an endpoint plugin only if VLLM_PLUGINS names it, so name all that load while it is unset."""
    installed = entry_points()
    groups = [group for group in installed.groups if group.startswith("vllm.") and group != ENDPOINT_GROUP]
    names = {name for group in groups for name in installed.select(group=group).names}
    if unasked := sorted(names & installed.select(group=ENDPOINT_GROUP).names - {NAME}):
        raise ValueError(
            f"Set VLLM_PLUGINS to the plugins that you want, {NAME} among them. "
            f"We cannot set it for you without turning on the HTTP routes of {', '.join(unasked)}."
        )
    os.environ["VLLM_PLUGINS"] = ",".join(sorted(names))
