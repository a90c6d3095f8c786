"""The two attention backends. Each chooses its cache's layout, page size and type; all other code is handed the layout.

vLLM builds a backend's torch implementation and metadata only for torch layers, so these have neither.
"""

from collections.abc import Collection
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, MambaAttentionBackendEnum, register_backend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVQuantMode, MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_ironwood.costs.attention import PAGE_TOKENS, key_bytes
from vllm_ironwood.plugin.cache.pools import StateGroup
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.specs import CODECS, Deployment, ModelSpec, PagedLayout, RecurrentLayout
from vllm_ironwood.specs.paged_layout import DEFAULT_PAGE_TOKENS

GQA = AttentionBackendEnum.CUSTOM
GATED_DELTA = MambaAttentionBackendEnum.GDN_ATTN
DTYPES = ("bfloat16", "float32")
STATE_DTYPES = ("float32", "bfloat16")
FP8_NAMES = ("fp8", "fp8_e4m3")
REPLAY_LENGTHS = range(1, 33)


class GqaBackend(AttentionBackend):
    """Grouped-query attention over pages. Each rank has its own pages, and each of its devices some of the KV heads."""

    @staticmethod
    def get_name() -> str:
        return GQA.name

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)  # layer, page, head, token, dimension

    @classmethod
    def layout(cls, config: VllmConfig, model: ModelSpec) -> PagedLayout:
        cache = config.cache_config
        page_tokens = cache.block_size if cache.user_specified_block_size else DEFAULT_PAGE_TOKENS
        stored_as = dict.fromkeys(FP8_NAMES, "float8_e4m3fn") | {"auto": activation_dtype(config)}
        dtype = stored_as.get(cache.cache_dtype, cache.cache_dtype)
        with_draft = bool(config.num_speculative_tokens)
        return PagedLayout.of(model, dtype=dtype, page_tokens=page_tokens, with_draft=with_draft)

    @staticmethod
    def layer_config(layout: PagedLayout) -> KVCacheLayerConfig:
        spec = AttentionSpec(
            layout.page_tokens,
            num_kv_heads=layout.kv_heads,
            head_size=layout.head_dim,
            dtype=getattr(torch, layout.arrays(1)["pages"].dtype),
            state_content_bytes=key_bytes(layout) // layout.kv_heads,
        )
        return FullAttentionManager.layer_config(spec)


class GatedDeltaBackend(AttentionBackend):
    """Linear attention. A request holds one state slot, whatever its length."""

    @staticmethod
    def get_name() -> str:
        return GATED_DELTA.name

    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @classmethod
    def layout(cls, config: VllmConfig, model: ModelSpec) -> RecurrentLayout:
        cache = config.cache_config
        state_dtype = "float32" if cache.mamba_ssm_cache_dtype == "auto" else cache.mamba_ssm_cache_dtype
        _require("--mamba-ssm-cache-dtype", state_dtype, STATE_DTYPES)  # vLLM may have taken it from config.json
        return RecurrentLayout.of(
            model,
            state_dtype=state_dtype,
            conv_dtype=activation_dtype(config),
            replay_tokens=cache.replayssm_buffer_len,
        )

    @staticmethod
    def layer_config(deployment: Deployment, *, state_slots: int) -> KVCacheLayerConfig:
        arrays = deployment.recurrent.state_slot_arrays(1).values()
        spec = MambaSpec(
            block_size=deployment.paged.page_tokens,  # a state can be cached wherever a page ends
            shapes=tuple(array.shape[2:] for array in arrays),
            dtypes=tuple(getattr(torch, array.dtype) for array in arrays),
            mamba_type=GATED_DELTA,
        )
        return StateGroup.layer_config(spec, state_slots=state_slots, deployment=deployment)


class PackedBytes:
    """What vLLM asks about a `--kv-cache-dtype` that it does not know."""

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def register_backends() -> None:
    for name in CODECS:
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(PackedBytes)
    register_backend(GQA)(GqaBackend)
    register_backend(GATED_DELTA, is_mamba=True)(GatedDeltaBackend)


def layer_configs(deployment: Deployment, *, state_slots: int) -> dict[str, KVCacheLayerConfig]:
    """Each layer's cache, as vLLM's schedulers are to manage it."""
    model = deployment.model
    pages = GQA.get_class().layer_config(deployment.paged)
    states = GATED_DELTA.get_class().layer_config(deployment, state_slots=state_slots)
    layers = {f"layers.{layer}": pages if model.has_attention(layer) else states for layer in range(model.layers)}
    return layers | ({"mtp.layers.0": pages} if deployment.drafts else {})


def refuse_other_layouts(args: EngineArgs, refusals: Refusals) -> None:
    activations = asked_dtype(args)
    cached_as = activations if activations in DTYPES else DTYPES[0]
    choices: dict[str, tuple[Any, Collection]] = {
        "--dtype": (activations, DTYPES),
        "--block-size": (DEFAULT_PAGE_TOKENS if args.block_size is None else args.block_size, PAGE_TOKENS),
        "--kv-cache-dtype": (args.kv_cache_dtype, ("auto", cached_as, *FP8_NAMES, *CODECS)),
        "--mamba-ssm-cache-dtype": (args.mamba_ssm_cache_dtype, ("auto", *STATE_DTYPES)),
        "--mamba-cache-dtype": (args.mamba_cache_dtype, ("auto", cached_as)),
        "--replayssm-buffer-len": (args.replayssm_buffer_len, REPLAY_LENGTHS),
    }
    for flag, (value, allowed) in choices.items():
        with refusals.gathering():
            _require(flag, value, allowed)


def asked_dtype(args: EngineArgs) -> str:
    """What `activation_dtype` will be."""
    dtype = str(args.dtype).removeprefix("torch.").lower()
    return {"auto": "bfloat16", "float": "float32"}.get(dtype, dtype)


def activation_dtype(config: VllmConfig) -> str:
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    _require("--dtype", dtype, DTYPES)
    return dtype


def _require(flag: str, value: Any, choices: Collection) -> None:
    if value not in choices:
        allowed = f"{choices[0]} to {choices[-1]}" if isinstance(choices, range) else ", ".join(map(str, choices))
        raise ValueError(f"vllm-ironwood cannot use {flag} {value}; choose from {allowed}.")
