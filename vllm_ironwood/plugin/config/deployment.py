"""Turns vLLM's configuration into our deployment and its memory plan. Serving and `ironwood compile` both come here."""

from collections.abc import Sequence
from dataclasses import replace

import jax
from jax.sharding import Mesh
from vllm import envs
from vllm.config import VllmConfig

from vllm_ironwood.costs.layout import choose_layout
from vllm_ironwood.costs.memory import MemoryPlan
from vllm_ironwood.costs.precision import USUAL_PRECISION, check_precision, default_precision, why_not_usual
from vllm_ironwood.costs.sizing import TPU_ENCODER_CACHE_TOKENS, PoolFlags, plan_pools, step_tokens
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.cache.backends import GATED_DELTA, GQA, activation_dtype
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.plugin.worker.checkpoint import served_model
from vllm_ironwood.specs.chip import CHIPS, TPU7X, Chip
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.layout import Layout, layouts_for
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.shards import shard_of

CPU_ENCODER_CACHE_TOKENS = {"reference": 4096, "interpret": 256}
TPU_MOVE_TOKENS, CPU_MOVE_TOKENS = 8192, 1024  # whose pages a rank copies at once


def deploy(config: VllmConfig, devices: Sequence[jax.Device]) -> tuple[Deployment, Mesh]:
    """`devices` may be real, simulated on the CPU, compile-only, or only described (`tests/slices.py`)."""
    deployment, _ = choose_deployment(config, devices)
    return deployment, mesh_for(deployment, devices)


def choose_deployment(config: VllmConfig, devices: Sequence[jax.Device]) -> tuple[Deployment, str]:
    """Also return the reason for its layout, and for its precision if the model forced that."""
    deployment, reason = _choose_layout(config, devices)
    check_precision(deployment)
    if not Settings.of(config).precision and (forced := why_not_usual(deployment)):
        reason += f". {forced}"
    return deployment, reason


def _choose_layout(config: VllmConfig, devices: Sequence[jax.Device]) -> tuple[Deployment, str]:
    settings, on_tpu = Settings.of(config), devices[0].platform == "tpu"
    model = served_model(config)
    count = len(devices) if on_tpu else config.parallel_config.nnodes
    asked = settings.layout or (Layout(count) if settings.dp_attention else None)
    max_num_seqs = settings.sizes.running_requests(
        in_total=on_tpu and not asked, interpreted=settings.kernels == "interpret"
    )
    if asked:
        return _deployment(config, model, devices[0], asked, max_num_seqs=max_num_seqs), "the flags ask for it"
    if count == 1:
        return _deployment(
            config, model, devices[0], Layout(1), max_num_seqs=max_num_seqs
        ), "no flag asks for more devices"

    plans, refusals = {}, []
    for layout in layouts_for(model, count) or [Layout(count)]:
        try:
            deployment = _deployment(config, model, devices[0], layout, max_num_seqs=-(-max_num_seqs // layout.ranks))
            plans[deployment] = size_pools(config, deployment, on_tpu=on_tpu)
        except ValueError as refusal:
            refusals.append(f"No layout can serve this. Under {layout}: {refusal}")
    if not plans:
        raise ValueError(refusals[0])
    deployment, reason = choose_layout(plans, requests=max_num_seqs)
    return deployment, f"no parallel size is above 1, and {reason}"


def _deployment(
    config: VllmConfig, model: ModelSpec, device: jax.Device, layout: Layout, *, max_num_seqs: int
) -> Deployment:
    settings, on_tpu = Settings.of(config), device.platform == "tpu"
    kernels = settings.kernels or ("pallas" if on_tpu else "reference")
    if kernels == ("interpret" if on_tpu else "pallas"):
        right = "pallas" if on_tpu else "interpret"
        raise ValueError(f'"kernels": "{kernels}" cannot run on a {device.platform.upper()}; use "{right}".')
    tokens = settings.sizes.max_num_batched_tokens or step_tokens(
        devices=layout.tp if on_tpu else 1, max_num_seqs=max_num_seqs
    )
    if settings.sizes.max_num_seqs and max_num_seqs > tokens:
        raise ValueError(
            f"{max_num_seqs} requests cannot decode in a step of {tokens}; raise --max-num-batched-tokens."
        )
    if (active := config.scheduler_config.max_num_active_seqs or 0) > min(max_num_seqs, tokens):
        raise ValueError(
            f"A rank holds {min(max_num_seqs, tokens)} requests; lower --max-num-active-seqs from {active}."
        )
    move_tokens = bool(config.kv_transfer_config) * (TPU_MOVE_TOKENS if on_tpu else CPU_MOVE_TOKENS)
    deployment = Deployment(
        model=model,
        chip=_chip(device.device_kind) if on_tpu else TPU7X,
        layout=layout,
        max_num_seqs=min(max_num_seqs, tokens),
        max_tokens=tokens,
        dtype=activation_dtype(config),
        precision=USUAL_PRECISION,
        kernels=kernels,
        references=settings.kernel_choice.references,
        unchecked=settings.kernel_choice.unchecked,
        paged=GQA.get_class().layout(config, shard_of(model, layout)),
        recurrent=GATED_DELTA.get_class().layout(config, shard_of(model, layout)),
        max_logprobs=config.model_config.max_logprobs,
        bad_word_tokens=envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
        drafts=config.num_speculative_tokens,
        encoder_cache_tokens=bool(model.vision)
        * (TPU_ENCODER_CACHE_TOKENS if on_tpu else CPU_ENCODER_CACHE_TOKENS[kernels]),
        pages_per_move=move_tokens // config.cache_config.block_size,
    )
    return replace(deployment, precision=settings.precision or default_precision(deployment))


def size_pools(config: VllmConfig, deployment: Deployment, *, on_tpu: bool) -> MemoryPlan:
    """Raise ValueError, with the arithmetic, if the deployment does not fit."""
    cache, pages = config.cache_config, config.cache_config.num_gpu_blocks_override
    if pages is None and cache.kv_cache_memory_bytes is not None:
        pages = cache.kv_cache_memory_bytes // deployment.paged.page_bytes
    flags = PoolFlags(
        # With --max-model-len -1, vLLM shortens the limit to what fits.
        longest=1 if config.model_config.original_max_model_len == -1 else config.model_config.max_model_len,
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
