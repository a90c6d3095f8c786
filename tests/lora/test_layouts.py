"""Adapters beside other models, formats, layouts and kernels, against PEFT."""

import itertools

import numpy as np
import pytest
import torch

from tests.engines import assert_right, chosen_logprobs, greedy, tokens
from tests.lora.adapters import LoraEngine, Tuned, new_request, rewrite, write_adapter
from tests.multimodal import IMAGE, noise, write_multimodal_checkpoint
from tests.oracle import DENSE, FLOAT32_LIMIT, NEXT, write_checkpoint
from tests.recipes import RECIPES
from tests.small import TINY
from vllm_ironwood.checkpoint.adapters.read import MOST_GAIN

pytestmark = pytest.mark.thorough

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
INTERPRET = {"additional_config": {"kernels": "interpret"}}


@pytest.mark.parametrize(
    ("stored_as", "flags"),
    [
        (DENSE | HEADS, {"tensor_parallel_size": 4}),  # each KV and key head twice, and a padded MLP
        (DENSE | HEADS | {"fp8": True, "with_vision": True}, {"data_parallel_size": 2, "tensor_parallel_size": 2}),
        (NEXT | HEADS | {"fp8": True}, {"tensor_parallel_size": 2}),
        (HEADS | {"recipe": RECIPES["compressed_nvfp4"]}, {"tensor_parallel_size": 2}),
        ({"recipe": RECIPES["awq"], "num_hidden_layers": 5, "layer_types": [*TINY["layer_types"] * 3][:5]}, {}),
    ],
    ids=["dense", "dense fp8", "fused projections", "nvfp4", "awq"],
)
def test_two_adapters_and_none_match_peft(tmp_path, rng, stored_as, flags):
    checkpoint = write_checkpoint(tmp_path, **TINY | stored_as)
    # On Qwen3-Next, PEFT takes the MLP's names to mean the routed experts too.
    is_next = stored_as.get("model_type") == NEXT["model_type"]
    modules = r".*_attn\.\w+_proj\w*" if is_next else "all-linear"
    first = write_adapter(checkpoint, tmp_path / "first", seed=1, target_modules=modules)
    second = write_adapter(checkpoint, tmp_path / "second", seed=2, target_modules=modules, r=3, use_rslora=True)
    engine = LoraEngine(tmp_path, **flags)
    engine.fill_caches_with_nan()
    models = {1: first, 21: second, 9: Tuned(checkpoint), 18: first}
    engine.check(*((tokens(rng, length), greedy(5), tuned) for length, tuned in models.items()))


def test_held_and_split_prompts_keep_their_adapters_on_the_ranks_that_they_borrow(checkpoint, base, adapters, rng):
    flags = {"data_parallel_size": 4, "prefill_context_parallel_size": 4, "prefill_hold_max_wait": 1000}
    engine = LoraEngine(checkpoint.folder, max_num_batched_tokens=48, max_loras=3, block_size=128, **flags)
    engine.fill_caches_with_nan()
    models = itertools.cycle([base, *adapters])
    sent = {}
    with engine.counting_steps() as counts:
        # So small a model's prompts are held only if their wait counts for little, and split only if it counts.
        for ttft_weight, decodes, lengths in (1e-3, 8, [40, 30, 60]), (1, 2, [300, 170, 260]):
            engine.core.scheduler.coordinator._hold._ttft_weight = ttft_weight
            for length in [3] * decodes + lengths:
                tuned = next(models)
                for _ in range(6 * (length > 3)):
                    engine.step()
                sent[engine.add(tokens(rng, length), greedy(40 if length == 3 else 3), tuned.request)] = tuned
            engine.drain()
    assert counts["held"] and counts["split beside others"]
    for name, tuned in sent.items():
        assert_right(tuned.oracle, [engine.finished[name]])


def test_on_the_interpreted_kernels_the_largest_allowed_adapter_leaves_its_neighbours_right(
    checkpoint, base, adapters, rng, tmp_path
):
    def enlarged(stored):
        """Each pair has a single direction, so its norm is all that the limit allows."""
        sizes = {"A": 1, "B": 0.99 * MOST_GAIN / 2}
        return {name: torch.full_like(own, sizes[name[-8]] / own.numel() ** 0.5) for name, own in stored.items()}

    loud = new_request(rewrite(adapters[0].folder, tmp_path / "loud", tensors=enlarged))
    engine = LoraEngine(checkpoint.folder, max_num_batched_tokens=32, **INTERPRET)
    engine.fill_caches_with_nan()
    assert engine.llm.add_lora(loud)
    engine.add(tokens(rng, 7), greedy(3), loud)
    engine.check((tokens(rng, 9), greedy(3), adapters[1]), (tokens(rng, 5), greedy(3), base))


def test_in_bfloat16_an_answer_is_far_nearer_to_its_adapters_than_to_the_base_models(checkpoint, adapters, rng):
    prompt = tokens(rng, 20)
    (output,) = LoraEngine(checkpoint.folder, dtype="bfloat16").generate((prompt, greedy(30), adapters[0].request))
    answer = prompt, output.outputs[0].token_ids, chosen_logprobs(output)
    assert 5 * np.median(adapters[0].oracle.errors(*answer)) < np.median(checkpoint.errors(*answer))


def test_an_image_is_answered_by_its_requests_adapter(tmp_path, rng):
    checkpoint = write_multimodal_checkpoint(tmp_path)
    tuned = write_adapter(checkpoint, tmp_path / "adapter", seed=1)
    engine = LoraEngine(tmp_path, max_num_batched_tokens=64, limit_mm_per_prompt={"video": 0})
    text = f"oak {IMAGE} elm"
    image = noise(rng, 96, 64)
    models = {"tuned": tuned, "base": Tuned(checkpoint)}
    for name, model in models.items():
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        engine.llm.add_request(name, prompt, greedy(4), lora_request=model.request)
    engine.drain()
    for name, model in models.items():
        output = engine.finished[name]
        answer = output.prompt_token_ids, output.outputs[0].token_ids, chosen_logprobs(output)
        assert model.oracle.error(text, *answer, images=[image]) < FLOAT32_LIMIT
