"""--enable-return-routed-experts gives the routing of every token that was an input, however it was computed."""

import itertools

import numpy as np
import pytest

from tests.engines import Engine, greedy, tokens, with_told_drafts


def assert_routed(checkpoint, output, *, start=0):
    for answer in output.outputs:
        inputs = [*output.prompt_token_ids, *answer.token_ids[:-1]]
        assert (answer.routed_experts.shape, answer.routed_experts.dtype) == ((len(inputs) - start, 2, 2), np.uint8)
        checkpoint.assert_routed(inputs, answer.routed_experts)


def test_chunks_and_slices_on_other_ranks_are_put_together(rollouts, two_heads, rng):
    with rollouts.counting_steps() as steps:
        outputs = rollouts.generate((tokens(rng, 200), greedy(5)), (tokens(rng, 1), greedy(1)))
    assert steps["split"]
    for output in outputs:
        assert_routed(two_heads, output)


@pytest.mark.parametrize("start", [0, 100, 135, 154])
def test_a_cache_hit_returns_the_routing_of_a_prompt_and_an_answer_that_it_skipped(rollouts, two_heads, rng, start):
    (first,) = rollouts.generate((tokens(rng, 120), greedy(34)))
    prompt = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    (output,) = rollouts.generate((prompt, greedy(1, routed_experts_prompt_start=start)))
    assert output.num_cached_tokens == 128
    assert_routed(two_heads, output, start=start)


def test_each_of_n_answers_has_its_own(rollouts, two_heads, rng):
    assert_routed(two_heads, *rollouts.generate((tokens(rng, 140), greedy(4, n=3, temperature=1.0))))


@pytest.mark.parametrize("max_tokens", range(11, 15))
def test_rejected_drafts_and_accepted_ones_past_the_end_are_left_out(rollouts, two_heads, rng, max_tokens):
    prompt = tokens(rng, 122)
    answer = rollouts.generate((prompt, greedy(20)))[0].outputs[0].token_ids
    output, advances = with_told_drafts(rollouts, prompt, greedy(max_tokens), answer, itertools.cycle([2, 0, 3, 1, 3]))
    assert advances[:4].tolist() == [3, 1, 4, 2]
    assert_routed(two_heads, output)


def test_a_stop_string_cuts_the_routing_with_the_text(rollouts, two_heads, rng):
    prompt = tokens(rng, 5)
    params = greedy(12, allowed_token_ids=[64], stop=["aaa"])
    output, _ = with_told_drafts(rollouts, prompt, params, [64] * 12, itertools.repeat(3))
    assert output.outputs[0].finish_reason == "stop"
    assert_routed(two_heads, output)


def test_preempted_requests_get_each_token_once_while_pages_change_hands(rollouts, two_heads, rng):
    shared = tokens(rng, 128)
    prompts = [shared[: rng.choice([0, 128])] + tokens(rng, rng.integers(112, 124)) for _ in range(10)]
    with rollouts.seeing_requests() as seen:
        outputs = rollouts.generate(*((prompt, greedy(20)) for prompt in prompts))
    assert sum(request.num_preemptions > 0 for request in seen) >= 2
    for output in outputs:
        assert_routed(two_heads, output)


def test_a_pause_that_clears_the_caches_loses_no_routing(rollouts, two_heads, rng):
    request_id = rollouts.add(tokens(rng, 5), greedy(12))
    for _ in range(4):
        rollouts.step()
    rollouts.core.pause_scheduler(mode="keep")
    rollouts.core.resume_scheduler()
    rollouts.drain()
    assert_routed(two_heads, rollouts.finished[request_id])


def test_a_start_without_the_flag_fails_its_request_alone(engine, rng):
    refused, other = engine.generate(([1, 2], greedy(2, routed_experts_prompt_start=1)), ([1, 2], greedy(2)))
    assert (refused.outputs[0].finish_reason, other.outputs[0].finish_reason) == ("error", "length")
    assert other.outputs[0].routed_experts is None


def test_offloading_is_refused_with_it(two_heads):
    with pytest.raises(ValueError, match="carry no routing"):
        Engine(two_heads.folder, enable_return_routed_experts=True, kv_offloading_size=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [{"tensor_parallel_size": 2}, {"data_parallel_size": 8, "async_scheduling": False}])
def test_other_layouts_and_schedules_without_drafts(two_heads, rng, flags):
    engine = Engine(two_heads.folder, enable_return_routed_experts=True, **flags)
    for output in engine.generate(*((tokens(rng, length), greedy(6)) for length in (1, 17, 40))):
        assert_routed(two_heads, output)
