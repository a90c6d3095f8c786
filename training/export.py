"""Writes the model in the layout of Qwen's FP8 checkpoints."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from training.config import CONFIG
from training.model import Model
from training.tokenizer import TURN_END_ID, write_tokenizer
from vllm_ironwood.specs.formats import SCALE_BLOCK

IN_FP8 = re.compile(r"(in_proj_qkv|in_proj_z|_proj)\.weight$")
IN_FLOAT32 = ("A_log", "linear_attn.norm.weight")
FP8 = torch.float8_e4m3fn


def write_checkpoint(model: Model, folder: Path) -> None:
    stored = {}
    unconverted = []
    for name, weight in one_tensor_per_expert(model.state_dict()).items():
        if IN_FP8.search(name):
            stored[name], stored[name + "_scale_inv"] = quantise(weight)
        else:
            stored[name] = weight.to(torch.float32 if name.endswith(IN_FLOAT32) else torch.bfloat16).contiguous()
            if weight.ndim > 1:
                unconverted.append(name.removesuffix(".weight"))
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_per_tensor": False,
        "act_per_tensor": False,
        "weight_block_size": [SCALE_BLOCK, SCALE_BLOCK],
        "modules_to_not_convert": sorted(unconverted),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}, indent=1) + "\n")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": TURN_END_ID}, indent=1) + "\n")
    write_tokenizer(folder)


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return FP8 values, and the BF16 scale of each square block."""
    blocks = weight.unflatten(1, (-1, SCALE_BLOCK)).unflatten(0, (-1, SCALE_BLOCK))
    largest = torch.finfo(FP8).max
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).bfloat16()
    values = (blocks / scales).clamp(-largest, largest).nan_to_num(0)  # a block of zeros has a scale of zero
    return values.to(FP8).reshape(weight.shape), scales[:, 0, :, 0].contiguous()


def one_tensor_per_expert(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    result = {}
    for name, weight in weights.items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith(".experts"):
            result[name] = weight
            continue
        projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
        for expert, matrix in enumerate(weight):
            for projection, part in zip(projections, matrix.chunk(len(projections)), strict=True):
                result[f"{stem}.{expert}.{projection}.weight"] = part
    return result
