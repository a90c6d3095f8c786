"""The scores of tokens that a request names, and each --logprobs-mode."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from tests.engines import Engine, assert_right, compilations, greedy, tokens, with_told_drafts
from tests.oracle import FLOAT32_LIMIT
from tests.small import VOCAB

DRAWN = {"temperature": 0.7, "seed": 3}
STYLES = [
    {},
    DRAWN,
    DRAWN | {"top_k": 3},
    DRAWN | {"top_k": 60, "top_p": 0.8, "min_p": 0.02},
    DRAWN | {"top_p": 0.6, "repetition_penalty": 1.4, "logit_bias": {3: 6.0}},
    {"allowed_token_ids": [VOCAB - 1, 9]},
]


def logits_of(checkpoint, output):
    prompt = output.prompt_token_ids
    return checkpoint.logits([*prompt, *output.outputs[0].token_ids[:-1]])[len(prompt) - 1 :]


def processed(checkpoint, output, style):
    """By transformers' own processors, in vLLM's order."""
    steps = [
        ("repetition_penalty", transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", transformers.TemperatureLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
    ]
    processors = transformers.LogitsProcessorList(make(style[name]) for name, make in steps if name in style)
    bias = np.where(np.isin(np.arange(VOCAB), style.get("allowed_token_ids", range(VOCAB))), 0, -np.inf)
    for token, amount in style.get("logit_bias", {}).items():
        bias[token] += amount
    text = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids]])
    rows = enumerate(torch.from_numpy(logits_of(checkpoint, output) + bias), start=len(output.prompt_token_ids))
    return torch.cat([processors(text[:, :end], row[None]) for end, row in rows]).numpy()


def normalised(logits):
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def assert_scored(output, expected, named=None, likeliest=5):
    answer = output.outputs[0]
    for token, reported, true in zip(answer.token_ids, answer.logprobs, expected, strict=True):
        values = [entry.logprob for entry in reported.values()]
        np.testing.assert_allclose(values, true[list(reported)], atol=FLOAT32_LIMIT)
        if named:
            assert reported.keys() == {token, *named}
        else:
            assert token in reported
            np.testing.assert_allclose(sorted(values)[-likeliest:], np.sort(true)[-likeliest:], atol=FLOAT32_LIMIT)


def assert_prompt_scored(output, named, expected):
    wanted = np.where(named >= 0, np.take_along_axis(expected, named, axis=1), -np.inf)
    np.testing.assert_allclose(output.prompt_token_id_logprobs, wanted, atol=FLOAT32_LIMIT)


def test_named_tokens_are_scored_beside_requests_that_want_the_likeliest(roomy, checkpoint, rng):
    lists = [[VOCAB - 1], None, [5, 0, 300, 5], rng.permutation(VOCAB)[:256].tolist()]
    requests = [(tokens(rng, 9), greedy(6, logprobs=None if own else 5, logprob_token_ids=own)) for own in lists]
    with compilations() as compiles:
        outputs = roomy.generate(*requests)
    assert not compiles
    for output, named in zip(outputs, lists, strict=True):
        assert_scored(output, normalised(logits_of(checkpoint, output)), named)
    assert_right(checkpoint, roomy.generate(*((tokens(rng, 3), greedy(3)) for _ in range(8))))


def test_named_tokens_are_scored_after_each_accepted_draft(drafting, checkpoint, rng):
    prompt = tokens(rng, 9)
    answer = drafting.generate((prompt, greedy(12)))[0].outputs[0].token_ids
    params = greedy(12, logprobs=None, logprob_token_ids=[7, 300])
    output, advances = with_told_drafts(drafting, prompt, params, answer, itertools.cycle([3, 1]))
    assert advances[:2].tolist() == [4, 2]
    assert_scored(output, normalised(logits_of(checkpoint, output)), [7, 300])


@pytest.mark.parametrize(("length", "start", "cached"), [(2, 0, 0), (100, 0, 0), (150, 130, 128)])
def test_each_position_of_a_prompt_scores_its_own_tokens_across_chunks(rollouts, two_heads, rng, length, start, cached):
    prompt = tokens(rng, length)
    rollouts.generate((prompt, greedy(1)))
    named = rng.integers(-1, VOCAB, (length - 1 - start, 20))
    named[1:8] = -1
    scoring = {"prompt_logprob_start": start, "skip_reading_prefix_cache": False, "prompt_logprobs": 0}
    _, output = rollouts.generate(
        (tokens(rng, 7), greedy(9)), (prompt, greedy(2, prompt_logprob_token_ids=named, **scoring))
    )
    expected = normalised(two_heads.logits(prompt))[start:-1]
    assert output.num_cached_tokens == cached
    assert_prompt_scored(output, named, expected)
    assert output.prompt_logprobs[-1][prompt[-1]].logprob == pytest.approx(expected[-1, prompt[-1]], abs=FLOAT32_LIMIT)


def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(rollouts, two_heads, rng):
    outputs = rollouts.generate(*((tokens(rng, 9), greedy(8, logprobs=5, **style)) for style in STYLES))
    for output, style in zip(outputs, STYLES, strict=True):
        assert_scored(output, normalised(processed(two_heads, output, style)))


def test_processed_logprobs_of_named_tokens_follow_the_history_through_accepted_drafts(rollouts, two_heads, rng):
    prompt = tokens(rng, 9)
    named = [3, *prompt[:3], VOCAB - 1]
    style = DRAWN | {"repetition_penalty": 1.4, "logit_bias": {3: 8.0}, "top_k": 200}
    answer = rollouts.generate((prompt, greedy(12, **style)))[0].outputs[0].token_ids
    params = greedy(12, logprobs=None, logprob_token_ids=named, **style)
    output, advances = with_told_drafts(rollouts, prompt, params, answer, itertools.cycle([3, 1]))
    assert advances[:2].tolist() == [4, 2]
    assert_scored(output, normalised(processed(two_heads, output, style)), named)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["data_parallel_size", "tensor_parallel_size"])
@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_the_logits_modes_return_logits_for_answers_and_prompts(two_heads, rng, mode, layout):
    engine = Engine(two_heads.folder, drafts=2, logprobs_mode=mode, **{layout: 2})
    for style, named in zip(STYLES, itertools.cycle([None, [3, 9, 200]]), strict=False):
        prompt = tokens(rng, 20)
        in_prompt = rng.integers(-1, VOCAB, (19, 3))
        wanted = {"logprobs": None if named else 5, "logprob_token_ids": named, "prompt_logprobs": 0}
        (output,) = engine.generate((prompt, greedy(5, prompt_logprob_token_ids=in_prompt, **wanted, **style)))
        assert_scored(output, processed(two_heads, output, style if mode == "processed_logits" else {}), named)
        logits = two_heads.logits(prompt)
        assert_prompt_scored(output, in_prompt, logits[:-1])
        assert output.prompt_logprobs[1][prompt[1]].logprob == pytest.approx(logits[0, prompt[1]], abs=FLOAT32_LIMIT)
