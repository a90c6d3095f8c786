"""A token whose embedding is NaN or infinite fails its own request, and leaves no trace that another could meet."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from tests.engines import HOST_BYTES, Engine, after_each_draft, assert_right, greedy, tokens, transfer_config
from tests.oracle import read_shards, write_checkpoint, write_shards
from tests.proxy import FOR_PREFILL
from tests.small import VOCAB
from vllm_ironwood.specs.chip import GIB

NAN = VOCAB - 1
INFINITE = VOCAB - 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Two attention layers, so that what the first spreads would reach the second's pages."""
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2, "hidden_size": 128}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    written = write_checkpoint(tmp_path_factory.mktemp("nan"), **layers, **heads, num_experts=4, with_draft=True)
    stored = read_shards(written.folder)
    stored["model.embed_tokens.weight"][NAN] = torch.nan
    stored["model.embed_tokens.weight"][INFINITE, 3] = torch.inf
    for weight in (stored["lm_head.weight"], written.model.lm_head.weight.data):
        weight[[NAN, INFINITE]] = 0  # so that no greedy answer holds them
    write_shards(stored, written.folder)
    return written


@pytest.fixture(scope="module")
def shared_engine(checkpoint):
    return Engine(
        checkpoint.folder,
        drafts=3,
        block_size=128,
        max_num_batched_tokens=96,
        num_gpu_blocks_override=16,
        kv_offloading_size=HOST_BYTES / GIB,
        kv_transfer_config=transfer_config(),
    )


@pytest.fixture
def engine(shared_engine):
    assert shared_engine.llm.reset_prefix_cache(reset_connector=True)
    yield shared_engine
    shared_engine.drain()
    shared_engine.assert_nothing_is_held()
    assert_all_is_finite(shared_engine)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_all_is_finite(engine):
    host = list(engine.worker.connector.host_blocks.values()) if engine.worker.connector else []
    for array in jax.tree.leaves((engine.runner.caches.pages, engine.runner.caches.states, host)):
        assert np.isfinite(np.asarray(array)).all()


def reasons(outputs):
    return [output.outputs[0].finish_reason for output in outputs]


@pytest.mark.parametrize(("clean", "bad"), [(132, NAN), (132, INFINITE), (95, NAN), (128, NAN), (255, NAN), (292, NAN)])
def test_a_prompt_fails_each_time_and_those_that_share_its_start_are_right(engine, checkpoint, rng, clean, bad):
    prompt = [*tokens(rng, clean), bad, *tokens(rng, 292 - clean)]
    for _ in range(2):
        assert reasons(engine.generate((prompt, greedy(3)))) == ["error"]
        assert_all_is_finite(engine)
    sharers = [engine.generate((prompt[: clean - 2] + tokens(rng, 5), greedy(3)))[0] for _ in range(2)]
    assert_right(checkpoint, sharers)
    assert sharers[1].num_cached_tokens == (clean - 2) // 128 * 128


@pytest.mark.parametrize(("clean", "how"), list(itertools.product([132, 250], ["aborted", "preempted"])))
def test_a_prompt_that_is_stopped_before_it_fails_leaves_nothing_wrong_in_the_caches(
    engine, checkpoint, rng, clean, how
):
    """The step that holds the token is launched, and has not ended. The second case's chunk ends at a checkpoint."""
    prompt = [*tokens(rng, clean), NAN, *tokens(rng, 292 - clean)]
    name = engine.add(prompt, greedy(3))
    (rank,) = engine.ranks
    while not rank.running or rank.running[0].num_computed_tokens <= clean:
        engine.step()
    if how == "aborted":
        engine.llm.abort_request([name])
    else:
        rank._preempt_request(rank.running.pop(), 0.0)
    engine.drain()
    again, sharer = engine.generate((prompt, greedy(3)), (prompt[:130] + tokens(rng, 5), greedy(3)))
    assert reasons([again]) == ["error"]
    assert_right(checkpoint, [sharer])


def test_requests_that_wait_for_a_failing_prompt_or_arrive_during_it_get_no_text_from_it(engine, checkpoint, rng):
    prompt = [*tokens(rng, 200), NAN, *tokens(rng, 70)]
    names = []
    for _ in range(6):
        names += [engine.add(prompt, greedy(2)), engine.add(prompt[:190], greedy(2))]
        engine.step()
    engine.drain()
    outputs = [engine.finished.pop(name) for name in names]
    assert reasons(outputs[::2]) == ["error"] * 6
    assert_right(checkpoint, outputs[1::2])


def test_a_fault_that_does_not_recur_leaves_nothing_behind(engine, checkpoint, rng, monkeypatch):
    """The same tokens are sound the second time, so their hashes would find whatever the first had left."""
    vocabulary = engine.runner.weights.vocabulary
    mended = np.nan_to_num(np.asarray(vocabulary.embedding))
    mended[NAN] = checkpoint.model.model.embed_tokens.weight[NAN].detach()
    vocabulary = replace(vocabulary, embedding=jax.device_put(mended, vocabulary.embedding.sharding))
    prompt = [*tokens(rng, 250), NAN, *tokens(rng, 6)]
    for_prefill = {"extra_args": {"kv_transfer_params": dict(FOR_PREFILL)}}

    assert reasons(engine.generate((prompt, greedy(1, **for_prefill)))) == ["error"]
    assert not engine.worker.connector.offers._leases
    monkeypatch.setattr(engine.runner, "weights", replace(engine.runner.weights, vocabulary=vocabulary))
    assert_right(checkpoint, engine.generate((prompt, greedy(3))))


def test_an_answer_that_reaches_such_a_token_fails_there_and_its_neighbours_go_on(engine, checkpoint, rng):
    drawn = {"temperature": 1.0, "top_p": 0.9, "top_k": 100, "seed": 1}
    prompts = [tokens(rng, 125) for _ in range(3)]
    (alone,) = engine.generate((prompts[2], greedy(9, **drawn)))
    forced = greedy(9, **drawn, logit_bias={NAN: 100})
    first, failed, last = engine.generate(
        (prompts[0], greedy(9)), (prompts[1], forced), (prompts[2], greedy(9, **drawn))
    )
    assert (reasons([failed]), failed.outputs[0].token_ids) == (["error"], [NAN])
    assert_right(checkpoint, [first])
    assert last.outputs[0].token_ids == alone.outputs[0].token_ids


def spoil_drafts(engine, *requests):
    """Each request's drafts hold a bad token, at each place in turn."""
    places = itertools.cycle([(1, NAN), (2, INFINITE), (3, NAN)][: engine.runner.deployment.drafts])

    def spoil(_, inputs):
        place, inputs[place] = next(places)

    with after_each_draft(engine, spoil):
        return engine.generate(*requests)


def test_a_bad_draft_changes_nothing(engine, checkpoint, rng):
    outputs = spoil_drafts(engine, *((tokens(rng, length), greedy(30)) for length in (5, 110)))
    (later,) = engine.generate(([*outputs[1].prompt_token_ids, *outputs[1].outputs[0].token_ids], greedy(2)))
    assert later.num_cached_tokens == 128
    assert_right(checkpoint, [*outputs, later])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_the_pallas_kernels_keep_it_from_its_neighbours_in_a_tile(checkpoint, rng, ranks):
    """Three prompts fill one tile of 16 tokens. The bad one is in the middle, and a draft beside each answer is bad."""
    settings = {"kernels": "interpret", "placement": "round_robin"}
    engine = Engine(checkpoint.folder, drafts=1, data_parallel_size=ranks, additional_config=settings)
    prompts = [tokens(rng, 5), [*tokens(rng, 2), NAN, INFINITE, *tokens(rng, 2)], tokens(rng, 5)]
    first, failed, last = spoil_drafts(engine, *((prompt, greedy(3)) for prompt in prompts))
    assert reasons([first, failed, last]) == ["length", "error", "length"]
    assert_right(checkpoint, [first, last])
    assert_all_is_finite(engine)
