"""The start-up summary: the layout, the memory split, and every numerical shortcut in force."""

from dataclasses import replace

from vllm_ironwood.costs.dispatch import all_to_all_buckets
from vllm_ironwood.costs.memory import MemoryPlan
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.quantization import HEAD


def summarise(deployment: Deployment, memory: MemoryPlan, *, hardware: str, reason: str) -> str:
    experts, page_tokens = deployment.model.experts, deployment.paged.page_tokens
    paged, in_bf16 = deployment.paged, replace(deployment.paged, dtype="bfloat16")
    spare = memory.slots - 1 - deployment.seats
    layout = f"{deployment.layout}: {deployment.ranks} attention rank(s) on {deployment.devices} {hardware} device(s)"
    if (copies := deployment.layout.tp // deployment.model.attention.kv_heads) > 1:
        layout += f", each KV head on {copies}"
    if experts:
        layout += f", {experts.count // deployment.devices} of {experts.count} experts on each"
    if routed := all_to_all_buckets(deployment):
        layout += f", reached by all-to-all in steps of {routed[0]} tokens or more"
    lines = {
        "Layout": layout,
        "Because": reason,
        "Per rank": (
            f"{deployment.seats} requests, {(memory.pages - 1) * page_tokens:,} cached tokens in pages of "
            f"{page_tokens}, steps of {', '.join(map(str, deployment.token_buckets))} tokens"
        ),
        "Pages": f"{paged.dtype}, holding {in_bf16.page_bytes / paged.page_bytes:.3g}x the tokens of bfloat16 ones",
        "Memory per device": str(memory),
        "Weights": _weights(deployment),
        "Kernels": deployment.kernels,
        "Numerics": f"{deployment.dtype} activations; shortcuts: {'; '.join(_shortcuts(deployment)) or 'none'}",
        "Prefixes": f"cached, with {spare} spare state slots" if spare else "prefix caching is off",
        "Drafts": f"{deployment.drafts} per step, by the checkpoint's head" if deployment.drafts else "none",
        "Images, video": f"up to {deployment.picture_tokens:,} tokens each" if deployment.model.vision else "off",
    }
    return "\n".join(f"  {name + ':':19}{text}" for name, text in lines.items())


def _parts(deployment: Deployment) -> list[Deployment]:
    """The model, and its draft head if that is served."""
    return [deployment, *[replace(deployment, model=deployment.model.draft_layer)] * bool(deployment.drafts)]


def _decoded(deployment: Deployment) -> list[str]:
    return list(dict.fromkeys(module for part in _parts(deployment) for module in part.model.quantization.decoded))


def _weights(deployment: Deployment) -> str:
    quantization = deployment.model.quantization
    if not quantization.method:
        return deployment.dtype
    modules: dict[str, dict[str, None]] = {}
    for module, format in quantization.kept.items():
        modules.setdefault(format, {})[module.partition(".")[0]] = None
    modules[f"decoded to {deployment.dtype}"] = dict.fromkeys(_decoded(deployment))
    text = "; ".join(f"{format}: {', '.join(names)}" for format, names in modules.items() if names)
    if quantization.method == "fp8":
        return text
    return f"{text}. The checkpoint's activation scales, KV scales and KV format are not used: the flags decide"


def _shortcuts(deployment: Deployment) -> list[str]:
    tp = deployment.layout.tp
    forms = (
        part.form(module) for part in _parts(deployment) for module in part.model.quantization.kept if module != HEAD
    )
    rounded = {form.format for form in forms if form.takes_fp8}
    in_force = {
        "FP8 weights are rescaled per column": Format.FP8_BLOCKS in rounded,
        "4-bit experts are rounded to FP8 as they are widened": any(format.group for format in rounded),
        "activations rounded to FP8 per token": bool(rounded),
        "decoded weights are rounded to bfloat16": deployment.dtype == "bfloat16" and bool(_decoded(deployment)),
        "keys and values are cached in FP8": deployment.paged.dtype == "float8_e4m3fn",
        f"keys and values are cached as {deployment.paged.dtype}": deployment.paged.codec is not None,
        "recurrent states are stored in bfloat16": deployment.recurrent.state_dtype == "bfloat16",
        "partial sums cross devices in bfloat16": (
            deployment.dtype == "bfloat16" and (deployment.devices if deployment.model.experts else tp) > 1
        ),
    }
    return [shortcut for shortcut, applies in in_force.items() if applies]
