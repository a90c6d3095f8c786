"""Writes quantised matrices as each tool does. compressed-tensors and vLLM round, pack and decode them."""

import re
from dataclasses import dataclass

import torch
from compressed_tensors.compressors import FloatQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

from tests.flagship import MXFP4_CONFIG, NVFP4_CONFIG

ROUTED = r"^model.*\.experts\."
PROJECTIONS = r"(in_proj_qkvz?|in_proj_z|_proj)$"
GATES = "in_proj_(a|b|ba)$"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "checkpoint_format": "gptq"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
MIXED = {
    r"\.experts\.": "W4A16_ASYM",
    r"(self_attn|shared_expert)\..*_proj$": "FP8_DYNAMIC",
    "in_proj_(qkv|z|a|b)$": "FP8_BLOCK",
    "out_proj$": "FP8",
}


@dataclass(frozen=True)
class Recipe:
    """A `quantization_config`, and apart from it what it means: the format of the modules that each pattern finds."""

    config: dict
    formats: dict[str, str]

    def store(self, name, weight):
        """Return the tensors that stand for a weight, if it is quantised. It becomes what they decode to."""
        module = name.removesuffix(".weight")
        method = self.config["quant_method"]
        format = next((format for pattern, format in self.formats.items() if re.search(pattern, module)), None)
        if not format:
            return None
        # Groups and tensors differ in size, so that a scale in the wrong place shows.
        weight *= (0.5 + torch.rand(len(weight), weight.shape[1] // 16)).repeat_interleave(16, 1)
        if method in ("gptq", "awq"):
            tensors, decoded = pack_integers(weight, self.config)
        elif format in ("NVFP4", "MXFP4"):
            tensors, decoded = compress_fp4(weight, format)
        else:
            tensors, decoded = compress(weight, format)
        weight.copy_(decoded)
        if method in ("modelopt", "quark") and format != "FP8":
            tensors["weight"] = tensors.pop("weight_packed")
        if method == "modelopt":
            tensors["input_scale"] = torch.tensor(0.01)
            if format == "NVFP4":
                tensors["weight_scale_2"] = 1 / tensors.pop("weight_global_scale")[0]
            if module.endswith("k_proj"):
                tensors["k_scale"] = torch.tensor(1.0)
        return {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}


def pack_integers(weight, config):
    """Return GPTQ's or AWQ's tensors, and the float32 numbers that they stand for."""
    outputs, inputs = weight.shape
    group = config["group_size"]
    is_symmetric = config.get("sym", not config.get("zero_point"))
    order = torch.randperm(inputs) if config.get("desc_act") else torch.arange(inputs)
    kind = scalar_types.uint4b8 if is_symmetric else scalar_types.uint4
    decoded, values, scales, zeros = quant_utils.quantize_weights(weight.T[order], kind, group, not is_symmetric)
    decoded = decoded[order.argsort()].T
    values = values[order.argsort()]
    zeros = torch.full(scales.shape, 8) if is_symmetric else zeros
    if config["quant_method"] == "awq":
        values, zeros = (quant_utils.awq_pack(array, 4, *array.shape) for array in (values, zeros))
        return {"qweight": values, "qzeros": zeros, "scales": scales}, decoded
    zeros = quant_utils.pack_cols(zeros - int(config.get("checkpoint_format") == "gptq"), 4, *zeros.shape)
    groups = (order.argsort() // (inputs if group == -1 else group)).int()
    values = quant_utils.gptq_pack(values, 4, inputs, outputs)
    return {"qweight": values, "qzeros": zeros, "scales": scales, "g_idx": groups}, decoded


def compress(weight, preset):
    """Return compressed-tensors' tensors in FP8 or INT4, and the float32 numbers that it decodes them to."""
    scheme = preset_name_to_scheme(preset, [])
    args = scheme.weights
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "group": (1, args.group_size),
        "block": (min(128, len(weight)), 128),
    }[args.strategy]
    blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    if args.strategy == "tensor":
        scales = scales[0]
        zeros = zeros[0]
    compressor = FloatQuantizationCompressor if args.type == "float" else PackedQuantizationCompressor
    tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return tensors, compressor.decompress(tensors, scheme)["weight"]


def round_to_blocks(model):
    """Make a transformers model what compressed-tensors' block-scaled FP8 copy of it decodes to."""
    for name, weight in model.named_parameters():
        if re.search(PROJECTIONS, name.removesuffix(".weight")):
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(compress(matrix, "FP8_BLOCK")[1])


def compress_fp4(weight, format):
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


def compressed_tensors(targets, ignore):
    """`targets` has those of each of the library's presets."""
    schemes = [preset_name_to_scheme(preset, own).model_dump(mode="json") for preset, own in targets.items()]
    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


def compressed(preset, *, also, ignore):
    """All projections, and the modules that the pattern `also` finds."""
    format = preset.replace("FP4A16", "FP4")
    return Recipe(compressed_tensors({preset: ["Linear"]}, ignore), {f"{PROJECTIONS}|{also}": format})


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
    "compressed_nvfp4": compressed("NVFP4A16", also=GATES, ignore=["lm_head"]),
    "compressed_mxfp4": compressed("MXFP4A16", also="^lm_head", ignore=["re:.*in_proj_[ab]"]),
    "compressed_block": compressed("FP8_BLOCK", also=GATES, ignore=["lm_head"]),
    "compressed_channel": compressed("FP8_DYNAMIC", also=f"{GATES}|^lm_head|^mtp.fc", ignore=[]),
    "compressed_tensor": compressed("FP8", also=GATES, ignore=["lm_head"]),
    "compressed_int4": compressed("W4A16", also="^lm_head", ignore=["re:.*in_proj_[ab]"]),
    "compressed_mixed": Recipe(
        compressed_tensors({preset: [f"re:.*{pattern}"] for pattern, preset in MIXED.items()}, []), MIXED
    ),
    # As in Qwen's own GPTQ-Int4 checkpoints, which name no version and store the second's zero points.
    "gptq": Recipe(
        GPTQ
        | {
            "checkpoint_format": None,
            "dynamic": {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")},
        },
        {ROUTED: "GPTQ"},
    ),
    "gptq_ordered": Recipe(
        GPTQ | {"sym": False, "desc_act": True, "group_size": 32, "lm_head": True}, {PROJECTIONS + "|^lm_head": "GPTQ"}
    ),
    "gptq_symmetric": Recipe(GPTQ, {PROJECTIONS: "GPTQ"}),
    "gptq_v2": Recipe(GPTQ | {"sym": False, "group_size": -1, "checkpoint_format": "gptq_v2"}, {PROJECTIONS: "GPTQ"}),
    # As in QuantTrio's, which leave the first layer's experts alone.
    "awq_later_experts": Recipe(
        AWQ
        | {
            "zero_point": False,
            "modules_to_not_convert": ["linear_attn", "self_attn", "shared_expert", "model.layers.0.", "mtp"],
        },
        {r"^model.*layers\.[^0].*\.experts\.": "AWQ"},
    ),
    "awq": Recipe(AWQ | {"modules_to_not_convert": ["mtp"]}, {f"^model.*{PROJECTIONS}": "AWQ"}),
}
