"""The config and the tokenizer of the tests' random checkpoints."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTES = 256
TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
WORDS = """
    amber ash aspen bark beech birch bough branch brook canopy cedar clearing cone creek dusk elm fern fir forest glade
    grove hazel hollow ironwood ivy juniper larch leaf lichen maple meadow mist moss needle oak owl pine poplar rain
    resin ridge root rowan sap seed shade spruce stone stream thicket thorn timber trail trunk twig valley vine walnut
    willow wind
""".split()  # noqa: SIM905
THINKING_MARKERS = ["<think>", "</think>"]
VOCAB = BYTES + 2 + len(WORDS) + len(THINKING_MARKERS)
THINK, END_THINK = range(VOCAB - 2, VOCAB)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Changes to `small_config` that make it as small as the family goes with two devices to a rank.
TINY = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "hidden_size": 128,
    "num_experts": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def small_config() -> dict[str, Any]:
    """One block of a Qwen3.5 mixture. Heads have their real sizes, since the kernels are tiled by them."""
    return {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "vocab_size": VOCAB,
        "eos_token_id": BYTES + 1,
        "hidden_size": 256,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    }


def write_tokenizer(folder: Path) -> None:
    """One token for each byte, two for the turns of a chat, one for each of the words, and two for thinking."""
    byte_tokens = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(byte_tokens, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([TURN_START, TURN_END])
    tokenizer.add_tokens([f" {word}" for word in WORDS] + THINKING_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": TURN_END, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
