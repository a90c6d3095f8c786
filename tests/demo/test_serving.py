"""The trained model through the engine, with caching and drafts on. Unlike random weights, it guesses well."""

from collections import Counter
from random import Random

import numpy as np
import pytest
from scipy import stats
from transformers import AutoTokenizer
from vllm import SamplingParams

from tests.engines import Engine, chosen_logprobs, greedy
from tests.oracle import FLOAT32_LIMIT
from vllm_ironwood.demo import MODEL_FOLDER, chats

BLOCK = 128
DRAFTS = 3
SIZES = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "max_model_len": 512, "block_size": BLOCK}


@pytest.fixture(scope="module")
def engine():
    """Three requests share each rank's four pages."""
    return Engine(
        MODEL_FOLDER,
        drafts=DRAFTS,
        data_parallel_size=2,
        num_gpu_blocks_override=5,
        additional_config={"state_slots": 9},
        **SIZES,
    )


@pytest.fixture(scope="module")
def plain():
    return Engine(MODEL_FOLDER, enable_prefix_caching=False, **SIZES)


@pytest.fixture(scope="module")
def encode():
    tokenizer = AutoTokenizer.from_pretrained(MODEL_FOLDER)
    return lambda messages: tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.fixture
def decodes(engine, monkeypatch):
    """Each decode that the scheduler hears of: its context, and how many of its drafts were accepted."""
    seen = []
    for rank in engine.ranks:

        def update(request, new_token_ids, is_stale=False, real=rank._update_request_with_output):
            if request.num_output_tokens:
                seen.append((request.num_tokens - 1, len(new_token_ids) - 1))
            return real(request, new_token_ids, is_stale)

        monkeypatch.setattr(rank, "_update_request_with_output", update)
    engine.fill_caches_with_nan()
    return seen


def test_every_answer_under_hits_drafts_aborts_and_preemption_equals_the_request_alone(engine, plain, encode, decodes):
    rng = Random(0)
    jobs = {}
    aborted = set()
    seen = set()

    def params(number):
        return greedy(30, **{"temperature": 2.0, "seed": number, "frequency_penalty": 0.3} if number % 2 else {})

    def next_prompt():
        """It asks for a copy that crosses a block's end, or goes on from an earlier answer."""
        if engine.finished and rng.random() < 0.4:
            earlier = list(engine.finished.values())[-1]
            return earlier.prompt_token_ids + earlier.outputs[0].token_ids[: rng.choice([25, 30])]
        return encode(chats.copying(rng, tokens=rng.randint(92, 106)).messages)

    while len(jobs) < 64 or engine.llm.has_unfinished_requests():
        running = sorted(jobs.keys() - engine.finished.keys() - aborted)
        if len(jobs) < 64 and len(running) < 7:
            prompt = next_prompt()
            number = len(jobs)
            jobs[engine.add(prompt, params(number))] = prompt, number
        if running and rng.random() < 0.02:
            aborted.add(victim := rng.choice(running))
            engine.llm.abort_request([victim])
        engine.step()
        seen |= {request for rank in engine.ranks for request in rank.requests.values()}
    engine.drain()
    engine.assert_nothing_is_held()
    across = Counter(
        accepted == DRAFTS for context, accepted in decodes if context // BLOCK < (context + DRAFTS) // BLOCK
    )
    assert min(across[True], across[False]) >= 2, "decodes that cross a block's end, with drafts accepted and rejected"
    assert len(aborted) >= 2
    assert sum(request.num_preemptions > 0 for request in seen) >= 2
    assert sum(output.num_cached_tokens > 0 for output in engine.finished.values()) >= 2

    for request_id, crowded in engine.finished.items():
        prompt, number = jobs[request_id]
        (alone,) = plain.generate((prompt, params(number)))
        assert crowded.outputs[0].token_ids == alone.outputs[0].token_ids
        np.testing.assert_allclose(chosen_logprobs(crowded), chosen_logprobs(alone), atol=FLOAT32_LIMIT)
    engine.finished.clear()


def test_sampling_with_drafts_keeps_the_distribution(engine, encode, decodes):
    """If each token is drawn from the model's distribution, its quantile there is uniform."""
    prompt = encode(chats.copying(Random(1), tokens=40).messages)
    params = {"temperature": 2.0, "top_k": 20, "max_tokens": 30, "ignore_eos": True, "logprobs": 20}
    outputs = engine.generate(*((prompt, SamplingParams(seed=seed, **params)) for seed in range(30)))
    rng = np.random.default_rng(0)
    quantiles = []
    for answer in (output.outputs[0] for output in outputs):
        for token, logprobs in zip(answer.token_ids, answer.logprobs, strict=True):
            weights = {other: np.exp(entry.logprob / params["temperature"]) for other, entry in logprobs.items()}
            likelier = sum(weight for weight in weights.values() if weight > weights[token])
            quantiles.append((likelier + rng.random() * weights[token]) / sum(weights.values()))
    assert stats.kstest(quantiles, "uniform").pvalue > 0.01
    assert stats.kstest(np.power(quantiles, 1.25), "uniform").pvalue < 0.01, "a bias towards the drafts would show"
    assert {accepted for _, accepted in decodes} == set(range(DRAFTS + 1))
