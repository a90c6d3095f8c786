"""Turns vLLM's configuration into our deployment and its memory plan. Serving and `ironwood compile` both come here."""

from collections.abc import Sequence
from dataclasses import replace

import jax
from vllm import envs
from vllm.config import VllmConfig

from vllm_ironwood.costs.layout import choose_layout
from vllm_ironwood.costs.memory import MemoryPlan
from vllm_ironwood.costs.precision import USUAL_PRECISION, check_precision, default_precision, why_not_usual
from vllm_ironwood.costs.sizing import TPU_ENCODER_CACHE_TOKENS, PoolFlags, plan_pools, step_tokens
from vllm_ironwood.plugin.cache.backends import GATED_DELTA, GQA, activation_dtype
from vllm_ironwood.plugin.config.features import returns_routed_experts, thinking_markers
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.config.sizes import DEFAULT_TOTAL_SEQS
from vllm_ironwood.plugin.worker.checkpoint import served_model
from vllm_ironwood.specs import CHIPS, TPU7X, Chip, Deployment, Layout, LoraSpec, ModelSpec, layouts_for, shard_of

CPU_ENCODER_CACHE_TOKENS = {"reference": 4096, "interpret": 256}
TPU_MOVE_TOKENS = 8192  # whose pages a rank copies at once
CPU_MOVE_TOKENS = 1024
DEFAULT_MAX_NUM_SEQS = 64  # vLLM's own 256 would need 49 GB of state slots on each device
INTERPRETER_MAX_NUM_SEQS = 4  # it copies every request's state several times for each call of a kernel


def choose_deployment(config: VllmConfig, devices: Sequence[jax.Device]) -> tuple[Deployment, str]:
    """Also return the reason for its layout, and for its precision if the model forced that."""
    deployment, reason = _choose_layout(config, devices)
    check_precision(deployment)
    if not Settings.of(config).precision and (forced := why_not_usual(deployment)):
        reason += f". {forced}"
    return deployment, reason


def _choose_layout(config: VllmConfig, devices: Sequence[jax.Device]) -> tuple[Deployment, str]:
    settings = Settings.of(config)
    on_tpu = devices[0].platform == "tpu"
    model = served_model(config)
    count = len(devices) if on_tpu else config.parallel_config.nnodes
    asked = settings.layout or (Layout(count) if settings.dp_attention else None)
    usual = DEFAULT_TOTAL_SEQS if on_tpu and not asked else DEFAULT_MAX_NUM_SEQS
    is_interpreted = settings.kernel_choice.kernels == "interpret"
    num_seqs = settings.sizes.max_num_seqs or (INTERPRETER_MAX_NUM_SEQS if is_interpreted else usual)
    if asked or count == 1:
        reason = "the flags ask for it" if asked else "no flag asks for more devices"
        return _deployment(config, model, devices[0], asked or Layout(1), max_num_seqs=num_seqs), reason

    plans = {}
    refusals = []
    for layout in layouts_for(model, count) or [Layout(count)]:
        try:
            deployment = _deployment(config, model, devices[0], layout, max_num_seqs=-(-num_seqs // layout.ranks))
            plans[deployment] = size_pools(config, deployment, on_tpu=on_tpu)
        except ValueError as refusal:
            refusals.append(f"No layout can serve this. Under {layout}: {refusal}")
    if not plans:
        raise ValueError(refusals[0])
    deployment, reason = choose_layout(plans, requests=num_seqs, holds=settings.sizes.holds_prefills(count))
    return deployment, f"no parallel size is above 1, and {reason}"


def _deployment(
    config: VllmConfig, model: ModelSpec, device: jax.Device, layout: Layout, *, max_num_seqs: int
) -> Deployment:
    settings = Settings.of(config)
    on_tpu = device.platform == "tpu"
    kernels = settings.kernel_choice.kernels or ("pallas" if on_tpu else "reference")
    if kernels == ("interpret" if on_tpu else "pallas"):
        right = "pallas" if on_tpu else "interpret"
        raise ValueError(f'"kernels": "{kernels}" cannot run on a {device.platform.upper()}; use "{right}".')
    usual_tokens = step_tokens(devices=layout.tp if on_tpu else 1, max_num_seqs=max_num_seqs)
    tokens = settings.sizes.max_num_batched_tokens or usual_tokens
    if settings.sizes.max_num_seqs and max_num_seqs > tokens:
        raise ValueError(
            f"{max_num_seqs} requests cannot decode in a step of {tokens}; raise --max-num-batched-tokens."
        )
    max_num_seqs = min(max_num_seqs, tokens)
    if (active := config.scheduler_config.max_num_active_seqs or 0) > max_num_seqs:
        raise ValueError(f"A rank holds {max_num_seqs} requests; lower --max-num-active-seqs from {active}.")
    move_tokens = TPU_MOVE_TOKENS if on_tpu else CPU_MOVE_TOKENS
    encoder_cache_tokens = TPU_ENCODER_CACHE_TOKENS if on_tpu else CPU_ENCODER_CACHE_TOKENS[kernels]
    lora = config.lora_config
    deployment = Deployment(
        model=model,
        chip=_chip(device.device_kind) if on_tpu else TPU7X,
        layout=layout,
        max_num_seqs=max_num_seqs,
        max_tokens=tokens,
        dtype=activation_dtype(config),
        precision=USUAL_PRECISION,
        kernels=kernels,
        split_ranks=settings.sizes.prefill_context_parallel_size,
        references=settings.kernel_choice.references,
        unchecked=settings.kernel_choice.unchecked,
        paged=GQA.get_class().layout(config, shard_of(model, layout)),
        recurrent=GATED_DELTA.get_class().layout(config, shard_of(model, layout)),
        max_logprobs=config.model_config.max_logprobs,
        bad_word_tokens=envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
        drafts=config.num_speculative_tokens,
        encoder_cache_tokens=encoder_cache_tokens if model.vision else 0,
        pages_per_move=move_tokens // config.cache_config.block_size if config.kv_transfer_config else 0,
        logprobs_mode=config.model_config.logprobs_mode,
        thinking=thinking_markers(config),
        lora=LoraSpec(slots=lora.max_loras, rank=lora.max_lora_rank) if lora else None,
        returns_routed_experts=returns_routed_experts(config, model),
    )
    return replace(deployment, precision=settings.precision or default_precision(deployment))


def size_pools(config: VllmConfig, deployment: Deployment, *, on_tpu: bool) -> MemoryPlan:
    """Raise ValueError, with the arithmetic, if the deployment does not fit."""
    cache = config.cache_config
    pages = cache.num_gpu_blocks_override
    if pages is None and cache.kv_cache_memory_bytes is not None:
        pages = cache.kv_cache_memory_bytes // deployment.paged.page_bytes
    # vLLM shortens the limit to what fits under --max-model-len -1, which is the default on a CPU.
    is_fitted = config.model_config.original_max_model_len in ((-1,) if on_tpu else (-1, None))
    flags = PoolFlags(
        longest=1 if is_fitted else config.model_config.max_model_len,
        memory_fraction=cache.resolved_gpu_memory_utilization,
        caches_prefixes=cache.enable_prefix_caching,
        state_slots=Settings.of(config).state_slots,
        pages=pages,
    )
    return plan_pools(deployment, flags, on_tpu=on_tpu)


def _chip(device_kind: str) -> Chip:
    for chip in CHIPS:
        if chip.device_kind == device_kind:
            return chip
    raise ValueError(f"vllm-ironwood has no figures for a {device_kind}; use {', '.join(c.name for c in CHIPS)}.")
