"""Reads a model's config.json."""

import math
from typing import Any

from vllm_ironwood.specs.architectures import FAMILIES
from vllm_ironwood.specs.arrays import LANES
from vllm_ironwood.specs.config_values import Section
from vllm_ironwood.specs.declared import with_declared_formats
from vllm_ironwood.specs.model import AttentionSpec, DeltaNetSpec, ExpertsSpec, ModelSpec, VisionSpec
from vllm_ironwood.specs.quantization import Quantization
from vllm_ironwood.specs.rope import mrope_sections, read_yarn, rotary_dim
from vllm_ironwood.specs.standard_config import standard_config, text_of

# Any other value would change what a layer computes.
BUILT_FOR: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "qkv_bias": (False,),
    "attn_output_gate": (True,),
    "is_causal": (True,),
    "use_sliding_window": (False,),
    "attention_chunk_size": (None,),
    "linear_allow_neg_eigval": (False,),
    "layer_scale": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "per_layer_config": (None, {}),
}


def read_model(config: dict[str, Any], *, with_vision: bool = False) -> ModelSpec:
    """Raise ValueError for anything that the model code would compute wrongly."""
    standard = standard_config(config)
    text = text_of(standard)
    for level in (text, Section(standard)):
        level.refuse_other_values(BUILT_FOR)
    family = FAMILIES[text.string("model_type")]
    attention = _attention(text)
    stretched = int(attention.yarn.factor * attention.yarn.original_max_position_embeddings) if attention.yarn else 0
    model = ModelSpec(
        vocab=text.count("vocab_size"),
        hidden=text.count("hidden_size"),
        layers=text.count("num_hidden_layers"),
        block_layers=_block_layers(text),
        max_positions=max(text.count("max_position_embeddings"), stretched),
        norm_eps=text.number("rms_norm_eps"),
        tied_embeddings=text.flag("tie_word_embeddings", False),
        quantization=Quantization(),
        attention=attention,
        delta_net=_delta_net(text),
        mlp_width=text.count("shared_expert_intermediate_size" if family.has_experts else "intermediate_size"),
        experts=_experts(text) if family.has_experts else None,
        vision=read_vision(Section(config).section("vision_config").values) if with_vision else None,
        fused_projections=family.fused_projections,
    )
    try:
        return with_declared_formats(model, standard.get("quantization_config"))
    except (TypeError, AttributeError) as error:
        raise ValueError(f"quantization_config has a value of the wrong type ({error}); correct it.") from error


def read_vision(vision: dict[str, Any]) -> VisionSpec:
    """Raise ValueError for anything that the tower's code would compute wrongly."""
    tower = Section(vision, "vision_config")
    rope = tower.section("rope_parameters")
    side = tower.count("patch_size")
    spec = VisionSpec(
        layers=tower.count("depth"),
        hidden=tower.count("hidden_size"),
        heads=tower.count("num_heads"),
        mlp_width=tower.count("intermediate_size"),
        patch_shape=(tower.count("in_channels"), tower.count("temporal_patch_size"), side, side),
        merge=tower.count("spatial_merge_size"),
        table_side=math.isqrt(tower.count("num_position_embeddings")),
        rope_theta=rope.number("rope_theta", tower.number("rope_theta", 10000.0)),  # Qwen's towers state none
    )
    activation = tower.string("hidden_act")
    rope_type = rope.string("rope_type", rope.string("type", "default"))
    faults = {
        f"the activation {activation!r}": activation != "gelu_pytorch_tanh",
        f"the rope_type {rope_type!r} in its rope_parameters": rope_type not in ("default", "axial"),
        "rope_scaling in place of rope_parameters": vision.get("rope_scaling"),
        "deepstack_visual_indexes": vision.get("deepstack_visual_indexes"),
        f"heads of {spec.head_dim}": spec.head_dim % 4,
        f"a spatial_merge_size of {spec.merge}": LANES % spec.token_patches,
    }
    for name, is_fault in faults.items():
        if is_fault:
            raise ValueError(f"Cannot serve a vision tower with {name}; pass --language-model-only.")
    return spec


def draft_fault(config: dict[str, Any]) -> str | None:
    """Why the draft head cannot be used, if the config shows that."""
    text = text_of(config)
    for key in ("mtp_num_hidden_layers", "num_nextn_predict_layers"):  # Qwen3.5's name, and Qwen3-Next's
        layers = text.count(key, 1, least=0)
        if layers != 1:
            return f"it takes one mtp layer, and this model has {layers} ({key})"
    if text.flag("mtp_use_dedicated_embeddings", False):
        return "this model's mtp layer has embeddings of its own (mtp_use_dedicated_embeddings)"
    return None


def _block_layers(text: Section) -> int:
    layers = text.count("num_hidden_layers")
    layer_types = list(text.strings("layer_types")) or _layer_types(layers, text.count("full_attention_interval", 4))
    period = layer_types.index("full_attention") + 1 if "full_attention" in layer_types else 1
    if period == 1 or layer_types != _layer_types(layers, period):
        raise ValueError(
            f"Cannot serve these layer_types; use a model whose {layers} layers repeat one block, "
            "of linear_attention layers and then one full_attention layer."
        )
    return period


def _layer_types(layers: int, period: int) -> list[str]:
    return ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]


def _attention(text: Section) -> AttentionSpec:
    _check_multiple(text, "num_attention_heads", of="num_key_value_heads")
    rope = text.section("rope_parameters")
    return AttentionSpec(
        heads=text.count("num_attention_heads"),
        kv_heads=text.count("num_key_value_heads"),
        head_dim=text.count("head_dim"),
        rotary_dim=rotary_dim(rope, text.count("head_dim")),
        rope_theta=rope.number("rope_theta"),
        rope_sections=mrope_sections(rope),
        yarn=read_yarn(rope),
    )


def _delta_net(text: Section) -> DeltaNetSpec:
    _check_multiple(text, "linear_num_value_heads", of="linear_num_key_heads")
    return DeltaNetSpec(
        key_heads=text.count("linear_num_key_heads"),
        value_heads=text.count("linear_num_value_heads"),
        key_dim=text.count("linear_key_head_dim"),
        value_dim=text.count("linear_value_head_dim"),
        conv_taps=text.count("linear_conv_kernel_dim"),
    )


def _experts(text: Section) -> ExpertsSpec:
    top_k = text.count("num_experts_per_tok")
    return ExpertsSpec(
        count=text.count("num_experts", least=top_k),
        top_k=top_k,
        width=text.count("moe_intermediate_size"),
        renormalises=text.flag("norm_topk_prob", True),
    )


def _check_multiple(text: Section, key: str, *, of: str) -> None:
    if text.count(key) % text.count(of):
        raise ValueError(f"{key!r} in {text.name} is {text.count(key)}; make it a multiple of {of!r}.")
