"""The demo model's shape: the smallest that the kernels take."""

from typing import Any

from training.tokenizer import TURN_END_ID, VOCAB

HIDDEN = 128
HEAD_DIM = 128  # of both kinds of attention
HEADS = 2  # query heads that share one KV head, and value heads that share one key head
CONV_TAPS = 4
ROTARY_DIM = 32
ROPE_THETA = 1e4
EXPERTS = 8
TOP_K = 2
EXPERT_WIDTH = 128
NORM_EPS = 1e-6

CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "eos_token_id": TURN_END_ID,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "max_position_embeddings": 4096,
    "rms_norm_eps": NORM_EPS,
    "tie_word_embeddings": False,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD_DIM,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": ROPE_THETA,
        "partial_rotary_factor": ROTARY_DIM / HEAD_DIM,
    },
    "linear_num_key_heads": 1,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": HEAD_DIM,
    "linear_value_head_dim": HEAD_DIM,
    "linear_conv_kernel_dim": CONV_TAPS,
    "mamba_ssm_dtype": "float32",
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": EXPERT_WIDTH,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
}
