"""Updates on engines that the everyday tests cannot afford: with a vision tower, other layouts, or a bucket."""

import copy
import itertools
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch

from tests.checkpoint import stand_ins
from tests.doctor.test_device_layouts import lower_column_major
from tests.engines import Engine, assert_right, chosen_logprobs, compilations, greedy, tokens
from tests.lora.adapters import LoraEngine, Tuned, write_adapter
from tests.multimodal import IMAGE, noise, write_multimodal_checkpoint
from tests.oracle import FLOAT32_LIMIT, write_checkpoint
from tests.small import END_THINK, THINK, TINY
from tests.updates.trainers import failing_midway, failures, push, reload, trained
from vllm_ironwood.plugin.worker.transports import transport_of


@pytest.mark.parametrize(
    ("backend", "changes", "remedy"),
    [
        *((name, {}, f"backend '{name}'.*inproc and sparse_disk") for name in ("nccl", "ipc", "sharded_rdt", "other")),
        ("inproc", {"nnodes": 2}, "use one host"),
        ("sparse_disk", {"load_format": "dummy"}, "remove --load-format dummy"),
    ],
)
def test_a_transport_that_cannot_work_is_refused_by_name(backend, changes, remedy):
    flags = SimpleNamespace(**{"backend": backend, "nnodes": 1, "load_format": "auto"} | changes)
    with pytest.raises(ValueError, match=remedy):
        transport_of(SimpleNamespace(weight_transfer_config=flags, parallel_config=flags, load_config=flags))


@pytest.mark.thorough
def test_an_image_is_encoded_again_after_an_update_and_refused_while_the_tower_is_random(tmp_path):
    old = write_multimodal_checkpoint(tmp_path)
    new = trained(old, seed=1)
    flags = {"max_num_batched_tokens": 64, "limit_mm_per_prompt": {"video": 0}, "async_scheduling": False}
    engine = Engine(tmp_path, load_format="dummy", enable_sleep_mode=True, drafts=1, **flags)
    image = noise(np.random.default_rng(0), 96, 64)
    text = f"oak {IMAGE} elm"

    def answer():
        engine.llm.add_request("image", {"prompt": text, "multi_modal_data": {"image": image}}, greedy(3))
        engine.drain()
        return engine.finished.pop("image")

    def error(checkpoint):
        output = answer()
        answered = output.prompt_token_ids, output.outputs[0].token_ids, chosen_logprobs(output)
        return checkpoint.error(text, *answered, images=[image])

    def text_of(checkpoint):
        return (pair for pair in checkpoint.model.named_parameters() if "visual" not in pair[0])

    push(engine, text_of(old))
    with failures(engine) as errors:
        assert answer().outputs[0].finish_reason == "error"
    assert "visual.*" in errors[0].message
    assert engine.generate(([1, 2, 3], greedy(2)))[0].outputs[0].finish_reason == "length"
    for checkpoint in (old, new):
        push(engine, checkpoint.model.named_parameters())
        assert error(checkpoint) < FLOAT32_LIMIT

    engine.llm.sleep(2)
    engine.llm.wake_up()
    push(engine, text_of(old))
    old.model.model.visual = new.model.model.visual
    assert error(old) < FLOAT32_LIMIT


@pytest.mark.thorough
def test_nothing_compiles_though_the_steps_take_the_weights_in_other_layouts(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_ironwood.runner.programs.lower_for", lower_column_major)
    old = write_checkpoint(tmp_path, **TINY)
    new = trained(old, seed=1)
    programs = {"compile_cache": str(tmp_path / "programs")}
    engine = Engine(tmp_path, enable_sleep_mode=True, tensor_parallel_size=2, additional_config=programs)
    request = tokens(np.random.default_rng(0), 20), greedy(3)

    def check(checkpoint):
        assert engine.runner.weights.attention.out.values.format.layout.major_to_minor == (2, 1, 0)
        assert_right(checkpoint, engine.generate(request))

    check(old)
    with compilations() as compiles:
        push(engine, new.model.named_parameters())
        check(new)
        engine.llm.sleep(1)
        engine.llm.wake_up()
        check(new)
        with pytest.raises(ConnectionError):
            push(engine, failing_midway(old.model))
        engine.llm.sleep(2)
        engine.llm.wake_up()
        reload(engine, tmp_path)
        check(old)
    assert not compiles


@pytest.mark.thorough
def test_each_token_has_its_routing_and_logprobs_once_though_an_update_and_sleep_interrupt_it(tmp_path):
    checkpoint = write_checkpoint(tmp_path, with_draft=True, **TINY)
    engine = Engine(tmp_path, drafts=2, enable_sleep_mode=True, enable_return_routed_experts=True)
    request = tokens(np.random.default_rng(0), 40), greedy(10, prompt_logprobs=0)

    def sleep():
        engine.llm.sleep(mode="keep")
        engine.llm.wake_up()

    (alone,) = engine.generate(request)
    for steps, interrupt in itertools.product(range(1, 8), (lambda: reload(engine, tmp_path), sleep)):
        name = engine.add(*request)
        for _ in range(steps):
            engine.step()
        interrupt()
        engine.drain()
        output = engine.finished[name]
        assert_right(checkpoint, [output])
        assert len(output.prompt_logprobs) == len(alone.prompt_logprobs)
        np.testing.assert_array_equal(output.outputs[0].routed_experts, alone.outputs[0].routed_experts)


@pytest.mark.thorough
def test_an_adapter_outlasts_sleep_and_applies_to_the_new_weights(tmp_path):
    old = write_checkpoint(tmp_path, **TINY)
    tuned = write_adapter(old, tmp_path / "adapter", seed=0)
    engine = LoraEngine(tmp_path, enable_sleep_mode=True)
    prompt = tokens(np.random.default_rng(0), 20)
    engine.check((prompt, greedy(3), tuned))
    running = engine.add(prompt, greedy(8), tuned.request)
    for _ in range(4):
        engine.step()
    engine.llm.sleep(mode="keep")
    engine.llm.wake_up()
    engine.drain()
    assert_right(tuned.oracle, [engine.finished[running]])

    new = trained(old, seed=1)
    push(engine, new.model.named_parameters())
    oracle = replace(new, model=peft.PeftModel.from_pretrained(new.model, tuned.folder))
    engine.check((prompt, greedy(3), Tuned(oracle, tuned.request)))


@pytest.mark.thorough
def test_weights_are_reloaded_from_a_bucket(tmp_path, monkeypatch):
    old = write_checkpoint(tmp_path, **TINY)
    new = trained(old, seed=1)
    engine = Engine(tmp_path)
    bucket = tmp_path / "bucket"
    new.model.save_pretrained(bucket / "step-1")
    config = shutil.copytree(bucket / "step-1", bucket / "other") / "config.json"
    config.write_text(config.read_text().replace('"num_experts_per_tok": 2', '"num_experts_per_tok": 3'))
    with stand_ins.serving(stand_ins.CloudStorage, bucket) as server:
        for name, value in stand_ins.google_variables(server).items():
            monkeypatch.setenv(name, value)
        reload(engine, f"gs://{stand_ins.BUCKET}/step-1")
        for folder, reason in ("absent", r"holds no \.safetensors"), ("other", "is of another model"):
            with pytest.raises(ValueError, match=f"{reason}.* Nothing has changed"):
                reload(engine, f"gs://{stand_ins.BUCKET}/{folder}")
    assert_right(new, engine.generate((tokens(np.random.default_rng(0), 20), greedy(3))))


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["data_parallel_size", "tensor_parallel_size"])
def test_a_rollout_with_every_feature_runs_on_the_interpreted_kernels(tmp_path, layout):
    old = write_checkpoint(tmp_path, **TINY, with_draft=True)
    tuned = write_adapter(old, tmp_path / "adapter", seed=0)
    flags = {"reasoning_parser": "qwen3", "logprobs_mode": "processed_logprobs", "enable_return_routed_experts": True}
    flags |= {"enable_sleep_mode": True, "additional_config": {"kernels": "interpret"}, layout: 2}
    engine = LoraEngine(tmp_path, drafts=1, **flags)
    new = trained(old, seed=1)
    engine.llm.sleep(level=2)
    engine.llm.wake_up()
    push(engine, new.model.named_parameters())
    engine.llm.sleep(level=1)
    engine.llm.wake_up()

    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(new.model), tuned.folder).get_base_model()
    prompt = [5, 6, 7, THINK]
    wanted = {"logprobs": None, "logprob_token_ids": [9, 300], "prompt_logprob_token_ids": [[1], [2], [3]]}
    params = partial(greedy, 3, temperature=0.5, seed=0, thinking_token_budget=2, **wanted)
    outputs = engine.generate((prompt, params(), None), (prompt, params(), tuned.request))
    for oracle, output in zip((new, replace(new, model=adapted)), outputs, strict=True):
        (answer,) = output.outputs
        assert (answer.token_ids[2], answer.logprobs[2][END_THINK].logprob) == (END_THINK, 0)
        inputs = [*prompt, *answer.token_ids[:-1]]
        logits = torch.from_numpy(oracle.logits(inputs))
        named = [[step[token].logprob for token in (9, 300)] for step in answer.logprobs[:2]]
        np.testing.assert_allclose(named, (logits / 0.5).log_softmax(-1)[3:5, [9, 300]], atol=FLOAT32_LIMIT)
        in_prompt = logits.log_softmax(-1)[[0, 1, 2], [1, 2, 3]]
        np.testing.assert_allclose(output.prompt_token_id_logprobs[:, 0], in_prompt, atol=FLOAT32_LIMIT)
        oracle.assert_routed(inputs, answer.routed_experts)
