import functools

import numpy as np
import pytest

from tests.engines import HOST_BYTES, Engine, transfer_config
from tests.oracle import write_checkpoint
from tests.small import TINY
from vllm_ironwood.specs.chip import GIB

ROOMY = {
    "data_parallel_size": 2,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_model_len": 1024,
    "block_size": 128,
    "num_gpu_blocks_override": 40,
    "additional_config": {"state_slots": 12},
}


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """As small as the family goes, since these tests take thousands of steps."""
    one_head = TINY | {"num_attention_heads": 1, "num_experts": 16}
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), **one_head, with_draft=True)


@pytest.fixture(scope="package")
def shared_engine(checkpoint):
    """Eight ranks, each running up to three requests on only three pages. Each four of them split long prompts."""
    return Engine(
        checkpoint.folder,
        data_parallel_size=8,
        prefill_context_parallel_size=4,
        prefill_hold_max_wait=1000,  # or the schedule would depend on this machine's speed
        enable_expert_parallel=True,
        max_num_seqs=3,
        max_num_batched_tokens=48,
        max_model_len=384,
        block_size=128,
        num_gpu_blocks_override=4,
        replayssm_buffer_len=5,
    )


@pytest.fixture(scope="package")
def roomy_engines(checkpoint):
    """By the number of drafts: two ranks with pages and state slots to spare. With drafts they also split prompts."""
    return functools.cache(
        lambda drafts: Engine(
            checkpoint.folder, drafts=drafts, prefill_context_parallel_size=2 if drafts else 1, **ROOMY
        )
    )


@pytest.fixture(scope="package")
def linked_engine(checkpoint):
    """Two ranks that take requests in turn, offload, and play a prefill and a decode server for each other."""
    return Engine(
        checkpoint.folder,
        drafts=3,
        data_parallel_size=2,
        max_num_batched_tokens=32,
        block_size=128,
        num_gpu_blocks_override=5,
        additional_config={"placement": "round_robin"},
        kv_offloading_size=HOST_BYTES / GIB,
        kv_transfer_config=transfer_config(),
        disable_log_stats=False,
    )


@pytest.fixture(scope="package")
def two_heads(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("two_heads"), **TINY | {"num_experts": 8}, with_draft=True)


@pytest.fixture(scope="package")
def rollout_engine(two_heads):
    """As a trainer would start it: two ranks of two devices, each with three pages, that draft and split prompts."""
    return Engine(
        two_heads.folder,
        drafts=3,
        data_parallel_size=2,
        tensor_parallel_size=2,
        prefill_context_parallel_size=2,
        max_num_seqs=3,
        max_num_batched_tokens=32,
        max_model_len=384,
        block_size=128,
        num_gpu_blocks_override=4,
        reasoning_parser="qwen3",
        logprobs_mode="processed_logprobs",
        enable_return_routed_experts=True,
    )


@pytest.fixture
def rollouts(rollout_engine):
    yield from rollout_engine.as_new()


@pytest.fixture
def linked(linked_engine):
    assert linked_engine.llm.reset_prefix_cache(reset_connector=True)
    yield from linked_engine.as_new()


@pytest.fixture
def engine(shared_engine):
    yield from shared_engine.as_new()


@pytest.fixture(params=[0, 3], ids=["no drafts", "3 drafts"])
def roomy(roomy_engines, request):
    yield from roomy_engines(request.param).as_new()


@pytest.fixture
def drafting(roomy_engines):
    yield from roomy_engines(3).as_new()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
