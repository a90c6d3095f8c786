"""Drafts change how many steps an answer takes, and nothing else."""

import itertools

import numpy as np
import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import after_each_draft, assert_right, chosen_logprobs, greedy, tokens, with_told_drafts
from tests.oracle import FLOAT32_LIMIT

DRAFTS = 3


def test_the_draft_head_matches_one_made_of_transformers_layers(drafting, checkpoint, rng):
    """Through chunks, a cached prefix, and steps that accept no draft and all three."""
    prompt = tokens(rng, 140)
    seen = []
    text = prompt + drafting.generate((prompt, greedy(32)))[0].outputs[0].token_ids

    def record_then_tell(computed, next_tokens):
        seen.append((computed, next_tokens[1:].tolist()))
        if len(seen) % 2:
            next_tokens[1:] = text[computed + 1 : computed + 1 + DRAFTS]

    with after_each_draft(drafting, record_then_tell):
        (output,) = drafting.generate((prompt, greedy(20)))
    assert output.num_cached_tokens == 128
    assert {1, 4} <= set(np.diff([computed for computed, _ in seen]))
    for computed, drafts in seen:
        logits = checkpoint.head.logits(checkpoint.model, text[: computed + 1], drafts)
        assert (logits.max(axis=1) - logits[range(DRAFTS), drafts]).max() < FLOAT32_LIMIT


@pytest.mark.parametrize("length", range(120, 124))
def test_a_draft_rejected_at_each_position_in_turn_leaves_text_and_cache_right(drafting, checkpoint, rng, length):
    prompt = tokens(rng, length)
    answer = drafting.generate((prompt, greedy(34)))[0].outputs[0].token_ids
    drafting.drain()
    drafting.fill_caches_with_nan()
    output, advances = with_told_drafts(drafting, prompt, greedy(34), answer, itertools.cycle([3, 2, 0, 1]))
    assert advances[:8].tolist() == [4, 3, 1, 2] * 2
    (later,) = drafting.generate(([*prompt, *answer], greedy(2)))
    assert later.num_cached_tokens == 128
    assert_right(checkpoint, [output, later])


@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": 1.0, "seed": 5, "top_p": 0.9},
        {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "allowed_token_ids": [5, 6, 7, 8]},
        {"bad_words": ["aa", "ab"], "allowed_token_ids": [64, 65, 66], "temperature": 2.0, "seed": 1},
        {"structured_outputs": {"regex": "(ab|cd|e[0-9]){9}"}, "ignore_eos": False},
    ],
    ids=["seed", "penalties", "bad words", "grammar"],
)
def test_each_kind_of_sampling_gives_the_text_that_it_gives_without_drafts(drafting, roomy_engines, rng, changes):
    def params():
        grammar = changes.get("structured_outputs")
        return greedy(24, **changes | ({"structured_outputs": StructuredOutputsParams(**grammar)} if grammar else {}))

    prompt = tokens(rng, 9)
    (plain,) = roomy_engines(0).generate((prompt, params()))
    answer = plain.outputs[0].token_ids
    drafted, advances = with_told_drafts(drafting, prompt, params(), answer, itertools.cycle([3, 1, 2, 0]))
    assert advances[:4].tolist() == [4, 2, 3, 1]
    assert drafted.outputs[0].token_ids == answer
    np.testing.assert_allclose(chosen_logprobs(drafted), chosen_logprobs(plain), atol=FLOAT32_LIMIT)


def test_an_answer_may_run_to_the_longest_length_beside_another(drafting, checkpoint, rng):
    outputs = drafting.generate((tokens(rng, 1018), greedy(100)), *((tokens(rng, 3), greedy(30)) for _ in range(3)))
    assert len(outputs[0].outputs[0].token_ids) == 6
    assert_right(checkpoint, outputs)
