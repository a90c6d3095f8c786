"""A hit restores the recurrent state with the pages. Blocks have 128 tokens here, and tests run with drafts too."""

from tests.engines import assert_right, greedy, tokens


def hits(engine, checkpoint, *prompts, max_tokens=3, **changes):
    """Run the prompts together, check their answers, and return how many tokens of each were cached."""
    outputs = engine.generate(*((prompt, greedy(max_tokens, **changes)) for prompt in prompts))
    assert_right(checkpoint, outputs)
    return [output.num_cached_tokens for output in outputs]


def test_a_prompt_that_is_sent_again_hits_up_to_its_last_block(roomy, checkpoint, rng):
    for length, cached in [(128, 0), (129, 128), (300, 256)]:
        prompt = tokens(rng, length)
        assert hits(roomy, checkpoint, prompt) + hits(roomy, checkpoint, prompt) == [0, cached]


def test_the_second_request_with_a_shared_prefix_saves_its_state_and_the_third_hits(roomy, checkpoint, rng):
    prefix = tokens(rng, 140)
    seen = []
    for prompt in (prefix + tokens(rng, 130), tokens(rng, 200), prefix + tokens(rng, 130), prefix + tokens(rng, 5)):
        seen += hits(roomy, checkpoint, prompt)
    assert seen == [0, 0, 0, 128]


def test_the_next_turn_hits_the_last_block_of_the_answer_and_an_edited_one_the_prompt(roomy, checkpoint, rng):
    prompt = tokens(rng, 250)
    (first,) = roomy.generate((prompt, greedy(140)))
    assert_right(checkpoint, [first])
    answer = first.outputs[0].token_ids
    assert hits(roomy, checkpoint, [*prompt, *answer, 1, 2]) == [384]
    assert hits(roomy, checkpoint, prompt + tokens(rng, 20)) == [128]


def test_requests_that_arrive_together_compute_what_they_share_once(roomy, checkpoint, rng):
    prefix = tokens(rng, 260)
    assert hits(roomy, checkpoint, *(prefix + tokens(rng, 130) for _ in range(3))) == [0, 256, 256]


def test_a_request_goes_to_the_rank_that_holds_its_prefix_until_that_is_full(roomy, checkpoint, rng):
    prompts = [tokens(rng, 130), tokens(rng, 130)]
    assert hits(roomy, checkpoint, *prompts) == [0, 0]
    assert hits(roomy, checkpoint, *[prompts[1]] * 6) == [128, 128, 128, 128, 0, 128]


def test_salts_keep_caches_apart_and_a_reset_empties_them(roomy, rng):
    def hit(salt):
        return roomy.generate((prompt, greedy(1), salt))[0].num_cached_tokens

    prompt = tokens(rng, 130)
    assert [hit(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 128]
    assert roomy.llm.reset_prefix_cache()
    assert hit("a") == 0


def test_prompt_logprobs_cover_a_cached_prompt_too(roomy, checkpoint, rng):
    prompt = tokens(rng, 130)
    hits(roomy, checkpoint, prompt)
    (output,) = roomy.generate((prompt, greedy(2, prompt_logprobs=0)))
    scores = [logprobs[token].logprob for token, logprobs in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
    assert abs(checkpoint.logprobs(prompt[:1], prompt[1:])[range(129), prompt[1:]] - scores).max() < 1e-4
