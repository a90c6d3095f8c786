"""Every sampling parameter is applied, or refused."""

import json
import re

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import chosen_logprobs, greedy, tokens
from tests.oracle import FLOAT32_LIMIT
from tests.small import VOCAB, small_config

END = small_config()["eos_token_id"]


def answer(output):
    return list(output.outputs[0].token_ids)


def test_greedy_choices_follow_the_bias_and_the_penalties_and_logprobs_stay_raw(engine, checkpoint, rng):
    prompt = tokens(rng, 30)
    bias = {3: 7.0, 300: 6.0}
    params = greedy(20, repetition_penalty=1.3, frequency_penalty=0.7, presence_penalty=0.4, logit_bias=bias)
    (output,) = engine.generate((prompt, params))
    chosen = answer(output)
    assert len(set(chosen)) < len(chosen), "no token came twice, so the counts were not tried"
    for step, scores in enumerate(checkpoint.logits(prompt + chosen[:-1])[len(prompt) - 1 :]):
        scores[list(bias)] += list(bias.values())
        seen = list({*prompt, *chosen[:step]})
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / 1.3, scores[seen] * 1.3)
        counts = np.bincount(np.array(chosen[:step], int), minlength=len(scores))
        assert chosen[step] == np.argmax(scores - 0.7 * counts - 0.4 * (counts > 0))
    raw = checkpoint.logprobs(prompt, chosen)[np.arange(20), chosen]
    np.testing.assert_allclose(chosen_logprobs(output), raw, atol=FLOAT32_LIMIT)


def test_a_plain_request_ignores_the_logits_processors_left_at_its_request_index(engine, rng):
    prompt = tokens(rng, 4)
    (before,) = engine.generate((prompt, greedy(4)))
    (limited,) = engine.generate((prompt, greedy(4, allowed_token_ids=[7, 300])))
    after, _ = engine.generate((prompt, greedy(4)), (prompt, greedy(4, presence_penalty=1)))
    assert set(answer(limited)) <= {7, 300}
    assert answer(after) == answer(before)
    assert answer(limited) != answer(before)


def test_min_tokens_holds_back_the_stop_tokens_for_just_that_long(engine, rng):
    eager = {"temperature": 0, "max_tokens": 9, "logit_bias": {END: 100, 5: 50}, "stop_token_ids": [5]}
    outputs = engine.generate(*((tokens(rng, 4), SamplingParams(min_tokens=count, **eager)) for count in (0, 1, 4)))
    assert [len(answer(output)) for output in outputs] == [1, 2, 5]


def test_a_bad_word_is_never_completed_but_may_be_begun(engine, rng):
    a, b, c = engine.llm.tokenizer.encode("abc")
    params = greedy(6, logit_bias={a: 90, b: 60, c: 30}, bad_words=["aaa", "b"])
    (output,) = engine.generate((tokens(rng, 4), params))
    assert answer(output) == [a, a, c, a, a, c]


def test_a_seed_gives_the_same_text_alone_and_among_others(engine, rng):
    prompt = tokens(rng, 6)
    styles = [{}, {"top_k": 5}, {"top_k": 100, "top_p": 0.8}, {"min_p": 0.05}]

    def params(seed):
        return greedy(6, temperature=1.0, seed=seed, **styles[seed % 4])

    crowd = [answer(output) for output in engine.generate(*((prompt, params(seed)) for seed in range(12)))]
    assert len(set(map(tuple, crowd))) == 12
    assert [answer(*engine.generate((prompt, params(seed)))) for seed in range(8, 12)] == crowd[8:]


def test_n_gives_different_answers(engine, rng):
    (output,) = engine.generate((tokens(rng, 6), greedy(6, temperature=1.0, n=4)))
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 4


def test_extreme_values_are_applied(engine, rng):
    prompt = tokens(rng, 6)
    (best,) = engine.generate((prompt, greedy(3)))
    narrow = ({"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1.0}, {"top_k": 10**12, "top_p": 1e-9, "seed": -(2**63)})
    for output in engine.generate(*((prompt, greedy(3, temperature=2.0, **style)) for style in narrow)):
        assert answer(output) == answer(best)
    shy, keen = engine.generate(*((prompt, greedy(5, repetition_penalty=penalty)) for penalty in (1e300, 1e-300)))
    assert len({*answer(shy), *prompt}) == 5 + len(set(prompt))
    assert set(answer(keen)) <= set(prompt)


@pytest.mark.parametrize(("length", "start"), [(1, 0), (2, 0), (100, 0), (100, 60)])
def test_prompt_logprobs_match_transformers_across_chunks(engine, checkpoint, rng, length, start):
    prompt = tokens(rng, length)
    params = greedy(2, prompt_logprobs=3, prompt_logprob_start=start or None, logprobs=4)
    _, output = engine.generate((tokens(rng, 7), greedy(9)), (prompt, params))
    assert output.prompt_logprobs[: start + 1] == [None] * (start + 1)
    reported = [*output.prompt_logprobs[start + 1 :], *output.outputs[0].logprobs]
    scored = [*prompt[start + 1 :], *answer(output)]
    for logprobs, token, true in zip(reported, scored, checkpoint.logprobs(prompt[: start + 1], scored), strict=True):
        order = np.argsort(-true).tolist()
        assert logprobs.keys() >= {token, *order[:3]}
        for candidate, entry in logprobs.items():
            assert entry.rank == 1 + order.index(candidate)
            assert entry.logprob == pytest.approx(true[candidate], abs=FLOAT32_LIMIT)


def test_different_grammars_beside_free_requests_each_obey_their_own(engine, checkpoint, rng):
    def constrained(**grammar):
        return engine.llm.tokenizer.encode("Say:"), SamplingParams(
            max_tokens=30, structured_outputs=StructuredOutputsParams(**grammar)
        )

    schema = {"enum": ["yes", "no"]}
    requests = [constrained(choice=[f"word{number}"]) for number in range(12)]
    requests += [constrained(regex="[0-9]{4}"), constrained(json=schema), (tokens(rng, 5), greedy(8))]
    *choices, digits, document, free = engine.generate(*requests)
    assert [output.outputs[0].text for output in choices] == [f"word{number}" for number in range(12)]
    assert re.fullmatch("[0-9]{4}", digits.outputs[0].text)
    assert json.loads(document.outputs[0].text) in schema["enum"]
    assert checkpoint.errors(free.prompt_token_ids, answer(free), chosen_logprobs(free)).max() < FLOAT32_LIMIT


def test_a_complete_grammar_outranks_min_tokens(engine):
    params = SamplingParams(max_tokens=9, min_tokens=8, structured_outputs=StructuredOutputsParams(choice=["ok"]))
    (output,) = engine.generate((engine.llm.tokenizer.encode("Say:"), params))
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("ok", "stop")


def test_a_request_that_rules_out_every_token_fails_alone(engine, rng):
    impossible = greedy(4, allowed_token_ids=engine.llm.tokenizer.encode("a"), bad_words=["aa"])
    failed, other = engine.generate((tokens(rng, 5), impossible), (tokens(rng, 5), greedy(6)))
    assert (failed.outputs[0].finish_reason, len(answer(failed))) == ("error", 1)
    assert (other.outputs[0].finish_reason, len(answer(other))) == ("length", 6)


def test_logits_that_are_not_numbers_fail_the_request_instead_of_giving_text(engine, rng):
    damaged = engine.add(tokens(rng, 5), greedy(20))
    for _ in range(3):
        engine.step()
    engine.fill_caches_with_nan()
    (other,) = engine.generate((tokens(rng, 5), greedy(6)))
    assert engine.finished[damaged].outputs[0].finish_reason == "error"
    assert other.outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    "unsupported",
    [
        {"logprob_token_ids": [VOCAB], "logprobs": None},
        {"prompt_logprob_token_ids": [[1], [VOCAB]]},
        {"thinking_token_budget": 5},
        {"extra_args": {"anything": 1}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": {1: 1e39}},
        {"seed": 2**64 - 1, "n": 2, "temperature": 1.0},
        {"watermarking": True},
        {"min_tokens": 0.5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_unsupported_parameter_is_refused_by_name(engine, unsupported):
    with pytest.raises(VLLMValidationError, match=next(iter(unsupported))):
        engine.add([1, 2, 3], greedy(1, **unsupported))


@pytest.mark.parametrize(
    "unsendable",
    [{"top_k": 2**64}, {"seed": -(2**64)}, {"seed": 1.5}, {"stop": ["\ud800"]}, {"allowed_token_ids": [1.0]}],
    ids=ascii,
)
def test_a_value_that_could_not_cross_to_an_engines_process_is_refused(engine, unsendable):
    with pytest.raises(VLLMValidationError, match="cannot reach the engine"):
        engine.add([1, 2, 3], greedy(1, temperature=1.0, **unsendable))
