"""Images through the engine and against transformers."""

from unittest import mock

import jax
import numpy as np
import pytest
from vllm.sampling_params import RequestOutputKind

from tests.engines import Engine, chosen_logprobs, greedy
from tests.multimodal import IMAGE, noise, write_multimodal_checkpoint
from tests.oracle import FLOAT32_LIMIT
from vllm_ironwood.runner.plan import MultimodalItem, NewRequest, Sampling, StepPlan


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_multimodal_checkpoint(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def shared_engine(seeing):
    """Each rank has three pages, and an image of 300 tokens all but fills its encoder cache."""
    sizes = {"data_parallel_size": 2, "tensor_parallel_size": 2, "max_num_batched_tokens": 32, "max_model_len": 384}
    with mock.patch.dict("vllm_ironwood.plugin.config.deployment.CPU_ENCODER_CACHE_TOKENS", reference=320):
        return Engine(
            seeing.folder, drafts=2, block_size=128, num_gpu_blocks_override=4, prefill_context_parallel_size=2, **sizes
        )


@pytest.fixture
def engine(shared_engine):
    yield from shared_engine.as_new()


def run(engine, *requests, **settings):
    """Each request is a text, its images and its parameters."""
    for number, (text, images, params) in enumerate(requests):
        params.output_kind = RequestOutputKind.FINAL_ONLY
        media = {"multi_modal_data": {"image": images}} if images else {}
        engine.llm.add_request(str(number), {"prompt": text, **media, **settings}, params)
    engine.drain()
    return [engine.finished.pop(str(number)) for number in range(len(requests))]


def error(seeing, request, output):
    answer = output.outputs[0].token_ids
    return seeing.error(request[0], output.prompt_token_ids, answer, chosen_logprobs(output), images=request[1] or None)


def counting_encodes(engine):
    programs = engine.runner.programs
    return mock.patch.dict(programs, {name: mock.Mock(wraps=programs[name]) for name in programs if "encode" in name})


def encodes(engine):
    return sum(program.call_count for name, program in engine.runner.programs.items() if "encode" in name)


def test_a_crowd_on_starved_pools_matches_transformers_and_compiles_nothing(engine, seeing, caplog):
    """Chunks and their slices end inside images, requests are preempted, and images are evicted and come again."""
    rng = np.random.default_rng(0)
    images = [noise(rng, *size) for size in [(96, 160), (352, 320), (352, 320), (32, 640), (512, 384), (64, 64)]]
    requests = []
    for _ in range(20):
        own = [images[index] for index in rng.choice(len(images), rng.integers(3))]
        own = own[:1] if sum(image.width * image.height for image in own) > 2**18 else own
        text = "".join("x" * rng.integers(12) + IMAGE for _ in own) + " oak" * rng.integers(not own, 5)
        requests.append((text, own, greedy(int(rng.integers(1, 40)))))
    preempt = [mock.patch.object(rank, "_preempt_request", wraps=rank._preempt_request) for rank in engine.ranks]
    with preempt[0] as first, preempt[1] as second, jax.log_compiles(), engine.counting_steps() as steps:
        outputs = run(engine, *requests)
    assert first.called or second.called
    assert steps["split"] >= 3
    assert "Compiling" not in caplog.text
    assert max(error(seeing, *pair) for pair in zip(requests, outputs, strict=True)) < FLOAT32_LIMIT


def test_an_image_that_comes_again_is_not_encoded_again_whichever_cache_holds_it(engine, seeing, monkeypatch):
    monkeypatch.setattr(engine.core.scheduler.coordinator, "place", lambda _: engine.ranks[1])  # each has its own
    image = noise(np.random.default_rng(1), 480, 256)
    texts = f"{IMAGE} oak and so on, to a page's end", f"{IMAGE} oak and so on, to a page's end, and more", f"x{IMAGE}"
    requests = [(text, [image], greedy(4)) for text in texts]
    with counting_encodes(engine):
        outputs = [run(engine, request)[0] for request in requests]
        assert encodes(engine) == 1
        assert [output.num_cached_tokens for output in outputs] == [0, 128, 0]
        engine.llm.reset_encoder_cache()
        outputs.append(run(engine, requests[2])[0])
        assert encodes(engine) == 2
    assert max(error(seeing, *pair) for pair in zip([*requests, requests[2]], outputs, strict=True)) < FLOAT32_LIMIT


def test_a_key_that_comes_back_at_another_size_gives_up_its_rows_first(engine):
    """Clients may choose the keys."""
    runner = engine.runner
    rng = np.random.default_rng(5)

    def mm_item(key, tokens):
        return MultimodalItem(key, (1, 2, 2 * tokens), np.arange(tokens), rng.random((4 * tokens, 1536), np.float32))

    engine.llm.reset_encoder_cache()
    for name, mm_items in (("a", [mm_item("camera", 300)] * 2), ("b", [mm_item("other", 200), mm_item("camera", 64)])):
        requests = [NewRequest(f"{name}{r}", r, [0] * 300, 300, Sampling(), mm_items=mm_items) for r in (0, 1)]
        runner.update(StepPlan(admitted=requests, to_encode={r.id: [0] if name == "a" else [0, 1] for r in requests}))
    assert runner.table.encoder_cache._is_free.sum() == 2 * (320 - 264)
    runner.update(StepPlan(released=list(runner.table.req_idx_of)))
    engine.llm.reset_encoder_cache()


def test_prompt_logprobs_pass_through_an_image(engine, seeing):
    text = f"a{IMAGE} oak fern"
    images = [noise(np.random.default_rng(4), 224, 192)]
    (output,) = run(engine, (text, images, greedy(1, prompt_logprobs=0)))
    prompt, expected = seeing.logprobs(text, [], images=images)
    reported = [top[token].logprob for top, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    np.testing.assert_allclose(reported, expected[np.arange(len(prompt) - 1), prompt[1:]], atol=FLOAT32_LIMIT)


def test_an_image_that_is_too_large_fails_alone(engine, seeing):
    rng = np.random.default_rng(3)
    requests = [(IMAGE, [noise(rng, 608, 576)], greedy(2)), (IMAGE, [noise(rng, 64, 96)], greedy(2))]
    large, small = run(engine, *requests)
    assert (large.outputs[0].finish_reason, large.outputs[0].token_ids) == ("error", [])
    assert error(seeing, requests[1], small) < FLOAT32_LIMIT


@pytest.mark.parametrize("settings", [{"image_mean": [float("nan")] * 3}, {"rescale_factor": 1e36}], ids=str)
def test_pixels_that_would_give_nan_fail_alone(engine, seeing, settings):
    """The tower encodes a step's images together."""
    rng = np.random.default_rng(int("image_mean" in settings) + 6)
    bad = {"prompt": IMAGE, "multi_modal_data": {"image": noise(rng, 64, 64)}, "mm_processor_kwargs": settings}
    engine.llm.add_request("bad", bad, greedy(2))
    request = IMAGE, [noise(rng, 64, 96)], greedy(2)
    (sound,) = run(engine, request)
    assert sound.outputs[0].finish_reason == "length"
    assert error(seeing, request, sound) < FLOAT32_LIMIT
    assert engine.finished.pop("bad").outputs[0].finish_reason == "error"


def test_without_the_tower_nothing_of_it_is_loaded(seeing):
    engine = Engine(seeing.folder, language_model_only=True)
    assert engine.runner.weights.vision is None
    assert engine.runner.caches.encoder_cache is None
    request = " oak fern", [], greedy(3)
    assert error(seeing, request, run(engine, request)[0]) < FLOAT32_LIMIT
