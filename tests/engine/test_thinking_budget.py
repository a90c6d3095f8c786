"""A thinking budget is exact, whatever else the request and the engine are doing."""

import itertools
import re
import shutil

import numpy as np
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.config import ReasoningConfig
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import Engine, compilations, greedy, tokens, with_told_drafts
from tests.oracle import FLOAT32_LIMIT
from tests.small import END_THINK, THINK
from vllm_ironwood.plugin.config.features import thinking_markers
from vllm_ironwood.runner.device.sampling.thinking import Thinking
from vllm_ironwood.specs import ThinkingMarkers


def thinking(budget, max_tokens, **changes):
    """Left alone, it would never end its thinking."""
    endless = {"logit_bias": {THINK: -100, END_THINK: -100}}
    return greedy(max_tokens, thinking_token_budget=budget, **endless | changes)


def answer(output):
    return list(output.outputs[0].token_ids)


def ends(token_ids):
    return [index for index, token in enumerate(token_ids) if token == END_THINK]


def test_the_end_comes_after_just_the_budget_and_all_other_tokens_are_the_models_own(rollouts, two_heads, rng):
    prompt = [*tokens(rng, 40), THINK]
    budgets = [0, 1, 2, 7, 2**40, None]
    outputs = rollouts.generate(*((prompt, thinking(budget, 12)) for budget in budgets))
    assert [ends(answer(output)) for output in outputs] == [[0], [1], [2], [7], [], []]
    for chosen in map(answer, outputs):
        true = two_heads.logprobs(prompt, chosen)[:, :THINK]
        gaps = [scores.max() - scores[token] for scores, token in zip(true, chosen, strict=True) if token != END_THINK]
        assert max(gaps) < FLOAT32_LIMIT


def test_thinking_in_the_prompt_counts_unless_it_has_ended(rollouts, rng):
    prompts = [
        [THINK, *tokens(rng, 3)],
        [THINK, *tokens(rng, 9)],
        [THINK, 1, END_THINK],
        [THINK, END_THINK, THINK],
        [1],
    ]
    outputs = rollouts.generate(*((prompt, thinking(5, 8)) for prompt in prompts))
    assert [ends(answer(output)) for output in outputs] == [[2], [0], [], [5], []]


def test_a_budget_starts_at_the_models_own_marker_and_lapses_at_its_own_end(rollouts):
    once = {"presence_penalty": 2.0, "repetition_penalty": 1e9}
    opens = thinking(3, 8, logit_bias={THINK: 50, END_THINK: -100}, **once)
    closes = thinking(3, 8, logit_bias={THINK: -100, END_THINK: 50}, **once)
    opened, closed = map(answer, rollouts.generate(([1], opens), ([THINK], closes)))
    assert (opened[0], ends(opened), ends(closed)) == (THINK, [4], [0])


def test_the_end_outranks_bans_and_is_certain_in_each_of_n_answers(rollouts):
    params = thinking(4, 6, n=3, temperature=1.0, top_k=2, allowed_token_ids=[5, 6, 7], bad_words=["</think>"])
    (output,) = rollouts.generate(([THINK], params))
    assert [ends(choice.token_ids) for choice in output.outputs] == [[4]] * 3
    assert [choice.logprobs[4][END_THINK].logprob for choice in output.outputs] == [0] * 3


@pytest.mark.parametrize("budget", range(4, 8))
@pytest.mark.parametrize("drafts_know_the_budget", [True, False])
def test_it_is_exact_at_each_position_among_accepted_drafts(rollouts, rng, budget, drafts_know_the_budget):
    prompt = [*tokens(rng, 5), THINK]
    cut, endless = map(answer, rollouts.generate((prompt, thinking(budget, 14)), (prompt, thinking(None, 14))))
    told = cut if drafts_know_the_budget else endless
    output, advances = with_told_drafts(rollouts, prompt, thinking(budget, 14), told, itertools.repeat(3))
    assert advances[0] == 4
    assert (answer(output), ends(cut)) == (cut, [budget])


@pytest.mark.parametrize("budget", range(4, 8))
def test_a_grammar_takes_over_right_after_the_forced_end(rollouts, budget):
    def params():
        digits = StructuredOutputsParams(regex="[0-9]{5}")
        return thinking(budget, 30, structured_outputs=digits, ignore_eos=False, min_tokens=budget)

    plain = answer(*rollouts.generate(([THINK], params())))
    drafted, advances = with_told_drafts(rollouts, [THINK], params(), plain, itertools.repeat(3))
    assert (answer(drafted), ends(plain), advances[0]) == (plain, [budget], 4)
    assert re.fullmatch("[0-9]{5}", rollouts.llm.tokenizer.decode(plain[budget + 1 : -1]))


def test_a_request_without_a_budget_ignores_the_one_left_at_its_request_index(rollouts):
    rollouts.generate(*(([THINK], thinking(9, 2)) for _ in range(6)))
    with compilations() as compiles:
        outputs = rollouts.generate(*(([THINK], thinking(budget, 12)) for budget in [None] * 5 + [11]))
    assert ([ends(answer(output)) for output in outputs], compiles) == ([[]] * 5 + [[11]], [])


def test_a_preempted_request_keeps_its_count(rollouts, rng):
    with rollouts.seeing_requests() as seen:
        outputs = rollouts.generate(*(([*tokens(rng, 115), THINK], thinking(16, 20)) for _ in range(6)))
    assert any(request.num_preemptions for request in seen)
    assert [ends(answer(output)) for output in outputs] == [[16]] * 6


def test_markers_of_several_tokens_are_followed_as_a_fresh_reading_of_the_text_would():
    rng = np.random.default_rng(0)
    markers = ThinkingMarkers(start=(0, 0), end=(1, 2), forced_end=(2, 2, 1, 2), tool_call=(3,))
    text = [0, 0]
    state = Thinking.of(3, text, markers)
    forced = []
    for _ in range(200):
        token = int(state.forced_tokens()[0, 0])
        forced.append(token)
        text.append(token if token >= 0 else int(rng.choice([0, 0, 0, 1, 2, 3])))
        state = state.after(np.array([text[-1:]], np.int32), sampled=np.array([[True]]))
        assert state.thought == Thinking.of(3, text, markers).thought
    runs = [tuple(run) for is_forced, run in itertools.groupby(forced[:-4], lambda token: token >= 0) if is_forced]
    assert markers.forced_end in runs
    assert all(run[-1] == markers.end[-1] and len(run) <= 4 for run in runs[:-1])


def test_nothing_is_forced_into_a_tool_call_that_the_model_began_while_thinking(two_heads, tmp_path):
    folder = shutil.copytree(two_heads.folder, tmp_path / "with_tools")
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace(' wind"', '<tool_call>"'))
    markers = thinking_markers(EngineArgs(str(folder), reasoning_parser="qwen3").create_engine_config())
    for first, forced in (THINK - 2, END_THINK), (THINK - 1, -1):
        state = Thinking.of(2, [THINK], markers)
        for token in first, 5:
            state = state.after(np.array([[token]], np.int32), sampled=np.array([[True]]))
        assert state.forced_tokens() == Thinking.of(2, [THINK, first, 5], markers).forced_tokens() == forced


@pytest.mark.thorough
def test_a_closing_phrase_is_forced_whole_and_a_server_without_a_parser_refuses_a_grammar_with_it(two_heads):
    strings = ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str="So:</think>")
    engine = Engine(two_heads.folder, tensor_parallel_size=2, reasoning_config=strings)
    both = SamplingParams(thinking_token_budget=3, structured_outputs=StructuredOutputsParams(choice=["a"]))
    output, refused = engine.generate(([THINK], thinking(3, 9, allowed_token_ids=[64])), ([THINK], both))
    assert output.outputs[0].text == "aaaSo:</think>aa"
    assert refused.outputs[0].finish_reason == "error"


@pytest.mark.parametrize("phrase", ["So:", "</think>So:"])
def test_a_phrase_that_does_not_end_with_the_parsers_marker_is_refused_at_the_start(two_heads, phrase):
    with pytest.raises(ValueError, match="end it with the parser's marker"):
        Engine(two_heads.folder, reasoning_parser="qwen3", reasoning_config=ReasoningConfig(reasoning_end_str=phrase))
