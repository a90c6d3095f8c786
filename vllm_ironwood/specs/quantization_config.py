"""Reads a `quantization_config`, in the dialect of the tool that wrote it."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vllm_ironwood.specs.formats import SCALE_BLOCK, Format

FormatOf = Callable[[Sequence[str]], Format]  # of a module, given each spelling of its path
Rules = list[tuple[Iterable[str], Format]]  # a module has the format of the first rule with a pattern that fits it

REMEDY = (
    "use a checkpoint in BF16, fp8 (128 x 128 blocks), modelopt (NVFP4, per-tensor FP8 or a mix of them), "
    "compressed-tensors (NVFP4 or MXFP4) or quark (MXFP4)"
)
MODELOPT_NAMES = ("modelopt", "modelopt_fp4", "modelopt_mixed")  # vLLM's, for one method
MODELOPT_FORMATS = {"NVFP4": Format.NVFP4, "W4A16_NVFP4": Format.NVFP4, "FP8": Format.FP8_TENSOR}


def read_config(config: dict[str, Any]) -> tuple[str, FormatOf]:
    """Return the method and its formats, or raise ValueError."""
    method = check_quantization(config.get("quant_method") or config.get("producer", {}).get("name", "unnamed"))
    rules = [(_matcher(patterns), format) for patterns, format in DIALECTS[method](config)]

    def format_of(paths: Sequence[str]) -> Format:
        # What is said of a module holds for all inside it. But llm-compressor "ignores" parents of what it quantises.
        inherits = method != "compressed-tensors"
        names = [path.rsplit(".", depth)[0] for path in paths for depth in range(inherits * path.count(".") + 1)]
        return next((format for fits, format in rules if any(map(fits, names))), Format.PLAIN)

    return method, format_of


def check_quantization(name: str) -> str:
    """Return the method of this name."""
    method = "modelopt" if name in MODELOPT_NAMES else name
    if method not in DIALECTS:
        raise _refusal(repr(name))
    return method


def _refusal(what: str) -> ValueError:
    return ValueError(f"Cannot load the quantisation {what}; {REMEDY}.")


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A pattern is a name, a shell's wildcard, or `re:` and a regular expression. There may be thousands of names."""
    names = set(patterns)
    wild = [p[3:] if p.startswith("re:") else fnmatch.translate(p) for p in names if re.search(r"^re:|[*?[]", p)]
    try:
        expression = re.compile("|".join(f"(?:{pattern})" for pattern in wild) or "(?!)")
    except re.error as error:
        raise ValueError(f"A pattern in quantization_config is faulty ({error.msg}); correct config.json.") from None
    return lambda name: name in names or bool(expression.match(name))


def _fp8(config: dict[str, Any]) -> Rules:
    blocks, scheme = config.get("weight_block_size"), config.get("activation_scheme", "dynamic")
    if blocks != [SCALE_BLOCK, SCALE_BLOCK] or scheme != "dynamic":
        raise _refusal(f"'fp8' with weight_block_size {blocks} and {scheme} activation scales")
    return [(["lm_head", "*.in_proj_[ab]"], Format.PLAIN), (["*"], Format.FP8_BLOCKS)]


def _modelopt(config: dict[str, Any]) -> Rules:
    config = config.get("quantization", config)  # as hf_quant_config.json has it

    def format_of(entry: dict[str, Any]) -> Format:
        algorithm, group = str(entry.get("quant_algo")).upper(), entry.get("group_size")
        format = MODELOPT_FORMATS.get(algorithm)
        if format is None or (format.group and group not in (None, format.group)):
            raise _refusal(f"'modelopt' with {algorithm}" + (f" in groups of {group}" if group else ""))
        return format

    rules: Rules = [(config.get("ignore") or config.get("exclude_modules") or (), Format.PLAIN)]
    if str(config.get("quant_algo")).upper() != "MIXED_PRECISION":
        return [*rules, (["*"], format_of(config))]
    formats = {name: format_of(entry) for name, entry in (config.get("quantized_layers") or {}).items()}
    return rules + [([name for name in formats if formats[name] is format], format) for format in Format]


def _compressed_tensors(config: dict[str, Any]) -> Rules:
    if extras := [key for key in ("transform_config", "sparsity_config") if config.get(key)]:
        raise _refusal(f"'compressed-tensors' with a {extras[0]}")
    named: Rules = [(config.get("ignore") or (), Format.PLAIN)]
    others: Rules = []
    for scheme in (config.get("config_groups") or {}).values():
        weights, targets = scheme.get("weights") or {}, scheme.get("targets") or ()
        bits, kind, group = (weights.get(key) for key in ("num_bits", "type", "group_size"))
        format = {Format.NVFP4.group: Format.NVFP4, Format.MXFP4.group: Format.MXFP4}.get(group or 0)
        if (bits, kind) != (4, "float") or format is None:
            raise _refusal(f"'compressed-tensors' with {bits}-bit {kind} weights and group_size {group}")
        named.append((targets, format))
        others.append((["*"] * ("Linear" in targets), format))
    return named + others


def _quark(config: dict[str, Any]) -> Rules:
    def format_of(scheme: dict[str, Any] | None) -> Format:
        if not (weight := (scheme or {}).get("weight")):
            return Format.PLAIN
        found = [weight.get(key) for key in ("dtype", "group_size", "scale_format")] if type(weight) is dict else []
        if found != ["fp4", Format.MXFP4.group, "e8m0"]:
            raise _refusal(f"'quark' with weights whose dtype, group_size and scale_format are {found or 'staged'}")
        return Format.MXFP4

    if config.get("layer_type_quant_config"):
        raise _refusal("'quark' with a layer_type_quant_config")
    schemes = [*(config.get("layer_quant_config") or {}).items(), ("*", config.get("global_quant_config"))]
    return [(config.get("exclude") or (), Format.PLAIN), *(([name], format_of(scheme)) for name, scheme in schemes)]


DIALECTS = {"fp8": _fp8, "modelopt": _modelopt, "compressed-tensors": _compressed_tensors, "quark": _quark}
