"""A request's answer does not depend on what else the engine is doing, or has done."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from vllm import SamplingParams

from tests.engines import assert_right, chosen_logprobs, compilations, greedy, tokens
from tests.oracle import FLOAT32_LIMIT


def test_prompts_around_every_boundary_match_transformers(engine, checkpoint, rng):
    lengths = (1, 2, 3, 4, 5, 15, 16, 17, 47, 48, 49, 127, 128, 129, 257)
    assert_right(checkpoint, engine.generate(*((tokens(rng, length), greedy(7)) for length in lengths)))


def test_a_one_token_prompt_ignores_what_its_state_slot_and_request_index_held(engine, checkpoint, rng):
    engine.generate(*((tokens(rng, 9), greedy(8)) for _ in range(24)))
    assert_right(checkpoint, engine.generate(*((tokens(rng, 1), greedy(3)) for _ in range(24))))


def test_requests_that_end_one_by_one_leave_the_others_right(engine, checkpoint, rng):
    outputs = engine.generate(*((tokens(rng, 5), greedy(1 + number % 8)) for number in range(40)))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [1 + number % 8 for number in range(40)]
    assert_right(checkpoint, outputs)


def test_a_request_that_sits_out_steps_goes_on_where_it_was(engine, checkpoint, rng):
    skipped, other = (engine.add(tokens(rng, 5), greedy(12)) for _ in range(2))
    for _ in range(4):
        engine.step()
    (request,) = engine.ranks[0].running
    request.next_decode_eligible_step = engine.ranks[0].current_step + 6
    while other not in engine.finished:
        engine.step()
    assert skipped not in engine.finished
    engine.drain()
    assert_right(checkpoint, engine.finished.values())


def test_an_abort_in_mid_prefill_frees_everything(engine, checkpoint, rng):
    aborted = engine.add(tokens(rng, 300), greedy(4))
    engine.step()
    assert 0 < engine.runner.table.prefilled[[*engine.runner.table.req_idx_of.values()]] < 300
    engine.llm.abort_request([aborted])
    engine.drain()
    engine.assert_nothing_is_held()
    assert_right(checkpoint, engine.generate((tokens(rng, 2), greedy(4))))


def test_a_pause_that_clears_the_caches_resumes_with_right_answers(engine, checkpoint, rng):
    for _ in range(3):
        engine.add(tokens(rng, 5), greedy(12))
    for _ in range(4):
        engine.step()
    engine.core.pause_scheduler(mode="keep")
    assert all(rank.get_request_counts()[0] == 0 for rank in engine.ranks)
    engine.core.resume_scheduler()
    engine.drain()
    assert [len(output.outputs[0].token_ids) for output in engine.finished.values()] == [12] * 3
    assert_right(checkpoint, engine.finished.values())


def test_idle_ranks_caches_do_not_change_by_a_bit(engine, rng):
    def bits_by_rank():
        return [np.array(array).view(np.uint8).reshape(8, -1) for array in jax.tree.leaves(engine.runner.caches)]

    before = bits_by_rank()
    engine.add(tokens(rng, 140), greedy(12))
    is_owner = [bool(rank.requests) for rank in engine.ranks]
    with engine.counting_steps() as steps:
        engine.drain()
    assert steps["split"], "ranks that compute a slice keep nothing of it either"
    assert engine.worker.probe_forward() is None
    changed = np.any([(old != new).any(axis=1) for old, new in zip(before, bits_by_rank(), strict=True)], axis=0)
    assert changed.tolist() == is_owner


def test_new_requests_go_to_the_ranks_with_the_least_load(engine, rng):
    engine.add(tokens(rng, 300), greedy(1))
    with_long_prompt = next(rank for rank in engine.ranks if rank.requests)
    for _ in range(14):
        engine.add(tokens(rng, 2), greedy(1))
    assert all(len(rank.requests) == (1 if rank is with_long_prompt else 2) for rank in engine.ranks)
    for _ in range(9):
        engine.add(tokens(rng, 2), greedy(1))
    assert [len(rank.requests) for rank in engine.ranks] == [3] * 8, "a request waits while a rank has room"


def test_serving_after_warm_up_compiles_nothing(engine, rng):
    everything = SamplingParams(
        max_tokens=3, top_k=40, top_p=0.9, presence_penalty=1, bad_words=["ab"], logprobs=2, prompt_logprobs=2
    )
    with compilations() as compiles:
        engine.generate((tokens(rng, 100), everything), (tokens(rng, 3), greedy(3)))
        assert not compiles
        jax.jit(lambda x: x + 1)(1)
        assert compiles


@pytest.mark.parametrize("seed", [3])
def test_every_answer_under_arrivals_aborts_holds_splits_and_preemption_equals_the_request_alone(
    engine, seed, monkeypatch
):
    rng = np.random.default_rng(seed)

    def params(number):
        drawn = {"temperature": 0.8, "seed": number, "top_p": 0.9, "frequency_penalty": 0.5, "prompt_logprobs": 0}
        return greedy(10 + number % 9, **drawn if number % 2 else {})

    def prompt_logprobs(output):
        scored = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
        return [logprobs[token].logprob for token, logprobs in scored if logprobs]

    # Most prompts end just short of a page, so their answers need a page that the rank may not have.
    prompts = [tokens(rng, rng.choice([rng.integers(1, 9), rng.integers(118, 128)], p=[0.3, 0.7])) for _ in range(36)]
    waiting = list(enumerate(prompts))
    numbers = {}
    aborted = set()
    seen = set()
    with engine.counting_steps() as steps:
        while waiting or engine.llm.has_unfinished_requests():
            # A burst fills the ranks. The last prompts come one by one, and so find idle ranks to be split over.
            is_quiet = len(numbers) - len(engine.finished) - len(aborted) <= 4
            # At the usual weight, so small a model's padding is never worth a step's wait.
            monkeypatch.setattr(
                engine.core.scheduler.coordinator._hold, "_ttft_weight", 1e-3 if len(engine.finished) < 12 else 1
            )
            for _ in range(min(rng.poisson(6) if len(waiting) > 8 else int(is_quiet), len(waiting))):
                number, prompt = waiting.pop()
                numbers[engine.add(prompt, params(number))] = number
            running = sorted(numbers.keys() - engine.finished.keys() - aborted)
            if running and rng.random() < 0.15:
                aborted.add(victim := running[rng.integers(len(running))])
                engine.llm.abort_request([victim])
            engine.step()
            seen |= {request for rank in engine.ranks for request in rank.requests.values()}
    engine.drain()
    engine.assert_nothing_is_held()
    assert steps["held"] >= 3 and steps["split beside others"] >= 3
    assert len(aborted) >= 3
    assert sum(request.num_preemptions > 0 for request in seen) >= 3
    assert engine.finished.keys() == numbers.keys() - aborted

    for request_id, crowded in list(engine.finished.items()):
        (alone,) = engine.generate((prompts[numbers[request_id]], params(numbers[request_id])))
        assert crowded.outputs[0].token_ids == alone.outputs[0].token_ids
        np.testing.assert_allclose(chosen_logprobs(crowded), chosen_logprobs(alone), atol=FLOAT32_LIMIT)
        np.testing.assert_allclose(prompt_logprobs(crowded), prompt_logprobs(alone), atol=FLOAT32_LIMIT)


def test_a_token_that_is_not_finite_fails_its_prompt_from_any_ranks_slice(engine, checkpoint, rng, monkeypatch):
    vocabulary = engine.runner.weights.vocabulary
    embedding = np.array(vocabulary.embedding)
    embedding[300] = np.nan
    vocabulary = replace(vocabulary, embedding=jax.device_put(embedding, vocabulary.embedding.sharding))
    monkeypatch.setattr(engine.runner, "weights", replace(engine.runner.weights, vocabulary=vocabulary))
    for place in (0, 50, 80, 119):
        prompt = tokens(rng, 120)
        prompt[place] = 300
        with engine.counting_steps() as steps:
            failed, neighbour = engine.generate((prompt, greedy(2)), (tokens(rng, 5), greedy(1)))
        assert steps["split beside others"] == 1
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
        assert_right(checkpoint, [neighbour])


def test_a_step_that_splits_a_chunk_copies_no_pool(engine):
    """This is the CPU's compiler, but the pass of XLA that inserts such copies is the same for a TPU."""
    text = engine.runner.programs["forward_split_48"].as_text()
    caches = engine.runner.caches
    for pool in (caches.pages.pages, caches.states.states, caches.states.conv):
        shape = ",".join(map(str, pool.addressable_data(0).shape))
        operations = re.findall(rf"= f32\[{shape}\]\S* ([\w-]+)\(", text)
        assert "dynamic-update-slice" in operations and "copy" not in operations
