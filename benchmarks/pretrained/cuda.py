"""vLLM's arithmetic on CUDA for a block-scaled FP8 checkpoint, emulated in transformers' model on a CPU.

It follows vLLM 0.35's `per_token_group_quant_fp8` and `fused_moe_kernel`, with float32 activation scales. DeepGEMM's
scales, which are powers of two, are left out: vLLM turns them off for this family on Blackwell. None of our engine's
code runs here.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeMLP, Qwen3_5MoeTextRotaryEmbedding

from benchmarks.pretrained.engine import CHECKED_TOKENS, save_recording
from benchmarks.pretrained.text import Document

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
GROUP = 128  # the activations that share a scale, and the side of a block of weights
LEAST_MAGNITUDE = 1e-10  # keeps the scale of a group of zeros above zero


def round_in_groups(x: Tensor) -> Tensor:
    """The float32 numbers that x [..., inputs] stands for once each group is FP8 with a scale of its own."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE) * (1 / FP8_MAX)
    values = (groups / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    return (values.float() * scales).flatten(-2)


class BlockFp8Linear(nn.Module):
    """Scaling the operands in float32 gives the same sums as scaling each block's product, as the kernels do."""

    def __init__(self, values: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.decoded = values.float() * torch.kron(scales.float(), torch.ones(GROUP, GROUP))  # [outputs, inputs]

    def sums(self, x: Tensor) -> Tensor:
        return round_in_groups(x) @ self.decoded.T

    def forward(self, x: Tensor) -> Tensor:
        return self.sums(x).bfloat16()


class RoutedExperts(nn.ModuleList):
    """An expert's result is weighted in float32 and stored in bfloat16. A token's results are summed in float32."""

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        total = torch.zeros(x.shape)
        for index, expert in enumerate(self):
            tokens, choices = torch.where(expert_ids == index)
            inner = expert.act_fn(expert.gate_proj(x[tokens])) * expert.up_proj(x[tokens])
            weighted = expert.down_proj.sums(inner) * routing_weights[tokens, choices, None]
            total[tokens] += weighted.bfloat16()
        return total.bfloat16()


def load_emulation(checkpoint: Path) -> Qwen3_5MoeForCausalLM:
    """Norms stay float32, as the converter stores them: rounding its gains would add an error that Qwen's lack."""
    config = Qwen3_5MoeTextConfig.from_pretrained(checkpoint)
    with torch.device("meta"):
        model = Qwen3_5MoeForCausalLM(config)
        for layer in model.model.layers:
            experts = (Qwen3_5MoeMLP(config, config.moe_intermediate_size) for _ in range(config.num_experts))
            layer.mlp.experts = RoutedExperts(experts)
    model.model.rotary_emb = Qwen3_5MoeTextRotaryEmbedding(config)
    stored = load_file(checkpoint / "model.safetensors")
    for name in [name for name, tensor in stored.items() if tensor.dtype == FP8]:
        linear = BlockFp8Linear(stored.pop(name), stored.pop(f"{name}_scale_inv"))
        model.set_submodule(name.removesuffix(".weight"), linear, strict=True)
    model.load_state_dict(stored, assign=True)
    return model.eval()


@torch.no_grad()
def record_emulation(path: Path, checkpoint: Path, documents: Sequence[Document]) -> None:
    """Write what `engine.record` does. The head is applied in float32, as it is to every recording."""
    model = load_emulation(checkpoint)
    arrays: dict[str, np.ndarray] = {}
    for index, document in enumerate(documents):
        print(f"Emulating document {index + 1} of {len(documents)}.", file=sys.stderr)
        token_ids = torch.as_tensor(document.token_ids)
        hidden = model.model(token_ids[None, :-1], use_cache=False).last_hidden_state[0].float()
        logprobs = (hidden[-CHECKED_TOKENS:] @ model.lm_head.weight.float().T).log_softmax(1)
        arrays[f"hidden_{index}"] = hidden.numpy()
        arrays[f"logprobs_{index}"] = logprobs.gather(1, token_ids[-CHECKED_TOKENS:, None])[:, 0].numpy()
    save_recording(path, documents, arrays)
