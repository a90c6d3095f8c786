"""Times the host's share of a decode step, with the device work left out, beside vLLM's stock scheduler.

    VLLM_PLUGINS=ironwood python -m benchmarks.host [REQUESTS ...]

Ours is the scheduler of 8 ranks, the plan, the packed batch and the outputs. The stock side is one `AsyncScheduler`
with one pool, and is charged only for `schedule` and `update_from_output`. Both keep two steps in flight.
"""

import dataclasses
import gc
import itertools
import random
import shlex
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from tabulate import tabulate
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

from benchmarks.flagship import serve_flagship
from vllm_ironwood.costs.memory import state_slots_with_caching
from vllm_ironwood.plugin.cache.backends import layer_configs
from vllm_ironwood.plugin.cache.pools import STATES, TwoPools
from vllm_ironwood.plugin.config.deployment import deploy
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import PendingOutputs, plan_of
from vllm_ironwood.runner.host.packing import pack
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.host.results import PendingResult
from vllm_ironwood.runner.plan import NOT_SAMPLED
from vllm_ironwood.specs.slice import describe_slice

RANKS = 8
REQUEST_COUNTS = (512, 1280, 5120)
PROMPT_TOKENS = range(768, 1024)  # so that requests enter new pages in different steps
PREFILL_STEPS = 100
TIMED_STEPS = 64
MAX_MODEL_LEN = 9216


class Loop:
    """A scheduler, and what stands in for the worker."""

    def __init__(self, scheduler: Any, work: Callable[[Any], Any], *, work_is_timed: bool) -> None:
        self.scheduler, self.work, self.work_is_timed = scheduler, work, work_is_timed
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


def build(scheduler: type, config: VllmConfig, cache: KVCacheConfig) -> Any:
    config.cache_config.num_gpu_blocks = cache.num_blocks
    block_size, hash_block_size = resolve_kv_cache_block_sizes(cache, config)
    settings = {"structured_output_manager": StructuredOutputManager(config), "collect_stats": True}
    return scheduler(config, cache, block_size=block_size, hash_block_size=hash_block_size, **settings)


def configure(max_num_seqs: int, *, pages: int, tokens: int, flags: str = "") -> tuple[VllmConfig, Any, KVCacheConfig]:
    limits = f"-dp {RANKS} --max-num-seqs {max_num_seqs} --max-num-batched-tokens {tokens}"
    config = serve_flagship(shlex.split(f"{limits} --max-model-len {MAX_MODEL_LEN} {flags}"))
    deployment, _ = deploy(config, describe_slice())
    caching = config.cache_config.enable_prefix_caching
    slots = state_slots_with_caching(deployment, budget_bytes=None) if caching else max_num_seqs + 1
    groups = TwoPools().get_kv_cache_groups(config, layer_configs(deployment, slots=slots))
    return config, deployment, TwoPools().get_kv_cache_config_from_groups(config, groups, pages)


def make_request(config: VllmConfig, name: str, prompt: list[int], max_tokens: int, **options: Any) -> Request:
    """With the block hashes that the engine would give it."""
    init_none_hash(sha256)
    hasher = get_request_block_hasher(config.cache_config.block_size, sha256, config.num_hash_lookahead_tokens)
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    hasher = hasher if config.cache_config.enable_prefix_caching else None
    return Request(name, prompt, params, None, arrival_time=0.0, block_hasher=hasher, **options)


def ours(requests: int, flags: str) -> tuple[VllmConfig, Loop]:
    max_num_seqs = requests // RANKS
    config, deployment, cache = configure(max_num_seqs, pages=8 * max_num_seqs, tokens=16 * max_num_seqs, flags=flags)
    table, seeds = RequestTable(deployment), random.Random(0)

    def work(schedules: Any) -> Any:
        plan = plan_of(schedules, seeds, page_tokens=deployment.paged.page_tokens)
        for request in plan.admitted:
            table.admit(request)
        table.order_snapshots(plan.snapshots)
        step = pack(table, plan)
        tokens = np.where(step.batch.samples, 1, NOT_SAMPLED)
        return PendingOutputs(schedules, PendingResult(step, np.zeros_like(tokens), [tokens], [], {})).get_output()

    return config, Loop(build(DataParallelScheduler, config, cache), work, work_is_timed=True)


def stock(requests: int, flags: str) -> tuple[VllmConfig, Loop]:
    config, _, cache = configure(requests, pages=12 * requests, tokens=16 * requests, flags=flags)
    caching, states = config.cache_config.enable_prefix_caching, cache.kv_cache_groups[STATES].kv_cache_specs
    block_size = config.cache_config.block_size if caching else MAX_MODEL_LEN
    layers = {
        name: MambaManager.layer_config(dataclasses.replace(spec, block_size=block_size), enable_prefix_caching=caching)
        for name, spec in states.items()
    }
    cache.kv_cache_groups[STATES] = KVCacheGroup.from_layers(layers)
    cache.prefix_cache_retention_interval = config.cache_config.prefix_cache_retention_interval
    scheduler = build(AsyncScheduler, config, cache)
    return config, Loop(scheduler, lambda schedule: sample_ones(scheduler, schedule), work_is_timed=False)


def sample_ones(scheduler: AsyncScheduler, schedule: Any) -> ModelRunnerOutput:
    names = list(schedule.num_scheduled_tokens)
    sampled = [[] if scheduler.requests[name].is_prefill_chunk else [1] for name in names]
    return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)


def decode_milliseconds(requests: int, flags: str) -> list[float]:
    """The median step of each side. They take turns, so that both meet the same machine."""
    loops = []
    for config, loop in (stock(requests, flags), ours(requests, flags)):
        loops.append(loop)
        lengths = random.Random(0)
        for number in range(requests):
            loop.scheduler.add_request(
                make_request(config, str(number), [number] * lengths.choice(PROMPT_TOKENS), 1024)
            )
        for _ in range(PREFILL_STEPS):
            loop.step()
    gc.freeze()  # as the engine does
    steps = [[loop.step() for loop in loops] for _ in range(TIMED_STEPS)]
    assert {tokens for pair in steps for tokens, _ in pair} == {requests}
    return [1e3 * statistics.median(seconds for _, seconds in side) for side in zip(*steps, strict=True)]


def main() -> None:
    rows = []
    for caching, requests in itertools.product(("on", "off"), map(int, sys.argv[1:] or REQUEST_COUNTS)):
        stock_ms, ours_ms = decode_milliseconds(requests, "--no-enable-prefix-caching" * (caching == "off"))
        rows.append((caching, requests, stock_ms, ours_ms, ours_ms / stock_ms, 1e3 * ours_ms / requests))
    print(
        tabulate(
            rows, ("caching", "requests", "stock, ms", "ours, ms", "ratio", "ours per request, us"), floatfmt=".2f"
        )
    )


if __name__ == "__main__":
    main()
