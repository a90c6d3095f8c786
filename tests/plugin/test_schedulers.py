"""The schedulers alone, with no devices behind them."""

import random

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request, RequestStatus

from tests.plugin.loop import Loop, build, configure, make_request, plan_alone, sample_ones
from tests.plugin.stand_ins import logprobs_of
from vllm_ironwood.costs.prices import Prices
from vllm_ironwood.plugin.internals.cache_config import PAGES
from vllm_ironwood.plugin.scheduling.prefill_budget import PrefillBudget
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler
from vllm_ironwood.plugin.scheduling.scheduler import DataParallelScheduler
from vllm_ironwood.plugin.scheduling.stats import merge_outputs
from vllm_ironwood.plugin.scheduling.steps import RankOutputs

UNCACHED = "--no-enable-prefix-caching"


def request(name, prompt_tokens, max_tokens, **options):
    return Request(name, [1] * prompt_tokens, SamplingParams(max_tokens=max_tokens), None, arrival_time=0.0, **options)


def test_each_output_keeps_its_logprobs_when_the_ranks_outputs_are_merged():
    def outputs(*packed, appended=0):
        """`packed` has the logprobs of each of the stock scheduler's outputs."""
        made = EngineCoreOutputs(outputs=[EngineCoreOutput("", [])] * (len(packed) + appended))
        if rows := [[value] for values in packed for value in values]:
            starts = np.cumsum([0, *map(len, packed)])[:-1].tolist()
            made.packed_logprobs = LogprobsLists(*[np.array(rows)] * 3, starts)
        return made

    ranks = [
        {0: outputs([], appended=1)},
        {0: outputs([1, 2], [], [3], appended=2), 1: outputs([7])},
        {1: outputs(appended=1), 2: outputs([])},
        {0: outputs([], [4, 5, 6]), 1: outputs([8], appended=1)},
    ]
    merged = merge_outputs(ranks)
    assert {client: [logprobs_of(own, i) for i in range(len(own.outputs))] for client, own in merged.items()} == {
        0: [[], [], [1, 2], [], [3], [], [], [], [4, 5, 6]],
        1: [[7], [], [8], []],
        2: [[]],
    }


def test_a_request_waits_for_a_state_slot_though_pages_and_request_indices_are_free():
    config, _, cache = configure(6, pages=50, tokens=200, flags=UNCACHED, state_slots=3)
    scheduler = build(AsyncRankScheduler, config, cache)

    def admitted():
        schedule, orders = plan_alone(scheduler)
        return [(new.req_id, new.block_ids[PAGES], orders[new.req_id].own_slot) for new in schedule.scheduled_new_reqs]

    for name in "abc":
        scheduler.add_request(request(name, 5, 5))
    assert admitted() == [("a", [1], 1), ("b", [2], 2)]
    scheduler.finish_requests("b", RequestStatus.FINISHED_ABORTED)
    assert admitted() == [("c", [2], 2)]


def test_streamed_input_fails_its_own_request_with_the_remedy():
    config, _, cache = configure(6, pages=50, tokens=200)
    scheduler = build(DataParallelScheduler, config, cache)
    scheduler.add_request(request("streamed", 5, 5, resumable=True, client_index=3))
    assert scheduler.has_requests(), "the engine would not take the step that reports it"
    (output,) = scheduler.update_from_output(scheduler.schedule(), RankOutputs.empty(8))[3].outputs
    assert (output.request_id, output.finish_reason) == ("streamed", FinishReason.ERROR)
    assert "send each prompt whole" in output.error.message
    assert not scheduler.has_requests()


def flagship_ranks(**sizes):
    """The 397B's schedulers, and a function that takes a step and returns the tokens scheduled."""
    config, deployment, cache = configure(64, tokens=1024, **sizes)
    scheduler = build(DataParallelScheduler, config, cache)

    def work(schedules):
        return RankOutputs(req_ids=[], ranks=list(map(sample_ones, scheduler.ranks, schedules.ranks)))

    return config, deployment, scheduler, Loop(scheduler, work, work_is_timed=False).step


def test_a_burst_that_shares_a_long_prefix_spreads_and_computes_it_once_on_each_rank():
    config, _, scheduler, step = flagship_ranks(pages=2000)
    for number in range(32):
        scheduler.add_request(make_request(config, str(number), [7] * 8192 + [number] * 100, 1))
    assert sorted(len(rank.requests) for rank in scheduler.ranks) == [0] * 4 + [8] * 4
    assert sum(step()[0] for _ in range(20)) == 4 * 8192 + 32 * 100
    assert not scheduler.get_num_unfinished_requests()


def test_a_decode_gets_every_step_though_it_was_admitted_behind_a_long_prefill():
    config, _, cache = configure(8, pages=99, tokens=1024)
    scheduler = build(AsyncRankScheduler, config, cache)
    for name, prompt in [("long", [1] * 8000), ("follower", [1] * 256 + [2]), ("short", [3] * 10)]:
        scheduler.add_request(make_request(config, name, prompt, 20))
    for step in range(6):
        schedule, _ = plan_alone(scheduler, spares_decodes=step > 0)
        assert {"long", "short"} <= schedule.num_scheduled_tokens.keys()
        scheduler.update_from_output(schedule, sample_ones(scheduler, schedule))


def test_with_a_threshold_a_shrunken_chunk_still_leaves_room_for_short_prompts():
    prices = Prices.of(configure(64, pages=9, tokens=1024, flags="--kv-cache-dtype fp8")[1])
    for threshold, short in [(0, 0), (512, 10)]:
        budget = PrefillBudget(prices, 1024, decode_tokens=1, spares_decodes=True, long_prefill_threshold=threshold)
        assert 0 < budget.grant("long", 512, context=200_000) < 512
        assert budget.grant("short", 10, context=0) == short


@pytest.mark.parametrize(("flag", "threshold"), [("", 200), ("--long-prefill-token-threshold-adaptive", 512)])
def test_a_shrunken_chunk_follows_the_threshold_that_vllm_applies(flag, threshold):
    config, _, cache = configure(8, pages=99, tokens=1024, flags=f"--long-prefill-token-threshold 200 {flag}")
    scheduler = build(AsyncRankScheduler, config, cache)
    for number in range(2):
        scheduler.add_request(make_request(config, str(number), [number] * 8000, 1))
    schedule, _ = plan_alone(scheduler, spares_decodes=True)
    assert schedule.num_scheduled_tokens["0"] == scheduler._budget.long_prefill_threshold == threshold


@pytest.mark.parametrize("conversations", [20, 32])
def test_a_prompts_state_outlasts_its_answer_for_a_next_turn_that_drops_the_answer(conversations):
    config, _, cache = configure(64, pages=3000, tokens=8192)
    scheduler = build(AsyncRankScheduler, config, cache)
    rng = random.Random(0)
    hits = []
    turns = {number: [] for number in range(conversations)}
    while len(hits) < 2 * conversations:
        for number, requests in turns.items():
            if not requests or requests[-1].is_finished():
                prompt = [number] * (600 + 300 * len(requests))
                requests.append(make_request(config, f"{number}-{len(requests)}", prompt, rng.randint(800, 1000)))
                scheduler.add_request(requests[-1])
        schedule, _ = plan_alone(scheduler)
        hits += [new.num_computed_tokens > 0 for new in schedule.scheduled_new_reqs if not new.req_id.endswith("-0")]
        scheduler.update_from_output(schedule, sample_ones(scheduler, schedule))
    assert sum(hits) >= 0.95 * len(hits)


def test_a_short_common_start_does_not_draw_long_prompts_to_one_rank():
    config, _, scheduler, _ = flagship_ranks(pages=2000)
    for number in range(8):
        scheduler.add_request(make_request(config, str(number), [7] * 256 + [number] * 8000, 1))
    assert [len(rank.requests) for rank in scheduler.ranks] == [1] * 8


def test_a_long_prefill_shrinks_its_chunks_only_while_another_request_decodes():
    config, deployment, scheduler, step = flagship_ranks(
        pages=1100, flags="--max-model-len 262144 --kv-cache-dtype fp8"
    )
    scheduler.add_request(make_request(config, "long", [1] * 262000, 1))
    assert {step()[0] for _ in range(200)} == {1024}
    scheduler.add_request(make_request(config, "short", [2], 10))
    chunks = [step()[0] - 1 for _ in range(9)][1:]
    prices = Prices.of(deployment)
    context = 200 * 1024
    assert prices.full_prefill_seconds(1024, context) > 4 * prices.full_decode_seconds(context)
    assert prices.full_prefill_seconds(max(chunks), context) <= 4 * prices.full_decode_seconds(context)
    assert min(chunks) >= 128
    assert [step()[0] for _ in range(5)][-1] == 1024


@pytest.mark.parametrize("context", [0, 10_000, 100_000, 262_000, 500_000])
def test_a_chunk_stays_within_four_decode_steps(context):
    prices = Prices.of(configure(64, pages=9, tokens=1024, flags="--kv-cache-dtype fp8")[1])
    tokens = prices.most_prefill_tokens(context)
    assert prices.full_prefill_seconds(tokens, context) <= 4 * prices.full_decode_seconds(context)
    assert tokens == 1024 or prices.full_prefill_seconds(tokens + 128, context) > 4 * prices.full_decode_seconds(
        context
    )
