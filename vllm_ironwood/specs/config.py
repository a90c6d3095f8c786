"""Reads a model's config.json."""

import math
from typing import Any

from vllm_ironwood.specs.declared import with_declared_formats
from vllm_ironwood.specs.model import AttentionSpec, DeltaNetSpec, ExpertsSpec, ModelSpec, Yarn
from vllm_ironwood.specs.quantization import Quantization
from vllm_ironwood.specs.vision import VisionSpec

ARCHITECTURES = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)


def read_model(config: dict[str, Any], *, with_vision: bool = False) -> ModelSpec:
    """Raise ValueError for anything that the model code would compute wrongly."""
    architecture = (config.get("architectures") or ["A model with no architecture"])[0]
    check_architecture(architecture)
    text = config.get("text_config", config)
    if "hidden_size" not in text or config.get("rope_parameters") not in (None, text["rope_parameters"]):
        raise ValueError(
            "The overrides miss the text model; put them under text_config if config.json has one, else not."
        )
    _check_equations(text)
    moe, attention = "Moe" in architecture, _attention(text)
    stretched = int(attention.yarn.factor * attention.yarn.original_max_position_embeddings) if attention.yarn else 0
    model = ModelSpec(
        vocab=text["vocab_size"],
        hidden=text["hidden_size"],
        layers=text["num_hidden_layers"],
        block_layers=_block_layers(text["layer_types"], text["num_hidden_layers"]),
        max_positions=max(text["max_position_embeddings"], stretched),
        norm_eps=text["rms_norm_eps"],
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        quantization=Quantization(),
        attention=attention,
        delta_net=DeltaNetSpec(
            key_heads=text["linear_num_key_heads"],
            value_heads=text["linear_num_value_heads"],
            key_dim=text["linear_key_head_dim"],
            value_dim=text["linear_value_head_dim"],
            conv_taps=text["linear_conv_kernel_dim"],
        ),
        mlp_width=text["shared_expert_intermediate_size" if moe else "intermediate_size"],
        experts=_experts(text) if moe else None,
        vision=VisionSpec.from_config(config["vision_config"]) if with_vision else None,
    )
    return with_declared_formats(model, config.get("quantization_config") or text.get("quantization_config"))


def check_architecture(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"vllm-ironwood serves the Qwen3.5 family, and {architecture} is not in it. "
            f"Use a checkpoint of {', '.join(ARCHITECTURES)}, or another plugin."
        )


def _check_equations(text: dict[str, Any]) -> None:
    """Refuse the settings that would change what a layer computes."""
    settings = text | text["rope_parameters"]
    built_for: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu",),
        "output_gate_type": ("silu", "swish"),
        "attention_bias": (False,),
        "attn_output_gate": (True,),
        "mlp_only_layers": ([],),
        "rope_type": ("default", "yarn"),
        "mscale": (1,),
        "mscale_all_dim": (0,),
        "mrope_interleaved": (True,),
    }
    for key, values in built_for.items():
        if settings.get(key) is not None and settings[key] not in values:
            raise ValueError(f"Cannot serve a model whose {key} is {settings[key]!r}; use one with {values[0]!r}.")


def _block_layers(layer_types: list[str], layers: int) -> int:
    period = layer_types.index("full_attention") + 1 if "full_attention" in layer_types else 1
    expected = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]
    if period == 1 or layer_types != expected:
        raise ValueError(
            f"Cannot serve these layer_types; use a model whose {layers} layers repeat one block, "
            "of linear_attention layers and then one full_attention layer."
        )
    return period


def _attention(text: dict[str, Any]) -> AttentionSpec:
    rope = text["rope_parameters"]
    return AttentionSpec(
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head_dim=text["head_dim"],
        rotary_dim=int(text["head_dim"] * rope.get("partial_rotary_factor", text.get("partial_rotary_factor", 0.25))),
        rope_theta=rope["rope_theta"],
        rope_sections=tuple(rope.get("mrope_section", (11, 11, 10))),
        yarn=_yarn(rope) if rope.get("rope_type") == "yarn" else None,
    )


def _yarn(rope: dict[str, Any]) -> Yarn:
    factor, original = rope.get("factor"), rope.get("original_max_position_embeddings")
    if not (isinstance(factor, int | float) and factor >= 1 and isinstance(original, int) and original > 0):
        raise ValueError("YaRN needs a factor of at least 1 and original_max_position_embeddings; add both.")
    given = {key: rope[key] for key in Yarn.__annotations__ if rope.get(key) is not None}
    return Yarn(**{"attention_factor": 1 + 0.1 * math.log(factor), **given})


def _experts(text: dict[str, Any]) -> ExpertsSpec:
    return ExpertsSpec(text["num_experts"], top_k=text["num_experts_per_tok"], width=text["moe_intermediate_size"])
