"""The start-up summary: the layout, the memory split, and every numerical shortcut in force."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_ironwood.costs.dispatch import all_to_all_buckets
from vllm_ironwood.costs.memory import MemoryPlan, gib, held_bytes
from vllm_ironwood.specs import HEAD, Deployment, Format, WeightSpec, is_expert


def summarise(
    deployment: Deployment,
    memory: MemoryPlan,
    *,
    hardware: str,
    reason: str,
    holds: bool = False,
    hints: Sequence[str] = (),
) -> str:
    paged = deployment.paged
    in_bf16 = replace(paged, dtype="bfloat16")
    spare = memory.state_slots - 1 - deployment.max_num_seqs
    layout = f"{deployment.layout}: {deployment.ranks} attention rank(s) on {deployment.devices} {hardware} device(s)"
    if (copies := deployment.layout.tp // deployment.model.attention.kv_heads) > 1:
        layout += f", each KV head on {copies}"
    if experts := deployment.model.experts:
        layout += f", {experts.count // deployment.devices} of {experts.count} experts on each"
    if routed := all_to_all_buckets(deployment):
        layout += f", reached by all-to-all in steps of {routed[0]} tokens or more"
    lines = {
        "Layout": layout,
        "Because": reason,
        "Per rank": (
            f"{deployment.max_num_seqs} requests, {(memory.pages - 1) * paged.page_tokens:,} cached tokens in "
            f"pages of {paged.page_tokens}, steps of {', '.join(map(str, deployment.token_buckets))} tokens"
        ),
        "Pages": f"{paged.dtype}, holding {in_bf16.page_bytes / paged.page_bytes:.3g}x the tokens of bfloat16 ones",
        "Memory per device": str(memory),
        "Weights": _weights(deployment),
        "Kernels": str(deployment.kernel_choice),
        "Numerics": f"{deployment.dtype} activations; shortcuts: {'; '.join(_shortcuts(deployment)) or 'none'}",
        "Prefixes": f"cached, with {spare} spare state slots" if spare else "prefix caching is off",
        "Prefill hold": "on" if holds else "off",
        "Drafts": f"{deployment.drafts} per step, by the checkpoint's head" if deployment.drafts else "none",
        "Images, video": f"up to {deployment.encoder_cache_tokens:,} tokens each" if deployment.model.vision else "off",
    }
    if deployment.split_ranks > 1:
        sizes = ", ".join(map(str, deployment.split_buckets))
        lines["Long prompts"] = f"split over {deployment.split_ranks} ranks, in steps of {sizes} tokens"
    if lora := deployment.lora:
        lines["LoRA"] = f"{lora.slots} adapter(s) in a step, of rank {lora.rank} at most"
    if deployment.logprobs_mode != "raw_logprobs":
        lines["Logprobs"] = deployment.logprobs_mode
    if hints:
        lines["No effect here"] = f"{', '.join(hints)}: hints for other hardware, which change no result"
    return "\n".join(f"  {name + ':':19}{text}" for name, text in lines.items())


def _weights(deployment: Deployment) -> str:
    """The modules in each format, and what becomes of them."""
    groups: dict[str, list[WeightSpec]] = {}
    for weight in deployment.weights:
        if conversion := _conversion(weight, deployment):
            groups.setdefault(conversion, []).append(weight)
    lines = []
    for conversion, weights in groups.items():
        cost = f" ({gib(held_bytes(deployment, weights))} per device)" if "widened" in conversion else ""
        lines.append(f"{conversion}{cost}: {', '.join(dict.fromkeys(weight.module for weight in weights))}")
    text = "; ".join(lines) or deployment.dtype
    if deployment.model.quantization.method in (None, "fp8", "gptq", "awq"):
        return text
    return f"{text}. The checkpoint's activation scales and KV format are not used: the flags decide"


def _conversion(weight: WeightSpec, deployment: Deployment) -> str | None:
    """None for a weight that is never quantised."""
    form = deployment.form_of(weight)
    encodings = deployment.model.quantization.stored.get(weight.path, ())
    stored = " and ".join(sorted({encoding.format for encoding in encodings}))
    if not stored:
        return None if form.format is Format.PLAIN else f"quantised on loading to {form}"
    if stored == form.format:
        return stored
    return f"{stored}, widened to {form.dtype if form.format is Format.PLAIN else 'FP8'}"


def _shortcuts(deployment: Deployment) -> list[str]:
    quantization = deployment.model.quantization
    forms = {weight.path: deployment.form_of(weight) for weight in deployment.weights}
    stored = {path: form for path, form in forms.items() if path in quantization.stored}
    rounded = {quantization.held(path) for path, form in stored.items() if form.takes_fp8}
    is_decoded = any(form.format is Format.PLAIN and path != HEAD for path, form in stored.items())
    is_decoded |= HEAD in stored and not quantization.scales_head and not quantization.encoding(HEAD, 0).format.group
    takers = {"routed experts" if is_expert(path) else "projections" for path, form in forms.items() if form.takes_fp8}
    where = " and ".join(sorted(takers))
    scales = ", with the checkpoint's scales" if deployment.scales_pages else ""
    summing_devices = deployment.devices if deployment.model.experts else deployment.layout.tp
    in_force = {
        f"FP8 weights of the {where} are rescaled per column": Format.FP8_BLOCKS in rounded,
        "4-bit weights are rounded to FP8 as they are widened": any(one.group or one.is_integer for one in rounded),
        "matrices whose layers differ in format are rounded to FP8": Format.MIXED in rounded,
        f"activations rounded to FP8 per token for the {where}": bool(takers),
        "decoded weights are rounded to bfloat16": deployment.dtype == "bfloat16" and is_decoded,
        f"keys and values are cached in FP8{scales}": deployment.paged.dtype == "float8_e4m3fn",
        f"keys and values are cached as {deployment.paged.dtype}": deployment.paged.codec is not None,
        "recurrent states are stored in bfloat16": deployment.recurrent.state_dtype == "bfloat16",
        "partial sums cross devices in bfloat16": deployment.dtype == "bfloat16" and summing_devices > 1,
    }
    return [shortcut for shortcut, applies in in_force.items() if applies]
