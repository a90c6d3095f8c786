"""Reads a `quantization_config`, in the dialect of the tool that wrote it."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vllm_ironwood.specs.formats import SCALE_BLOCK, UNQUANTISED, Encoding, Format
from vllm_ironwood.specs.quantization import Quantization

# A module has the encoding of the first rule with a pattern that fits it.
Rules = list[tuple[Iterable[str], Encoding]]

REMEDY = (
    "use a checkpoint in BF16, fp8 (128 x 128 blocks or per tensor), gptq or awq (4 bits), modelopt (NVFP4, per-tensor "
    "FP8 or a mix of them), compressed-tensors (FP8, INT4, NVFP4 or MXFP4) or quark (MXFP4)"
)
OTHER_NAMES = {  # vLLM's, for the same methods
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "auto_awq": "awq",
    "awq_marlin": "awq",
}
MODELOPT_FORMATS = {"NVFP4": Format.NVFP4, "W4A16_NVFP4": Format.NVFP4, "FP8": Format.FP8_TENSOR}
GATES = ["*.in_proj_[ab]", "*.in_proj_ba"]  # too narrow for blocks, and for the GPU kernels of GPTQ and AWQ


def read_quantization(config: dict[str, Any]) -> tuple[Quantization, Callable[[Sequence[str]], Encoding]]:
    """The function gives a module's encoding from the spellings of its path. Raise ValueError for other formats."""
    method = check_quantization(config.get("quant_method") or config.get("producer", {}).get("name", "unnamed"))
    config = config.get("quantization", config)  # as hf_quant_config.json has it
    rules = [(_matcher(patterns), encoding) for patterns, encoding in DIALECTS[method](config)]

    def encoding_of(paths: Sequence[str]) -> Encoding:
        # What is said of a module holds for all inside it. But llm-compressor "ignores" parents of what it quantises.
        names = list(paths)
        if method != "compressed-tensors":
            names += [path.rsplit(".", depth)[0] for path in paths for depth in range(1, path.count(".") + 1)]
        return next((encoding for fits, encoding in rules if any(map(fits, names))), UNQUANTISED)

    declared = tuple(sorted({encoding for _, encoding in rules} - {UNQUANTISED}))
    return Quantization(method, declared, kv_format=_kv_format(config)), encoding_of


def check_quantization(name: str) -> str:
    """Return the method of this name."""
    method = OTHER_NAMES.get(name.lower(), name.lower())
    if method not in DIALECTS:
        raise _refusal(repr(name))
    return method


def _refusal(what: str) -> ValueError:
    return ValueError(f"Cannot load the quantisation {what}; {REMEDY}.")


def _kv_format(config: dict[str, Any]) -> str | None:
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return f"{'FP' if scheme.get('type') == 'float' else 'INT'}{scheme.get('num_bits', 8)}"
    return str(scheme).upper() if scheme else "FP8" if config.get("kv_cache_quant_config") else None


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A pattern is a name, a shell's wildcard, or `re:` and a regular expression. There may be thousands of names."""
    names = set(patterns)
    wild = [p[3:] if p.startswith("re:") else fnmatch.translate(p) for p in names if re.search(r"^re:|[*?[]", p)]
    try:
        expression = re.compile("|".join(f"(?:{pattern})" for pattern in wild) or "(?!)")
    except re.error as error:
        raise ValueError(f"A pattern in quantization_config is faulty ({error.msg}); correct config.json.") from None
    return lambda name: name in names or bool(expression.match(name))


def _left_alone(config: dict[str, Any]) -> Rules:
    """transformers' list, in which a name may also be the end of a module's path."""
    listed = [*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())]
    names = [name.rstrip(".") for name in listed]
    ends = [f"*.{name}" for name in names if not name.startswith(("model.", "mtp.", "visual.", "re:"))]
    head = [] if config.get("lm_head") else ["lm_head"]
    return [([*names, *ends, *GATES, *head], UNQUANTISED)]


def _integers(format: Format, *, bits: Any, group: Any, symmetric: bool = False) -> Encoding:
    """A `group` of -1 or None is all of a matrix's inputs."""
    if bits != 4 or not (group is None or (type(group) is int and (group == -1 or group > 0))):
        raise _refusal(f"{format} with {bits} bits in groups of {group}")
    return Encoding(format, max(group or 0, 0), symmetric)


def _fp8(config: dict[str, Any]) -> Rules:
    blocks = config.get("weight_block_size")
    if blocks is not None and list(blocks) != [SCALE_BLOCK, SCALE_BLOCK]:
        raise _refusal(f"'fp8' with weight_block_size {blocks}")
    return [*_left_alone(config), (["*"], Encoding(Format.FP8_BLOCKS if blocks else Format.FP8_TENSOR))]


def _gptq(config: dict[str, Any]) -> Rules:
    layouts = {str(config[key]).lower() for key in ("checkpoint_format", "format") if config.get(key)} or {"gptq"}
    layouts |= {"marlin"} if config.get("is_marlin_format") else set()
    if layouts not in ({"gptq"}, {"gptq_v2"}):
        raise _refusal(f"'gptq' with the checkpoint_format {' and '.join(sorted(layouts))}")
    if config.get("rotation") or config.get("adapter"):
        raise _refusal("'gptq' with a rotation or an adapter")
    format = Format.GPTQ if layouts == {"gptq"} else Format.GPTQ_V2

    def encoding_of(own: dict[str, Any]) -> Encoding:
        own = {"group_size": 128} | config | own
        return _integers(format, bits=own.get("bits"), group=own["group_size"], symmetric=bool(own.get("sym")))

    dynamic: Rules = [
        ([f"re:{pattern[2:]}"], UNQUANTISED)
        if pattern.startswith("-:")
        else ([f"re:{pattern.removeprefix('+:')}"], encoding_of(own))
        for pattern, own in (config.get("dynamic") or {}).items()
    ]
    return [*_left_alone(config), *dynamic, (["*"], encoding_of({}))]


def _awq(config: dict[str, Any]) -> Rules:
    layouts = {str(config[key]).lower() for key in ("version", "format", "checkpoint_format") if config.get(key)}
    if others := layouts - {"gemm"}:
        raise _refusal(f"'awq' of the version {min(others)}, which is not gemm")
    if config.get("backend") == "llm-awq":
        raise _refusal("'awq' from llm-awq")
    bits = config.get("bits", config.get("w_bit"))
    group = config.get("group_size", config.get("q_group_size", 128))
    return [*_left_alone(config), (["*"], _integers(Format.AWQ, bits=bits, group=group))]


def _modelopt(config: dict[str, Any]) -> Rules:
    def encoding_of(entry: dict[str, Any]) -> Encoding:
        algorithm = str(entry.get("quant_algo")).upper()
        group = entry.get("group_size")
        format = MODELOPT_FORMATS.get(algorithm)
        if format is None or (format.group and group not in (None, format.group)):
            raise _refusal(f"'modelopt' with {algorithm}" + (f" in groups of {group}" if group else ""))
        return Encoding(format)

    rules: Rules = [(config.get("ignore") or config.get("exclude_modules") or (), UNQUANTISED)]
    if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
        return [*rules, (["*"], encoding_of(config))]
    table = {name: encoding_of(entry) for name, entry in (config.get("quantized_layers") or {}).items()}
    return rules + [([name for name in table if table[name] == one], one) for one in sorted(set(table.values()))]


def _compressed_tensors(config: dict[str, Any]) -> Rules:
    if config.get("transform_config"):
        raise _refusal("'compressed-tensors' with a transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("'compressed-tensors' with a sparsity_config that is not dense")
    named: Rules = [(config.get("ignore") or (), UNQUANTISED)]
    others: Rules = []
    for scheme in (config.get("config_groups") or {}).values():
        targets = scheme.get("targets") or ()
        encoding = _compressed_weights(scheme["weights"]) if scheme.get("weights") else UNQUANTISED
        named.append((targets, encoding))
        if "Linear" in targets:
            others.append((["*"], encoding))
    return named + others


def _compressed_weights(weights: dict[str, Any]) -> Encoding:
    bits, kind, group, strategy = (weights.get(key) for key in ("num_bits", "type", "group_size", "strategy"))
    if (bits, kind) == (4, "int") and strategy != "tensor":
        return _integers(Format.INT4, bits=bits, group=group, symmetric=weights.get("symmetric", True))
    formats: dict[tuple[Any, Any], Format] = {
        (4, Format.NVFP4.group): Format.NVFP4,
        (4, Format.MXFP4.group): Format.MXFP4,
        (8, "tensor"): Format.FP8_TENSOR,
        (8, "channel"): Format.FP8_CHANNEL,
        (8, f"block {[SCALE_BLOCK] * 2}"): Format.FP8_BLOCKS,
    }
    scaled_by = f"block {weights.get('block_structure')}" if strategy == "block" else strategy or "tensor"
    scaled_by = group if group and group > 0 else scaled_by
    if kind != "float" or (bits, scaled_by) not in formats:
        raise _refusal(f"'compressed-tensors' with {bits}-bit {kind} weights, scaled by {scaled_by}")
    return Encoding(formats[bits, scaled_by])


def _quark(config: dict[str, Any]) -> Rules:
    def encoding_of(scheme: dict[str, Any] | None) -> Encoding:
        if not (weight := (scheme or {}).get("weight")):
            return UNQUANTISED
        found = [weight.get(key) for key in ("dtype", "group_size", "scale_format")] if type(weight) is dict else []
        if found != ["fp4", Format.MXFP4.group, "e8m0"]:
            raise _refusal(f"'quark' with weights whose dtype, group_size and scale_format are {found or 'staged'}")
        return Encoding(Format.MXFP4)

    if config.get("layer_type_quant_config"):
        raise _refusal("'quark' with a layer_type_quant_config")
    schemes = [*(config.get("layer_quant_config") or {}).items(), ("*", config.get("global_quant_config"))]
    return [(config.get("exclude") or (), UNQUANTISED), *(([name], encoding_of(scheme)) for name, scheme in schemes)]


DIALECTS = {
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}
