"""Which layout the flags, or their absence, come to."""

import shlex

import pytest

from tests.deployments import config_folder
from tests.flagship import flagship_config
from tests.oracle import DENSE
from tests.slices import describe_slice
from vllm_ironwood.costs.dispatch import all_to_all_buckets
from vllm_ironwood.costs.layout import choose_layout
from vllm_ironwood.costs.memory import requests_that_fit
from vllm_ironwood.plugin.config.command_line import serve_config
from vllm_ironwood.plugin.config.deployment import choose_deployment, size_pools
from vllm_ironwood.specs.layout import Layout

DENSE_27B = flagship_config(fp8=False) | DENSE | {"hidden_size": 5120, "intermediate_size": 17408}
DENSE_27B |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
RANKS_OF = (
    """--additional-config '{"sharding": {"sharding_strategy": {"enable_dp_attention": true, "attn_dp_size": %d}}}'"""
)


@pytest.fixture
def plan(tmp_path):
    def plan(flags="", *, config=None, topology="tpu7x:2x2x1"):
        served = serve_config(config_folder(tmp_path, config or flagship_config()), shlex.split(flags))
        deployment, reason = choose_deployment(served, describe_slice(topology))
        return deployment, size_pools(served, deployment, on_tpu=True), reason

    return plan


@pytest.mark.parametrize(
    ("flags", "layout", "kv_heads"),
    [
        ("-tp 8", Layout(1, 8), 1),
        ("-dp 2 -tp 4", Layout(2, 4), 1),
        ("-tp 8 " + RANKS_OF % 4, Layout(4, 2), 1),
        ("-dp 8", Layout(8), 2),
        ("--additional-config.sharding.sharding_strategy.enable_dp_attention true", Layout(8), 2),
    ],
)
def test_the_flags_give_the_layout_and_the_limits_are_per_rank(plan, flags, layout, kv_heads):
    deployment, _, _ = plan(f"{flags} --max-num-seqs 24")
    assert (deployment.layout, deployment.max_num_seqs, deployment.max_tokens) == (layout, 24, 1024 * layout.tp)
    assert (deployment.paged.kv_heads, deployment.recurrent.value_heads) == (kv_heads, 64 // layout.tp)


@pytest.mark.parametrize(("requests", "layout"), [(8, Layout(1, 8)), (64, Layout(1, 8)), (512, Layout(8))])
@pytest.mark.parametrize("pages", ["auto", "fp8"])
def test_with_no_parallel_flag_the_choice_flips_as_the_published_figures_do(plan, requests, layout, pages):
    deployment, _, reason = plan(f"--max-num-seqs {requests} --kv-cache-dtype {pages}")
    assert (deployment.layout, deployment.total_seqs) == (layout, requests)
    assert f"for {requests} requests" in reason and "projected" in reason


def test_the_hold_makes_many_ranks_the_better_choice_at_fewer_requests(plan):
    flags = "-dp 8 --max-num-seqs 24", "-tp 8 --max-num-seqs 192"
    plans = dict(plan(f"{sizes} --kv-cache-dtype fp8")[:2] for sizes in flags)
    chosen = [choose_layout(plans, requests=192, holds=holds)[0].layout for holds in (False, True)]
    assert chosen == [Layout(1, 8), Layout(8)]


def test_a_layout_that_does_not_fit_is_not_chosen(plan):
    """A device of a v6e has no room for the whole of this model."""
    assert plan(config=DENSE_27B, topology="v6e:2x4")[0].layout.tp > 1
    with pytest.raises(ValueError, match=r"No layout can serve this. Under DP 8 x TP 1: .* does not fit"):
        plan(config=flagship_config(fp8=False))


def test_repeated_kv_heads_leave_room_for_fewer_requests(plan):
    whole, split = (plan(f"{flags} --kv-cache-dtype fp8")[:2] for flags in ("-dp 8", "-tp 8 --max-num-seqs 512"))
    assert 8 * split[1].page_bytes == 4 * whole[1].page_bytes
    assert requests_that_fit(*split, tokens=9216) < requests_that_fit(*whole, tokens=9216) / 2


@pytest.mark.parametrize(("topology", "buckets"), [("2x2x1", []), ("2x2x2", []), ("2x4x4", [256, 1024])])
def test_only_the_larger_steps_of_a_large_slice_go_by_all_to_all(plan, topology, buckets):
    devices = len(describe_slice(f"tpu7x:{topology}"))
    assert all_to_all_buckets(plan(f"-dp {devices}", topology=f"tpu7x:{topology}")[0]) == buckets
    reference, _, _ = plan(f"-dp {devices} --additional-config.kernels reference", topology=f"tpu7x:{topology}")
    assert all_to_all_buckets(reference) == []


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("-tp 16", DENSE_27B, "Cannot split 24 attention heads over 16 devices; use -dp 16 -tp 1 or .* -dp 2 -tp 8\\."),
        ("-tp 6", DENSE_27B, "Cannot split or repeat 4 KV heads over 6 devices; use -dp 6 -tp 1 or -dp 3 -tp 2\\."),
        ("-tp 3", None, "Cannot split 512 experts over 3 devices; use a number of devices that divides 512"),
        ("-tp 8 " + RANKS_OF % 3, None, "a divisor of --tensor-parallel-size, which is 8"),
        ("-tp 0", None, "use 1 or more"),
        ("-dp 8 --max-num-seqs 64 --max-num-batched-tokens 32", None, "raise --max-num-batched-tokens"),
        ("--max-num-seqs 512 --max-num-batched-tokens 32", None, "raise --max-num-batched-tokens"),
        ("--node-rank 1", None, "needs --nnodes"),
        ("--nnodes 2 --node-rank 1", None, "pass --headless on all the others"),
        ("--nnodes 2 --distributed-executor-backend ray", None, "hosts joined by --nnodes"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_can(plan, flags, config, message):
    with pytest.raises(ValueError, match=message):
        plan(flags, config=config)
