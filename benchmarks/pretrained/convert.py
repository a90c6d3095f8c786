"""Writes SmolLM2-135M-Instruct, a Llama, as a Qwen3.5 MoE checkpoint with the same logits.

    python -m benchmarks.pretrained.convert build/pretrained/bf16
    python -m benchmarks.pretrained.convert build/pretrained/fp8 --fp8

The mixture starts as zeros, and a layer of zeros adds nothing to the residual stream. The Llama's layers are copied
into the attention layers; the gated delta layer before each stays zero. Matrices are only ever multiplied by powers of
two, so bfloat16 holds them exactly.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

from training.export import IN_FP8, one_tensor_per_expert, quantise
from vllm_ironwood.specs.arrays import LANES, round_up
from vllm_ironwood.specs.flagship import FP8_CONFIG
from vllm_ironwood.specs.formats import SCALE_BLOCK

ORIGINAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_DIM = LANES
EXPERTS = 4
EXPERT_WIDTH = 256
# Llama has no norm on queries and keys. Once they are this small, the norm divides by sqrt(epsilon) whatever they are.
SHRINK = 2.0**-24
ZERO_GATE = 0.5  # sigmoid(0), which a gate with zero weights lets through

type Weights = dict[str, Tensor]


def load_original() -> LlamaForCausalLM:
    return LlamaForCausalLM.from_pretrained(ORIGINAL, dtype=torch.float32).requires_grad_(False)


def mixture_config(llama: LlamaConfig) -> dict[str, Any]:
    hidden = round_up(llama.hidden_size, SCALE_BLOCK)
    shared_width = max(llama.intermediate_size - EXPERTS * EXPERT_WIDTH, 1)
    return {
        "architectures": [Qwen3_5MoeForCausalLM.__name__],
        "model_type": Qwen3_5MoeTextConfig.model_type,
        "dtype": "bfloat16",
        "vocab_size": llama.vocab_size,
        "eos_token_id": llama.eos_token_id,
        "max_position_embeddings": llama.max_position_embeddings,
        "tie_word_embeddings": False,
        "hidden_size": hidden,
        # The zeros that widen the residual stream lower its mean square by this factor.
        "rms_norm_eps": llama.rms_norm_eps * llama.hidden_size / hidden,
        "num_hidden_layers": 2 * llama.num_hidden_layers,
        "layer_types": ["linear_attention", "full_attention"] * llama.num_hidden_layers,
        "num_attention_heads": llama.num_attention_heads,
        "num_key_value_heads": llama.num_key_value_heads,
        "head_dim": HEAD_DIM,
        "rope_parameters": llama.rope_parameters | {"partial_rotary_factor": llama.head_dim / HEAD_DIM},
        "num_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "moe_intermediate_size": EXPERT_WIDTH,
        "shared_expert_intermediate_size": round_up(shared_width, SCALE_BLOCK),
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": HEAD_DIM,
        "linear_value_head_dim": HEAD_DIM,
        "linear_conv_kernel_dim": 4,
    }


@torch.no_grad()
def to_mixture(llama: LlamaForCausalLM) -> Qwen3_5MoeForCausalLM:
    """The same function, in float32."""
    with torch.device("meta"):
        mixture = Qwen3_5MoeForCausalLM(Qwen3_5MoeTextConfig.from_dict(mixture_config(llama.config)))
    mixture.load_state_dict({name: torch.zeros(w.shape) for name, w in mixture.state_dict().items()}, assign=True)
    _copy_into(mixture.model.embed_tokens.weight, llama.model.embed_tokens.weight)
    for target, source in zip(mixture.model.layers[1::2], llama.model.layers, strict=True):
        _copy_norm(target.input_layernorm, source.input_layernorm)
        _copy_attention(target.self_attn, source.self_attn)
        _copy_norm(target.post_attention_layernorm, source.post_attention_layernorm)
        _copy_mlp(target.mlp, source.mlp)
    _copy_norm(mixture.model.norm, llama.model.norm)
    _copy_into(mixture.lm_head.weight, llama.lm_head.weight)
    return mixture


def _copy_into(target: Tensor, source: Tensor) -> None:
    """Fill the start of each axis."""
    target[tuple(slice(size) for size in source.shape)] = source


def _copy_norm(target: nn.Module, source: nn.Module) -> None:
    _copy_into(target.weight, source.weight * math.sqrt(len(source.weight) / len(target.weight)))
    target.weight -= 1  # Qwen adds one to what is stored


def _copy_attention(target: nn.Module, source: nn.Module) -> None:
    """Queries and the output projection use the start of each wider head. Keys and values repeat to fill theirs.

    Zeros there would flatter TurboQuant, whose error is in proportion to a vector's length and spread over all its
    coordinates. With repeats, a coordinate that is read gets the error that it would in a head of the original size.
    """
    heads = source.config.num_attention_heads
    head_dim = source.head_dim

    def repeated(projection: nn.Linear) -> Tensor:
        return projection.weight.unflatten(0, (-1, head_dim)).repeat(1, HEAD_DIM // head_dim, 1).flatten(0, 1)

    def by_head(matrix: Tensor, *, axis: int) -> Tensor:
        return matrix.unflatten(axis, (heads, -1))

    # Each head's rows of q_proj end with those of its gate.
    _copy_into(by_head(target.q_proj.weight, axis=0), by_head(source.q_proj.weight, axis=0) * SHRINK)
    _copy_into(target.k_proj.weight, repeated(source.k_proj) * SHRINK)
    _copy_into(target.v_proj.weight, repeated(source.v_proj))
    _copy_into(by_head(target.o_proj.weight, axis=1), by_head(source.o_proj.weight, axis=1) / ZERO_GATE)
    # Keys regain their own size, which matters to FP8 pages. Queries also make up for the wider head's softmax scale.
    regrow = math.sqrt(target.config.rms_norm_eps) / SHRINK
    target.k_norm.weight.fill_(regrow - 1)
    target.q_norm.weight.fill_(regrow * math.sqrt(HEAD_DIM / head_dim) - 1)


def _copy_mlp(target: nn.Module, source: nn.Module) -> None:
    """Deal out the MLP's neurons. A router of zeros sends each token to all the experts, with equal weights."""
    gate = source.gate_proj.weight
    up = source.up_proj.weight
    down = source.down_proj.weight
    for expert in range(EXPERTS):
        neurons = slice(expert * EXPERT_WIDTH, (expert + 1) * EXPERT_WIDTH)
        expert_gate, expert_up = target.experts.gate_up_proj[expert].chunk(2)
        _copy_into(expert_gate, gate[neurons])
        _copy_into(expert_up, up[neurons])
        _copy_into(target.experts.down_proj[expert], down[:, neurons] * EXPERTS)
    rest = slice(EXPERTS * EXPERT_WIDTH, None)
    _copy_into(target.shared_expert.gate_proj.weight, gate[rest])
    _copy_into(target.shared_expert.up_proj.weight, up[rest])
    _copy_into(target.shared_expert.down_proj.weight, down[:, rest] / ZERO_GATE)


def write_checkpoint(llama: LlamaForCausalLM, folder: Path, *, fp8: bool) -> None:
    """Norms stay float32, because their gains are no longer bfloat16 numbers."""
    stored: Weights = {}
    unquantised = []
    for name, weight in one_tensor_per_expert(to_mixture(llama).state_dict()).items():
        if weight.ndim == 1:
            stored[name] = weight
        elif fp8 and IN_FP8.search(name):
            stored[name], stored[f"{name}_scale_inv"] = quantise(weight)
        else:
            stored[name] = weight.bfloat16()
            unquantised.append(name.removesuffix(".weight"))
    config = mixture_config(llama.config)
    if fp8:
        config["quantization_config"] = FP8_CONFIG | {"modules_to_not_convert": unquantised}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def write_pretrained(folder: Path, *, fp8: bool) -> None:
    AutoTokenizer.from_pretrained(ORIGINAL).save_pretrained(folder)
    write_checkpoint(load_original(), folder, fp8=fp8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new or empty folder for the checkpoint")
    parser.add_argument("--fp8", action="store_true", help="FP8 in blocks of 128 x 128, like Qwen's; else BF16")
    args = parser.parse_args()
    if args.folder.is_file() or any(args.folder.glob("*")):
        parser.error(f"{args.folder} is in use; name a new or empty folder.")
    write_pretrained(args.folder, fp8=args.fp8)


if __name__ == "__main__":
    main()
