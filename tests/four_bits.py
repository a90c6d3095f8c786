"""Writes 4-bit matrices as each tool does. compressed-tensors rounds, packs and decodes them, not our own code."""

import re
from dataclasses import dataclass

import torch
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from vllm_ironwood.specs.flagship import MXFP4_CONFIG, NVFP4_CONFIG

ROUTED = r"^model.*\.experts\."
PROJECTIONS = r"(in_proj_qkv|in_proj_z|_proj)$"


@dataclass(frozen=True)
class Recipe:
    """A `quantization_config`, and apart from it what it means: the format of the modules that each pattern finds."""

    config: dict
    formats: dict[str, str]

    def store(self, name, weight):
        """Return the tensors that stand for a weight, if it is quantised. It becomes what they decode to."""
        module, method = name.removesuffix(".weight"), self.config["quant_method"]
        format = next((format for pattern, format in self.formats.items() if re.search(pattern, module)), None)
        if not format:
            return None
        # Groups and tensors differ in size, so that a scale in the wrong place shows.
        weight *= (0.5 + torch.rand(len(weight), weight.shape[1] // 16)).repeat_interleave(16, 1)
        if format == "FP8":
            scale = weight.abs().max() / 448
            tensors = {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}
            weight.copy_(tensors["weight"].float() * scale)
        else:
            tensors, decoded = compress(weight, format)
            weight.copy_(decoded)
        if method != "compressed-tensors" and format != "FP8":
            tensors["weight"] = tensors.pop("weight_packed")
        if method == "modelopt":
            tensors["input_scale"] = torch.tensor(0.01)
            if format == "NVFP4":
                tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
            if module.endswith("k_proj"):
                tensors["k_scale"] = torch.tensor(1.0)
        return {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}


def compress(weight, format):
    """Return compressed-tensors' tensors, and the float32 numbers that they stand for."""
    scheme = preset_name_to_scheme(format + "A16", [])
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    overall = generate_gparam(weight.min(), weight.max()) if format == "NVFP4" else None
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale=overall)
    given = {"weight": weight, "weight_scale": scales} | ({} if overall is None else {"weight_global_scale": overall})
    tensors = (MXFP4PackedCompressor if overall is None else NVFP4PackedCompressor).compress(given, scheme)
    # Its `decompress` takes these steps in bfloat16.
    values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
    scales = decompress_mx_scale(tensors["weight_scale"]) if overall is None else tensors["weight_scale"]
    return tensors, dequantize(values, scales.float(), args=scheme.weights, global_scale=overall, dtype=torch.float32)


def compressed_tensors(format, ignore):
    scheme = preset_name_to_scheme(format + "A16", ["Linear"]).model_dump(mode="json")
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format.lower()}-pack-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ignore,
    }


def modelopt_mixed(formats):
    table = {name: {"quant_algo": algorithm} for name, algorithm in formats.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": table, "ignore": ["mtp*"]}


def _mixed_table():
    """As in NVIDIA's Qwen3.6-35B-A3B, but that only the first layer's in_proj_z is quantised."""
    table = {"lm_head": "W4A16_NVFP4", "model.language_model.layers.0.linear_attn.in_proj_z": "FP8"}
    for layer in range(4):
        mixer = (
            [f"self_attn.{x}_proj" for x in "qkvo"]
            if layer == 3
            else ["linear_attn.in_proj_qkv", "linear_attn.out_proj"]
        )
        mlp = ["mlp.experts", *(f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down"))]
        modules = dict.fromkeys(mixer, "FP8") | dict.fromkeys(mlp, "W4A16_NVFP4")
        table |= {f"model.language_model.layers.{layer}.{module}": algorithm for module, algorithm in modules.items()}
    return table


RECIPES = {
    "modelopt": Recipe(NVFP4_CONFIG, {ROUTED: "NVFP4"}),
    "modelopt_mixed": Recipe(
        modelopt_mixed(_mixed_table()),
        {r"^model.*mlp.*_proj$|^lm_head": "NVFP4", r"^model.*(_proj|in_proj_qkv|0.linear_attn.in_proj_z)$": "FP8"},
    ),
    "quark": Recipe(MXFP4_CONFIG, {ROUTED: "MXFP4"}),
    "compressed_nvfp4": Recipe(compressed_tensors("NVFP4", ["lm_head"]), {PROJECTIONS + "|in_proj_[ab]": "NVFP4"}),
    "compressed_mxfp4": Recipe(
        compressed_tensors("MXFP4", ["re:.*in_proj_[ab]"]), {PROJECTIONS + "|^lm_head": "MXFP4"}
    ),
}
