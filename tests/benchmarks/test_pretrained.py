import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3_5MoeForCausalLM

from benchmarks.pretrained import convert, cuda, engine
from benchmarks.pretrained.__main__ import measure, save
from benchmarks.pretrained.chat import check_answer
from benchmarks.pretrained.metrics import Scores, mean_and_margin, score, summarise
from benchmarks.pretrained.recordings import Recording, check_against_original, original_logprobs
from benchmarks.pretrained.text import OTHER, PLACES, PROSE, Document, make_documents
from training.export import IN_FP8, one_tensor_per_expert, quantise
from vllm_ironwood.costs.precision import USUAL_PRECISION
from vllm_ironwood.kernels.attention import turboquant
from vllm_ironwood.specs.codecs import CODECS
from vllm_ironwood.specs.config import read_model

VOCAB = 64


@pytest.fixture(scope="module")
def llama():
    """No size is a whole block, attention is sharp, and the weights are bfloat16 numbers, as SmolLM2's are."""
    sizes = {"hidden_size": 96, "intermediate_size": 1100, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=VOCAB, num_hidden_layers=2, head_dim=64, initializer_range=0.15, **sizes)
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        weight.copy_(weight.bfloat16())
    return model


def random_documents(count, tokens):
    roles = np.array([PROSE] * (tokens - 1) + [0])
    return [Document(token_ids, roles) for token_ids in np.random.default_rng(0).integers(VOCAB, size=(count, tokens))]


def write_recording(path, llama, documents, *, sharpen=1.0):
    arrays = {"token_ids": np.concatenate([document.token_ids for document in documents])}
    for index, document in enumerate(documents):
        token_ids = torch.tensor(document.token_ids)
        hidden = sharpen * llama.model(token_ids[None, :-1]).last_hidden_state[0]
        arrays[f"hidden_{index}"] = hidden.numpy()
        arrays[f"logprobs_{index}"] = llama.lm_head(hidden)[-1:].log_softmax(1)[:, token_ids[-1]].numpy()
    np.savez(path, **arrays)
    return Recording(path, documents)


def test_the_bf16_checkpoint_gives_the_llamas_logits(llama, tmp_path):
    convert.write_checkpoint(llama, tmp_path, fp8=False)
    mixture = Qwen3_5MoeForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    token_ids = torch.tensor(random_documents(1, 40)[0].token_ids[None])
    torch.testing.assert_close(mixture(token_ids).logits, llama(token_ids).logits, atol=1e-4, rtol=0)


def test_the_fp8_checkpoint_is_the_bf16_one_rounded_in_blocks(llama, tmp_path):
    for name in ("bf16", "fp8"):
        convert.write_checkpoint(llama, tmp_path / name, fp8=name == "fp8")
    plain, stored = (load_file(tmp_path / name / "model.safetensors") for name in ("bf16", "fp8"))
    for name, weight in plain.items():
        if (scales := stored.get(f"{name}_scale_inv")) is None:
            assert torch.equal(stored[name], weight)
            continue
        scales = torch.kron(scales.float(), torch.ones(128, 128))
        # Half a step of E4M3, among its normal numbers and among its subnormal ones.
        assert ((stored[name].float() * scales - weight).abs() <= weight.abs() / 16 + scales / 1024).all()
    model = read_model(json.loads((tmp_path / "fp8/config.json").read_text()))
    assert all(model.quantization.held(path).is_fp8 for path in ("attention.key", "feed_forward.experts.down"))


def test_the_emulation_rounds_each_group_of_activations_by_its_own_largest():
    """E4M3 has steps of 32 from 256 to 448, and nothing between 0 and 2^-9. The third group is all zeros."""
    x, expected = torch.zeros(2, 3, 128)
    x[0, :4], expected[0, :4] = torch.tensor([[-448, 300, 310, 0.0009], [-448, 288, 320, 0]])
    x[1, :2], expected[1, :2] = torch.tensor([[448, 300], [448, 288]]) / 2**20
    torch.testing.assert_close(cuda.round_in_groups(x.flatten()), expected.flatten(), rtol=1e-6, atol=0)


def test_the_emulation_is_the_stored_model_but_for_its_activations(llama, tmp_path, monkeypatch):
    """The reference is transformers' own model, experts and all, in float32 on the decoded weights."""
    convert.write_checkpoint(llama, tmp_path, fp8=True)
    emulation = cuda.load_emulation(tmp_path)
    exact = convert.to_mixture(llama).requires_grad_(False)
    exact.model.rotary_emb = type(exact.model.rotary_emb)(exact.config)  # the converter leaves it without data
    for name, weight in one_tensor_per_expert(exact.state_dict()).items():
        if IN_FP8.search(name):
            values, scales = quantise(weight)
            weight.copy_(values.float() * scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1))
    token_ids = torch.tensor(random_documents(1, 16)[0].token_ids[None])
    expected = exact(token_ids).logits

    @torch.no_grad()
    def error():
        return (emulation(token_ids).logits - expected).norm() / expected.norm()

    rounded = error()
    monkeypatch.setattr(cuda, "round_in_groups", torch.Tensor.float)
    assert error() < 0.03
    assert 0.03 < rounded < 0.3  # bfloat16 has four more bits than FP8


def test_the_wider_heads_lose_as_much_to_turboquant_as_the_llamas_own(llama):
    x = torch.randn(512, 128, generator=torch.Generator().manual_seed(0))
    narrow = llama.model.layers[0].self_attn
    wide = convert.to_mixture(llama).requires_grad_(False).model.layers[1].self_attn

    def errors(attention):
        """Of the first head's keys and values, in the 64 coordinates that are read."""
        codec = CODECS["turboquant_3bit_nc"]
        turns = turboquant.rotations(attention.head_dim)
        inputs = x[:, : attention.k_proj.in_features]
        k, v = (project(inputs)[:, : attention.head_dim].numpy() for project in (attention.k_proj, attention.v_proj))
        rotated = jax.jit(lambda k, v: turboquant.decode(codec, turns, *turboquant.encode(codec, turns, k=k, v=v)))(
            k, v
        )
        restored = np.stack(rotated).swapaxes(1, 2) @ turns[turboquant.VECTORS]
        exact = np.stack([k, v])[..., :64]
        return np.square(restored[..., :64] - exact).sum((1, 2)) / np.square(exact).sum((1, 2))

    np.testing.assert_allclose(errors(wide), errors(narrow), rtol=0.1)  # zeros in the padding would halve them


def test_each_needle_asks_for_the_number_that_its_place_was_given():
    tokenizer = SimpleNamespace(encode=lambda text, **_: list(text.encode()))
    documents = make_documents(tokenizer)
    assert sum((document.roles == PROSE).sum() for document in documents) >= 8000
    for document in documents:
        text = bytes(document.token_ids.tolist())
        for needle, place in enumerate(PLACES):
            answer = bytes(document.token_ids[document.roles == needle].tolist())
            assert len(answer) == 5
            assert text.count(f"{place} is ".encode() + answer) == 2


def test_scores_are_those_worked_out_by_hand():
    document = Document(np.array([0, 0, 1, 1, 0, 0, 1]), np.array([OTHER, PROSE, PROSE, OTHER, 0, 1, 1]))
    baseline = torch.tensor([0.8, 0.6, 0.5, 0.5, 0.5, 0.5])  # the probability of token 0
    variant = torch.tensor([0.4, 0.9, 0.99, 0.7, 0.7, 0.7])
    baseline, variant = (torch.stack([first, 1 - first], dim=1).log() for first in (baseline, variant))
    assert vars(score(document, variant, baseline=baseline)) == pytest.approx(
        {
            "loss": -math.log(0.4 * 0.1) / 2,
            "excess_loss": math.log(0.8 * 0.4 / (0.4 * 0.1)) / 2,
            "kl": (0.8 * math.log(2) + 0.2 * math.log(1 / 3) + 0.6 * math.log(2 / 3) + 0.4 * math.log(4)) / 2,
            "same_top_token": 0.5,
            "needles_recalled": 1,  # the second has one token wrong
            "needles": 2,
        }
    )


def test_a_margin_is_students_at_95_percent():
    assert mean_and_margin([1, 2, 6]) == pytest.approx((3, 4.303 * math.sqrt(7 / 3)), rel=1e-3)


def test_perplexity_is_the_geometric_mean_over_the_documents():
    first = Scores(math.log(2), math.log(1.1), kl=0.1, same_top_token=0.9, needles_recalled=1, needles=4)
    figures = summarise([first, replace(first, loss=math.log(8), needles_recalled=2)])
    assert figures["perplexity"] == pytest.approx(4)
    assert figures["perplexity_change"] == pytest.approx(0.1)
    assert figures["perplexity_change_margin"] == 0
    assert figures["recall"] == 3 / 8


def test_a_variant_is_compared_with_float32_and_with_its_own_weights_in_float32(llama, tmp_path):
    documents = random_documents(2, 8)
    recordings = {
        name: write_recording(tmp_path / f"{name}.npz", llama, documents, sharpen=sharpen)
        for name, sharpen in {"float32": 1, "fp8_weights_float32": 2, "fast": 2}.items()
    }
    exact, weights, fast = measure(recordings, documents, llama)
    assert exact["kl"] == 0
    assert fast["same_weights_kl"] == 0
    assert fast["kl"] == weights["kl"]
    assert weights["kl"] > 0.1


def test_the_recorded_default_is_within_one_and_a_half_times_the_kl_of_cudas_arithmetic():
    results = json.loads(Path(__file__).parents[2].joinpath("benchmarks/results/pretrained.json").read_text())
    kl = {row["case"]: row["same_weights_kl"] for row in results}
    assert kl[USUAL_PRECISION] < 1.5 * kl["cuda_emulation"] < kl["fast"]


def test_saving_one_variant_keeps_the_others(tmp_path):
    path = tmp_path / "results.json"
    save([{"case": "fast", "kl": 1}, {"case": "bfloat16", "kl": 2}], path)
    save([{"case": "fast", "kl": 3}], path)
    assert json.loads(path.read_text()) == [{"case": "bfloat16", "kl": 2}, {"case": "fast", "kl": 3}]


def test_a_recording_that_is_stale_or_wrong_is_refused(llama, tmp_path):
    documents = random_documents(2, 8)
    recording = write_recording(tmp_path / "float32.npz", llama, documents, sharpen=1.01)
    with pytest.raises(SystemExit, match="another text"):
        Recording(recording.path, documents[::-1])
    with pytest.raises(SystemExit, match="that vLLM returned differ"):
        recording.logprobs(0, llama.lm_head.weight * 1.1)
    with pytest.raises(SystemExit, match="the original model differ"):
        check_against_original(recording, llama)


@pytest.mark.parametrize("error", [0.002, math.nan])
def test_a_chat_fails_on_one_wrong_logprob(llama, error):
    logprobs = llama(torch.tensor([[5, 6, 7, 8]])).logits[0, 2:].log_softmax(1)

    def entry(position, token):
        return {"token": f"token_id:{token}", "logprob": logprobs[position, token].item()}

    answer = [entry(position, token) | {"top_logprobs": [entry(position, 1)]} for position, token in enumerate([8, 9])]
    assert check_answer(answer, [5, 6, 7], llama) < 1e-5
    answer[1]["top_logprobs"][0]["logprob"] += error
    with pytest.raises(SystemExit, match="The server and the original model differ"):
        check_answer(answer, [5, 6, 7], llama)


@pytest.mark.thorough
def test_the_engines_recording_gives_the_llamas_logprobs_over_the_whole_vocabulary(llama, tmp_path):
    convert.write_checkpoint(llama, tmp_path, fp8=False)
    documents = random_documents(2, 40)
    flags = {"dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    engine.record(tmp_path / "float32.npz", tmp_path, documents, flags)
    recording = Recording(tmp_path / "float32.npz", documents)
    for index, document in enumerate(documents):
        expected = original_logprobs(llama, document.token_ids)
        torch.testing.assert_close(recording.logprobs(index, llama.lm_head.weight), expected, atol=1e-4, rtol=0)
