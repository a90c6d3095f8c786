"""A Qwen3.5 model's dimensions, read from its config.json."""

import math
from dataclasses import dataclass, replace
from typing import Any

from vllm_ironwood.specs.quantization import Quantization
from vllm_ironwood.specs.vision import VisionSpec

ARCHITECTURES = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)


@dataclass(frozen=True)
class Yarn:
    """Stretches the slow rotary frequencies over a longer context (arXiv 2309.00071). The names are config.json's."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float = 32  # a frequency that turns more often than this in the original context is left as it is
    beta_slow: float = 1  # one that turns less often is divided by the whole factor
    truncate: bool = True


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    rope_sections: tuple[int, ...]  # how many frequencies follow time, height and width
    yarn: Yarn | None = None


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int


@dataclass(frozen=True)
class ModelSpec:
    """Layers come in blocks of `block_layers`: DeltaNet layers, then one of attention. Any left over are DeltaNet."""

    vocab: int
    hidden: int
    layers: int
    block_layers: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    quantization: Quantization
    attention: AttentionSpec
    delta_net: DeltaNetSpec
    mlp_width: int  # a dense model's MLP, or the shared expert
    experts: ExpertsSpec | None
    vision: VisionSpec | None = None  # also None if the tower is not to be served

    @property
    def attention_layers(self) -> int:
        return self.layers // self.block_layers

    @property
    def delta_net_layers(self) -> int:
        return self.layers - self.attention_layers

    @property
    def draft_layer(self) -> "ModelSpec":
        """The draft head's one attention layer, as a model of its own."""
        return replace(self, layers=1, block_layers=1, quantization=self.quantization.draft or Quantization())

    def has_attention(self, layer: int) -> bool:
        return (layer + 1) % self.block_layers == 0

    @classmethod
    def from_config(cls, config: dict[str, Any], *, with_vision: bool = False) -> "ModelSpec":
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
        stretched = (
            int(attention.yarn.factor * attention.yarn.original_max_position_embeddings) if attention.yarn else 0
        )
        return cls(
            vocab=text["vocab_size"],
            hidden=text["hidden_size"],
            layers=text["num_hidden_layers"],
            block_layers=_block_layers(text["layer_types"], text["num_hidden_layers"]),
            max_positions=max(text["max_position_embeddings"], stretched),
            norm_eps=text["rms_norm_eps"],
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            quantization=Quantization.from_config(
                config.get("quantization_config") or text.get("quantization_config"),
                layer_types=text["layer_types"],
                has_experts=moe,
                has_head=not config.get("tie_word_embeddings"),
            ),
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
