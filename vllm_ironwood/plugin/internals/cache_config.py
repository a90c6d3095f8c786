"""The cache's configuration: how the pages are counted, and how the schedulers learn what the worker chose."""

import logging
from dataclasses import dataclass

from vllm.config import CacheConfig, VllmConfig
from vllm.v1.core.kv_cache_config_builder import KVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheLayerConfig

from vllm_ironwood.log import logger
from vllm_ironwood.plugin.internals.checks import require, require_source
from vllm_ironwood.specs import Deployment

PAGES, STATES = range(2)  # the order of the cache groups
CAPACITY_LABELS = ("num_gpu_blocks", "kv_cache_size_tokens", "kv_cache_max_concurrency")
CAPACITY_LINE = "%s KV cache size: %s tokens, "

require(KVCacheConfigBuilder, "_get_pool_bytes_per_block")
require(CacheConfig, *CAPACITY_LABELS)
require_source("config/model.py", "self.original_max_model_len = ")
require_source("v1/core/kv_cache_utils.py", CAPACITY_LINE)


@dataclass(frozen=True, slots=True)
class WorkerParams(SingleTypeKVCacheManager.Params):
    """The worker is the first to know these, and a cache group's parameters are its only channel to the scheduler."""

    state_slots: int  # per rank, with the null slot
    deployment: Deployment

    @staticmethod
    def of(config: KVCacheConfig) -> "WorkerParams":
        return config.kv_cache_groups[STATES].manager_config.params


class TwoGroups(KVCacheConfigBuilder):
    """vLLM's pool is sized for the pages alone."""

    def get_kv_cache_groups(self, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]) -> list:
        logging.getLogger("vllm.v1.core.kv_cache_utils").addFilter(_is_not_one_ranks_capacity)
        if vllm_config.model_config.original_max_model_len is None:
            # vLLM then fits the limit to a CPU's small pool. A TPU's worker has made sure that all of it fits.
            vllm_config.model_config.original_max_model_len = -1
        states = {name: layer for name, layer in layer_configs.items() if layer.manager_cls.Params is WorkerParams}
        pages = {name: layer for name, layer in layer_configs.items() if name not in states}
        return [KVCacheGroup.from_layers(pages), KVCacheGroup.from_layers(states)]

    def get_kv_cache_config_from_groups(
        self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup], num_blocks: int
    ) -> KVCacheConfig:
        return KVCacheConfig(num_blocks=num_blocks, kv_cache_tensors=[], kv_cache_groups=kv_cache_groups)

    def _get_pool_bytes_per_block(self, vllm_config: VllmConfig, kv_cache_groups: list[KVCacheGroup]) -> int:
        return kv_cache_groups[PAGES].page_size_bytes


def _is_not_one_ranks_capacity(record: logging.LogRecord) -> bool:
    """vLLM logs its pool's capacity as the engine's. `count_every_rank` logs the line in its place."""
    return not str(record.msg).startswith(CAPACITY_LINE)


def count_every_rank(config: VllmConfig, ranks: int) -> None:
    """Once the schedulers are built, these only become labels of `vllm:cache_config_info`, which routers read."""
    cache = config.cache_config
    for name in CAPACITY_LABELS:
        if (each := getattr(cache, name)) is not None:
            setattr(cache, name, ranks * each)
    if cache.kv_cache_size_tokens is not None:
        logger.info(
            "KV cache size: %s tokens, Maximum concurrency for %s tokens per request: %.2fx (%s)",
            f"{cache.kv_cache_size_tokens:,}",
            f"{config.model_config.max_model_len:,}",
            cache.kv_cache_max_concurrency,
            f"{ranks} ranks of {cache.kv_cache_size_tokens // ranks:,} tokens" if ranks > 1 else "1 rank",
        )
