"""What we rely on in vLLM, so that an upgrade fails here first."""

import inspect

import pytest
from vllm import LLM, EngineArgs, SamplingParams
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.worker.gpu_worker import Worker

from vllm_ironwood.plugin.cache.pools import StateGroup
from vllm_ironwood.plugin.config.quantization import LoadedByUs
from vllm_ironwood.plugin.internals.cache_config import TwoGroups
from vllm_ironwood.plugin.internals.cache_manager import PagesAndStates
from vllm_ironwood.plugin.internals.decode_fast_path import FastAsyncScheduler
from vllm_ironwood.plugin.internals.scheduler import HookedScheduler
from vllm_ironwood.plugin.platform import IronwoodPlatform
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler, RankScheduler
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.steps import PendingOutputs
from vllm_ironwood.plugin.transfer.connector import IronwoodConnector
from vllm_ironwood.plugin.transfer.metrics import Prometheus
from vllm_ironwood.plugin.worker.profiler import JaxProfiler
from vllm_ironwood.plugin.worker.worker import IronwoodWorker
from vllm_ironwood.state_cache import request

# vLLM looks for `device_count` in torch, and declares `request_finished_all_groups` in a mixin.
OUR_OWN = """
    _choose_rank get_rank_sizes
    _fail _take_failures _owner _move_caches plan expected_hit long_prefill_threshold allocate device_count
    attach look_up _never_called request_finished_all_groups _check_kernels is_held record_page_events
    lacks_adapter _skip _check_sleep _fail_unservable
    choose_hit chunk_tokens must_wait next_prefills more_tokens count_decodes budget demand _tokens_to_next_stop
"""


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (IronwoodWorker, Worker),  # vLLM calls some of a worker's methods by name, without declaring them
        (DataParallelScheduler, Scheduler),
        *((ours, ours.__base__) for ours in (IronwoodPlatform, TwoGroups, StateGroup, JaxProfiler)),
        (LoadedByUs, LoadedByUs.__base__),
        *((ours, ours.__base__) for ours in (PendingOutputs, FastAsyncScheduler, AsyncRankScheduler)),
        (RankScheduler, Scheduler),
        (HookedScheduler, Scheduler),
        (PagesAndStates, KVCacheManager),
        (IronwoodConnector, IronwoodConnector.__mro__[1]),
        (Prometheus, Prometheus.__base__),
    ],
)
def test_each_of_our_methods_overrides_one_of_vllms_with_the_same_parameters(ours, theirs):
    assert not inspect.isabstract(RankScheduler if ours is HookedScheduler else ours)
    methods = [name for name in vars(ours) if inspect.isroutine(getattr(ours, name)) and not name.startswith("__")]
    for name in set(methods) - set(OUR_OWN.split()):
        own, stock = (inspect.signature(getattr(cls, name)).parameters for cls in (ours, theirs))
        positional = [key for key, value in own.items() if value.kind == value.POSITIONAL_OR_KEYWORD]
        assert positional == list(stock)[: len(positional)], name
        assert {key for key, value in own.items() if value.kind == value.KEYWORD_ONLY} <= set(stock), name


def test_a_request_has_the_counts_that_we_read_and_advance():
    names = """
        num_in_flight_tokens num_output_placeholders num_output_placeholder_steps num_stale_output_tokens events
        is_prefill_chunk shared_prefix_boundary block_hashes structured_output_request trace_headers client_index
        kv_transfer_params skip_reading_external_kv abort_immediately cache_salt
    """
    assert {*names.split(), *inspect.get_annotations(request.Request)} <= set(
        dir(Request("", [1], SamplingParams(), None))
    )


def test_the_scheduler_follows_what_we_set_for_loads():
    schedule = inspect.getsource(Scheduler.schedule)
    steps = ["_get_local_prefix_cache_hit", "self._spec_decode_step_blocks", "update_state_after_alloc"]
    steps.append("record_prefix_cache_stats")
    assert sorted(steps, key=schedule.index) == steps
    assert "self.defer_block_free" in inspect.getsource(Scheduler._request_blocks_can_be_freed)
    assert {"_holds_kv_blocks", "_unreserve_parked"} <= set(dir(Scheduler))


def test_the_pool_of_pages_takes_our_arguments():
    for name, count in {"touch": 1, "free_blocks": 1, "get_cached_block": 2}.items():
        inspect.signature(getattr(BlockPool, name)).bind(*[None] * (1 + count))


def test_the_hooks_that_look_at_their_caller_are_called_from_where_they_expect():
    assert "current_platform.pre_register_and_update()" in inspect.getsource(EngineArgs.create_engine_config)
    assert "headless" in inspect.signature(EngineArgs.create_engine_config).parameters
    assert "current_platform.is_tpu()" in inspect.getsource(LLM.__init__)
    assert "current_platform.is_cpu()" in inspect.getsource(cleanup_dist_env_and_memory)
    assert LLM.__module__ == "vllm.entrypoints.llm"
