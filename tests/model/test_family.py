"""Each kind of checkpoint and each numerical mode, through the engine and against transformers."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextTopKRouter

from tests.engines import Engine, chosen_logprobs, greedy, tokens
from tests.oracle import DENSE, FLOAT32_LIMIT, write_checkpoint
from tests.recipes import RECIPES
from tests.small import small_config
from vllm_ironwood.model.rotary import Rotation
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.model import AttentionSpec

YARN = small_config()["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def errors(engine, checkpoint, lengths, max_tokens):
    rng = np.random.default_rng(0)
    engine.fill_caches_with_nan()
    outputs = engine.generate(*((tokens(rng, length), greedy(max_tokens)) for length in lengths))
    return np.concatenate(
        [checkpoint.errors(out.prompt_token_ids, out.outputs[0].token_ids, chosen_logprobs(out)) for out in outputs]
    )


def test_a_dense_model_with_tied_embeddings_yarn_a_draft_and_a_partial_last_block_matches_transformers(tmp_path):
    layer_types = (["linear_attention"] * 2 + ["full_attention"]) * 2 + ["linear_attention"]
    shape = {"num_attention_heads": 3, "num_key_value_heads": 1, "linear_num_value_heads": 6}
    shape |= {
        "num_hidden_layers": 7,
        "layer_types": layer_types,
        "rope_parameters": YARN,
        "max_position_embeddings": 128,
    }
    checkpoint = write_checkpoint(tmp_path, **DENSE, **shape, tie_word_embeddings=True, with_draft=True)
    engine = Engine(tmp_path, async_scheduling=False, drafts=1, hf_overrides={"rope_parameters": YARN})
    assert errors(engine, checkpoint, (1, 40, 19), max_tokens=20).max() < FLOAT32_LIMIT


def test_a_bf16_mixture_with_fused_experts_stays_near_transformers_in_bfloat16(tmp_path):
    checkpoint = write_checkpoint(tmp_path, with_vision=True)
    engine = Engine(tmp_path, dtype="bfloat16", data_parallel_size=2)
    assert FLOAT32_LIMIT < errors(engine, checkpoint, (1, 40, 19), max_tokens=20).mean() < 0.05


def test_a_mix_of_nvfp4_and_fp8_without_norm_topk_prob_matches_transformers_under_tp_with_a_draft(tmp_path):
    routing = {"num_experts": 4, "norm_topk_prob": False}
    checkpoint = write_checkpoint(tmp_path, recipe=RECIPES["modelopt_mixed"], with_draft=True, **routing)
    engine = Engine(tmp_path, tensor_parallel_size=2, drafts=1)
    # transformers' Qwen3.5 router always renormalises; its Qwen3-Next router reads the key.
    assert errors(engine, checkpoint, (19,), max_tokens=2).max() > 10 * FLOAT32_LIMIT
    for layer in checkpoint.model.model.layers:
        router = Qwen3NextTopKRouter(checkpoint.model.config)
        router.weight = layer.mlp.gate.weight
        layer.mlp.gate = router
    assert errors(engine, checkpoint, (1, 40, 19), max_tokens=8).max() < FLOAT32_LIMIT


@pytest.mark.thorough
def test_an_mxfp4_checkpoint_is_served_under_tensor_parallelism_with_a_draft_in_the_interpreter(tmp_path):
    checkpoint = write_checkpoint(tmp_path, recipe=RECIPES["compressed_mxfp4"], with_draft=True)
    engine = Engine(tmp_path, tensor_parallel_size=2, drafts=1, additional_config={"kernels": "interpret"})
    assert errors(engine, checkpoint, (1, 20), max_tokens=3).max() < FLOAT32_LIMIT


def test_every_shortcut_at_once_stays_near_transformers(checkpoint):
    engine = Engine(
        checkpoint.folder,
        dtype="bfloat16",
        data_parallel_size=2,
        kv_cache_dtype="fp8",
        mamba_ssm_cache_dtype="bfloat16",
    )
    assert engine.runner.weights.feed_forward.experts.gate.takes_fp8
    assert errors(engine, checkpoint, (1, 40, 19), max_tokens=20).mean() < 0.2


def test_the_pallas_kernels_serve_requests_in_the_interpreter(checkpoint):
    engine = Engine(
        checkpoint.folder, data_parallel_size=2, replayssm_buffer_len=2, additional_config={"kernels": "interpret"}
    )
    assert errors(engine, checkpoint, (1, 20, 3), max_tokens=4).max() < FLOAT32_LIMIT


def test_the_oracle_notices_a_small_error_in_one_layer(checkpoint):
    prompt = tokens(np.random.default_rng(0), 40)
    right = checkpoint.logprobs(prompt[:1], prompt[1:])
    rate = checkpoint.model.model.layers[0].linear_attn.A_log.data
    original = rate.clone()
    rate *= 1.01
    try:
        assert np.abs(checkpoint.logprobs(prompt[:1], prompt[1:]) - right).max() > 5 * FLOAT32_LIMIT
    finally:
        rate.copy_(original)


@pytest.mark.parametrize("sections", [[11, 11, 10], [20, 6, 6]])
def test_rotary_positions_follow_all_three_axes_as_in_transformers(checkpoint, sections):
    positions = np.random.default_rng(0).integers(50, size=(3, 9))
    theirs = type(checkpoint.model.model.rotary_emb)(checkpoint.model.config)
    theirs.mrope_section = sections
    cos, sin = theirs(torch.zeros(1), torch.from_numpy(positions)[:, None])
    ours = Rotation.at(positions, AttentionSpec(4, 2, 256, 64, rope_theta=1e7, rope_sections=tuple(sections)))
    np.testing.assert_allclose(ours.cos[:, 0], cos[0, :, :32], atol=1e-5)
    np.testing.assert_allclose(ours.sin[:, 0], sin[0, :, :32], atol=1e-5)


@pytest.mark.parametrize("changes", [{}, {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.5}])
def test_yarn_turns_positions_up_to_a_million_as_in_transformers(checkpoint, changes):
    config = small_config() | {"rope_parameters": YARN | {"original_max_position_embeddings": 262144} | changes}
    positions = np.tile([1, 50, 4000, 262144, 1009999], (3, 1))
    theirs = type(checkpoint.model.model.rotary_emb)(transformers.AutoConfig.for_model(**config))
    cos, _ = theirs(torch.zeros(1), torch.from_numpy(positions)[:, None])
    ours = Rotation.at(positions, read_model(config).attention)
    # An angle is a float32 product, and the two sides' frequencies may differ in their last bits.
    angles = positions[0, :, None] * theirs.inv_freq.numpy()
    np.testing.assert_array_less(np.abs(ours.cos[:, 0] - cos[0, :, :32].numpy()), 1e-6 + 2**-21 * angles)
