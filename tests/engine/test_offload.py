"""Prefixes come back from host memory into pools that hold nothing but NaN. Blocks have 128 tokens here."""

import numpy as np

from tests.engines import HOST_BYTES, assert_right, greedy, tokens
from vllm_ironwood.runner.host.blocks import block_bytes, kinds_of


def hit(engine, checkpoint, prompt):
    (output,) = engine.generate((prompt, greedy(3)))
    assert_right(checkpoint, [output])
    return output.num_cached_tokens


def test_a_prompt_and_an_answer_come_back_on_either_rank(linked, checkpoint, rng):
    prompt = tokens(rng, 250)
    (first,) = linked.generate((prompt, greedy(140)))
    for next_turn, cached in [([*prompt, *first.outputs[0].token_ids, 1], 384), ([*prompt, 1], 128)]:
        for _ in linked.ranks:
            linked.fill_caches_with_nan()
            assert hit(linked, checkpoint, next_turn) == cached


def test_a_restored_prefix_is_cached_on_its_new_rank(linked, checkpoint, rng):
    prompt = tokens(rng, 300)
    assert [hit(linked, checkpoint, prompt) for _ in linked.ranks] == [0, 256]
    assert linked.core.scheduler.host_index.clear()
    assert [hit(linked, checkpoint, prompt) for _ in linked.ranks] == [256, 256]


def test_a_request_of_the_longest_length_is_restored_into_a_pool_that_just_holds_it(linked, checkpoint, rng):
    prompt = tokens(rng, 509)
    assert [hit(linked, checkpoint, prompt) for _ in linked.ranks] == [0, 384]


def test_host_memory_stays_within_its_size_and_the_oldest_prefix_goes_first(linked, checkpoint, rng):
    page_bytes, state_bytes = map(block_bytes, kinds_of(linked.runner.deployment))
    fit = HOST_BYTES // (page_bytes + state_bytes)
    prompts = [tokens(rng, 129) for _ in range(fit + 1)]
    for prompt in prompts:
        linked.generate((prompt, greedy(1)))
        held = sum(array.nbytes for block in linked.worker.connector.host_blocks.values() for array in block.values())
        assert 0 < held <= HOST_BYTES
        assert linked.metric("ironwood_host_cache_bytes") == held
    linked.fill_caches_with_nan()
    assert [hit(linked, checkpoint, prompt) for prompt in prompts[1::-1]] == [128, 0]


def test_the_counters_say_what_moved(linked, checkpoint, rng):
    def counts():
        names = [f"ironwood_cache_{name}" for name in ("moves", "moved_pages", "moved_bytes")]
        moved = [linked.metric(name, route=route) for route in ("stored", "restored") for name in names]
        return np.array([*moved, linked.metric("external_prefix_cache_hits")])

    before = counts()
    prompt = tokens(rng, 300)
    assert [hit(linked, checkpoint, prompt) for _ in range(4)] == [0, 256, 256, 256]
    page_bytes = 2 * 2 * 128 * 256 * 4
    state_bytes = (2 * 128 * 128 + 3 * 1024) * 4
    assert (counts() - before).tolist() == [1, 2, 2 * page_bytes + state_bytes] * 2 + [256]


def test_a_reset_of_the_connector_empties_host_memory(linked, checkpoint, rng):
    prompt = tokens(rng, 130)
    hit(linked, checkpoint, prompt)
    assert linked.llm.reset_prefix_cache(reset_connector=True)
    linked.drain()
    assert not linked.worker.connector.host_blocks
    assert hit(linked, checkpoint, prompt) == 0
