"""The 397B's schedulers with no device, and the engine's loop around one, which keeps two steps in flight."""

import shlex
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.deployments import deploy
from tests.flagship import serve_flagship
from tests.slices import describe_slice
from vllm_ironwood.costs.memory import state_slots_with_caching
from vllm_ironwood.plugin.cache.backends import layer_configs
from vllm_ironwood.plugin.internals.cache_config import STATES, TwoGroups

RANKS = 8
MAX_MODEL_LEN = 9216


class Loop:
    """A scheduler, and what stands in for the worker."""

    def __init__(self, scheduler: Any, work: Callable[[Any], Any], *, work_is_timed: bool) -> None:
        self.scheduler = scheduler
        self.work = work
        self.work_is_timed = work_is_timed
        self.in_flight: deque = deque()

    def step(self) -> tuple[int, float]:
        """Return the tokens scheduled, and the seconds of processor time taken."""
        start = time.thread_time()
        schedule = self.scheduler.schedule()
        scheduled = time.thread_time()
        self.in_flight.append((schedule, self.work(schedule)))
        worked = time.thread_time()
        if len(self.in_flight) == 2:
            self.scheduler.update_from_output(*self.in_flight.popleft())
        seconds = time.thread_time() - start
        return schedule.total_num_scheduled_tokens, seconds if self.work_is_timed else seconds - (worked - scheduled)


def build(scheduler: type, config: VllmConfig, cache: KVCacheConfig, *, collect_stats: bool = True) -> Any:
    config.cache_config.num_gpu_blocks = cache.num_blocks
    block_size, hash_block_size = resolve_kv_cache_block_sizes(cache, config)
    settings = {"structured_output_manager": StructuredOutputManager(config), "collect_stats": collect_stats}
    return scheduler(config, cache, block_size=block_size, hash_block_size=hash_block_size, **settings)


def configure(
    max_num_seqs: int, *, pages: int, tokens: int, flags: str = "", state_slots: int = 0
) -> tuple[VllmConfig, Any, KVCacheConfig]:
    limits = f"-dp {RANKS} --max-num-seqs {max_num_seqs} --max-num-batched-tokens {tokens}"
    config = serve_flagship(shlex.split(f"{limits} --max-model-len {MAX_MODEL_LEN} {flags}"))
    deployment, _ = deploy(config, describe_slice())
    caching = config.cache_config.enable_prefix_caching
    usual = state_slots_with_caching(deployment, budget_bytes=None) if caching else max_num_seqs + 1
    groups = TwoGroups().get_kv_cache_groups(config, layer_configs(deployment, state_slots=state_slots or usual))
    return config, deployment, TwoGroups().get_kv_cache_config_from_groups(config, groups, pages)


def with_stock_states(config: VllmConfig, cache: KVCacheConfig) -> KVCacheConfig:
    """As vLLM would keep the recurrent states itself: in the pages' pool."""
    caching = config.cache_config.enable_prefix_caching
    block_size = config.cache_config.block_size if caching else MAX_MODEL_LEN
    layers = {
        name: MambaManager.layer_config(replace(spec, block_size=block_size), enable_prefix_caching=caching)
        for name, spec in cache.kv_cache_groups[STATES].kv_cache_specs.items()
    }
    cache.kv_cache_groups[STATES] = KVCacheGroup.from_layers(layers)
    cache.prefix_cache_retention_interval = config.cache_config.prefix_cache_retention_interval
    return cache


def make_request(
    config: VllmConfig, name: str, prompt: list[int], sampling: int | SamplingParams, **options: Any
) -> Request:
    """With the block hashes that the engine would give it. A number is `max_tokens`."""
    init_none_hash(sha256)
    hasher = get_request_block_hasher(config.cache_config.block_size, sha256, config.num_hash_lookahead_tokens)
    params = SamplingParams(max_tokens=sampling, ignore_eos=True) if isinstance(sampling, int) else sampling
    hasher = hasher if config.cache_config.enable_prefix_caching else None
    return Request(name, prompt, params, None, arrival_time=0.0, block_hasher=hasher, **options)


def plan_alone(rank: Any, *, spares_decodes: bool = False) -> tuple:
    """One rank's largest step, with no coordinator. Unless it spares the decodes, they get no room of their own."""
    return rank.plan(rank.budget(rank.count_decodes() if spares_decodes else 0, spares_decodes=spares_decodes))


def sample_ones(scheduler: AsyncScheduler, schedule: Any) -> ModelRunnerOutput:
    names = list(schedule.num_scheduled_tokens)
    sampled = [[] if scheduler.requests[name].is_prefill_chunk else [1] for name in names]
    return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
