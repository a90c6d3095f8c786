"""The dimensions of Qwen3.8-2.4T-A95B-FP8, which quantises only its routed experts."""

from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG

_MODULES = [
    *(f"linear_attn.{name}" for name in ("conv1d", "in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z", "out_proj")),
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")),
    "mlp.gate",
    "mlp.shared_expert_gate",
]
_LAYERS = [*(f"model.layers.{layer}" for layer in range(92)), "mtp.layers.0"]
_UNQUANTISED = ["lm_head", "model.embed_tokens", "mtp.fc", *(f"{at}.{module}" for at in _LAYERS for module in _MODULES)]

LARGEST_CONFIG = FLAGSHIP_CONFIG | {
    "hidden_size": 8192,
    "num_hidden_layers": 92,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 23,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 128,
    "moe_intermediate_size": 2048,
    "shared_expert_intermediate_size": 2048,
    "quantization_config": FP8_CONFIG | {"modules_to_not_convert": _UNQUANTISED},
}
SMALLEST_SLICE = "tpu7x:2x4x4"  # that holds it with default flags
