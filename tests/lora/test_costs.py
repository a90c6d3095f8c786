"""What adapters add to the 397B's memory and steps. These are projections, from shapes."""

import pytest

from tests.deployments import deployment_of
from tests.flagship import flagship_config
from tests.slices import describe_slice
from vllm_ironwood.costs.prices import Chunk, Prices, RankLoad, StepLoad
from vllm_ironwood.costs.sizing import PoolFlags, plan_pools

LORA = "--enable-lora --max-loras 8 --max-lora-rank 16"
CONTEXT = 8192
# The inputs and outputs of the 397B's projections, for one rank of one adapter. q_proj is held as two matrices, and
# each of in_proj_a and in_proj_b has the outputs of both.
DELTA_NET = (4096 + 12288) + (4096 + 8192) + 2 * (4096 + 128) + (8192 + 4096)
ATTENTION = 3 * (4096 + 8192) + 2 * (4096 + 512)
SHARED_EXPERT = 3 * (4096 + 1024) + (4096 + 1)
VALUES = 8 * 16 * (45 * DELTA_NET + 15 * ATTENTION + 60 * SHARED_EXPERT)


@pytest.fixture
def pair(tmp_path):
    """Without adapters, and with them."""
    return lambda layout: [
        deployment_of(tmp_path, flagship_config(), f"{layout} {lora}", devices=describe_slice())[0]
        for lora in ("", LORA)
    ]


def decode_bytes(deployment, requests):
    step = StepLoad(deployment.bucket_for(requests), [RankLoad(requests, requests * CONTEXT)] * deployment.ranks)
    return Prices.of(deployment).work(step).by_resource["HBM"] * deployment.chip.hbm_bytes_per_second


@pytest.mark.parametrize("layout", ["-dp 8", "-dp 2 -tp 4", "-tp 8"])
def test_a_full_decode_step_with_eight_adapters_of_rank_16_moves_at_most_a_twentieth_more(pair, layout):
    without, with_lora = (decode_bytes(own, own.max_num_seqs) for own in pair(layout))
    assert without < with_lora <= 1.05 * without


def test_every_slot_is_stored_read_and_multiplied_by_and_the_pages_give_way(pair):
    plain, adapted = pair("-dp 8")
    assert decode_bytes(adapted, 1) - decode_bytes(plain, 1) == pytest.approx(2 * VALUES)
    prefill = StepLoad(1024, [RankLoad(chunks=[Chunk(1024, 0)])] * 8)
    added_seconds = Prices.of(adapted).work(prefill).matrix - Prices.of(plain).work(prefill).matrix
    assert added_seconds * plain.chip.bf16_flops_per_second == pytest.approx(2 * 1024 * VALUES)
    before, after = (plan_pools(own, PoolFlags(CONTEXT, 0.92, state_slots=80)) for own in (plain, adapted))
    assert (before.adapter_bytes, after.adapter_bytes) == (0, 2 * VALUES)
    assert after.total_bytes == pytest.approx(before.total_bytes, abs=before.page_bytes)
    assert "GiB of adapters" in str(after) and "adapters" not in str(before)
