"""Heads split over a rank's devices, through the engine and against transformers."""

import numpy as np
import pytest

from tests.engine.test_drafts import after_each_draft
from tests.engines import Engine, assert_right, greedy, tokens
from tests.model.test_family import errors
from tests.oracle import DENSE, FLOAT32_LIMIT, write_checkpoint
from vllm_ironwood.costs.dispatch import Exchange

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.mark.parametrize(("dp", "tp"), [pytest.param(1, 4, marks=pytest.mark.thorough), (2, 2)])
def test_an_fp8_mixture_with_caching_and_drafts_matches_transformers(tmp_path, dp, tp):
    """Under TP 4 its KV and key heads are repeated, and three devices get none of the shared expert's one block."""
    checkpoint = write_checkpoint(tmp_path, fp8=True, with_draft=True, **TWO_LAYERS)
    sizes = {"data_parallel_size": dp, "tensor_parallel_size": tp, "max_num_batched_tokens": 32}
    engine = Engine(checkpoint.folder, drafts=2, block_size=128, **sizes)
    assert errors(engine, checkpoint, (1, 70, 19), max_tokens=20).max() < FLOAT32_LIMIT

    prompt = tokens(np.random.default_rng(1), 140)
    seen = []
    text = prompt + engine.generate((prompt, greedy(10)))[0].outputs[0].token_ids
    with after_each_draft(engine, lambda computed, inputs: seen.append((computed, inputs[1:].tolist()))):
        (output,) = engine.generate((prompt, greedy(6)))
    assert output.num_cached_tokens == 128 and seen
    assert_right(checkpoint, [output])
    for computed, drafts in seen:
        logits = checkpoint.head.logits(checkpoint.model, text[: computed + 1], drafts)
        assert (logits.max(axis=1) - logits[range(2), drafts]).max() < FLOAT32_LIMIT


def test_a_dense_model_whose_width_is_no_multiple_of_a_block_matches_transformers(tmp_path):
    checkpoint = write_checkpoint(tmp_path, **DENSE | {"intermediate_size": 200}, **TWO_LAYERS)
    engine = Engine(tmp_path, data_parallel_size=2, tensor_parallel_size=4)
    assert errors(engine, checkpoint, (1, 70, 19), max_tokens=8).max() < FLOAT32_LIMIT


@pytest.mark.thorough
def test_shards_that_are_rescaled_for_fp8_activations_stay_near_transformers(tmp_path):
    checkpoint = write_checkpoint(tmp_path, fp8=True, **TWO_LAYERS)
    engine = Engine(tmp_path, dtype="bfloat16", tensor_parallel_size=4, additional_config={"precision": "fast"})
    assert engine.runner.weights.attention.out.takes_fp8
    assert errors(engine, checkpoint, (1, 40, 19), max_tokens=20).mean() < 0.2


@pytest.mark.thorough
def test_the_pallas_kernels_serve_one_rank_of_two_devices_in_the_interpreter(tmp_path):
    """The first step is dealt out for its sums, and the later ones are too small for that."""
    checkpoint = write_checkpoint(tmp_path, **TWO_LAYERS)
    flags = {"max_num_batched_tokens": 32, "additional_config": {"kernels": "interpret"}}
    engine = Engine(tmp_path, tensor_parallel_size=2, **flags)
    assert errors(engine, checkpoint, (1, 20), max_tokens=3).max() < FLOAT32_LIMIT


def test_tokens_that_go_by_all_to_all_match_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(Exchange, "prefers_all_to_all", True)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    checkpoint = write_checkpoint(tmp_path, **TWO_LAYERS)
    engine = Engine(tmp_path, data_parallel_size=2, tensor_parallel_size=2)
    assert errors(engine, checkpoint, (1, 40, 19), max_tokens=8).max() < FLOAT32_LIMIT


@pytest.mark.thorough
def test_the_pallas_kernels_serve_a_split_prompt_beside_a_decode_in_the_interpreter(tmp_path):
    checkpoint = write_checkpoint(tmp_path, **TWO_LAYERS)
    flags = {"prefill_context_parallel_size": 2, "additional_config": {"kernels": "interpret"}}
    engine = Engine(tmp_path, data_parallel_size=2, **flags)
    with engine.counting_steps() as steps:
        assert errors(engine, checkpoint, (1, 50), max_tokens=2).max() < FLOAT32_LIMIT
    assert steps["split beside others"] == 2
