"""What a checkpoint changes in the forward pass, through the engine and against transformers."""

import numpy as np
import pytest
import torch

from tests.checkpoint.loaded import SMALLEST
from tests.engines import Engine, assert_right, greedy, tokens
from tests.oracle import NEXT, read_shards, write_checkpoint, write_shards
from tests.recipes import RECIPES
from tests.turboquant import in_transformers
from vllm_ironwood.kernels.matrix import FP8


def answers(engine, *, lengths=(1, 21), max_tokens=6):
    rng = np.random.default_rng(0)
    engine.fill_caches_with_nan()
    return engine.generate(*((tokens(rng, length), greedy(max_tokens)) for length in lengths))


@pytest.mark.parametrize(
    ("stored_as", "flags"),
    [
        ({"fp8": True, "norm_topk_prob": False}, {"tensor_parallel_size": 2}),
        pytest.param({"with_draft": True}, {"data_parallel_size": 2, "drafts": 1}, marks=pytest.mark.thorough),
        pytest.param({"recipe": RECIPES["awq"]}, {"tensor_parallel_size": 4}, marks=pytest.mark.thorough),
    ],
    ids=["fp8", "bf16", "awq"],
)
def test_qwen3_next_matches_transformers(tmp_path, stored_as, flags):
    checkpoint = write_checkpoint(tmp_path, **NEXT | SMALLEST | {"num_attention_heads": 4}, **stored_as)
    assert "model.layers.0.linear_attn.in_proj_ba.weight" in read_shards(tmp_path)
    assert_right(checkpoint, answers(Engine(tmp_path, **flags)))


@pytest.mark.parametrize(
    "flags",
    [
        {"tensor_parallel_size": 2},
        pytest.param({"drafts": 1, "additional_config": {"kernels": "interpret"}}, marks=pytest.mark.thorough),
    ],
)
def test_stored_scales_keep_keys_and_values_within_fp8s_range(tmp_path, flags):
    """Without them the keys here would be clipped, and the first head's values clipped and the second's lost."""
    checkpoint = write_checkpoint(tmp_path, with_draft=True, **SMALLEST | {"num_key_value_heads": 2})
    stored = read_shards(tmp_path)
    attention = "model.layers.1.self_attn."
    sizes = torch.tensor([2.0**12, 2.0**-14])
    by_row = sizes.repeat_interleave(256)
    stored[attention + "v_proj.weight"] = stored[attention + "v_proj.weight"].float() * by_row[:, None]
    stored[attention + "o_proj.weight"] = stored[attention + "o_proj.weight"].float() / by_row
    for norm, size in (("k_norm", 2.0**10), ("q_norm", 2.0**-10)):
        stored[f"{attention}{norm}.weight"] = (1 + stored[f"{attention}{norm}.weight"].double()) * size - 1
    write_shards(stored | {attention + "k_scale": torch.tensor(2.0**10), attention + "v_scale": sizes}, tmp_path)

    outputs = answers(Engine(tmp_path, kv_cache_dtype="fp8", **flags))
    # The sizes are powers of two, so the pages hold what the original model's keys and values round to.
    with in_transformers(lambda *vectors: [np.float32(x.astype(FP8)) for x in vectors]):
        assert_right(checkpoint, outputs)
