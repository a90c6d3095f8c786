"""One engine with two ranks of two devices, FP8 weights, drafts, two slots, offload and the hand-over."""

import shutil

import msgspec
import numpy as np
import pytest
from vllm.exceptions import LoRAAdapterNotFoundError

from tests.engine.test_handover import record_errors, with_params
from tests.engines import (
    HOST_BYTES,
    after_each_draft,
    assert_right,
    chosen_logprobs,
    compilations,
    greedy,
    tokens,
    transfer_config,
)
from tests.lora.adapters import WEIGHTS, LoraEngine, Tuned, new_request, rewrite
from tests.oracle import FLOAT32_LIMIT
from tests.proxy import FOR_PREFILL
from vllm_ironwood.costs.memory import adapter_bytes
from vllm_ironwood.specs import GIB

BLOCK = 128


@pytest.fixture(scope="module")
def shared_engine(checkpoint):
    return LoraEngine(
        checkpoint.folder,
        drafts=1,
        data_parallel_size=2,
        tensor_parallel_size=2,
        max_num_seqs=3,
        max_num_batched_tokens=32,
        max_model_len=384,
        block_size=BLOCK,
        num_gpu_blocks_override=5,
        additional_config={"placement": "round_robin"},
        kv_offloading_size=HOST_BYTES / GIB,
        kv_transfer_config=transfer_config(),
        disable_log_stats=False,
    )


@pytest.fixture
def engine(shared_engine):
    assert shared_engine.llm.reset_prefix_cache(reset_connector=True)
    yield from shared_engine.as_new()
    for lora_id in shared_engine.llm.list_loras():
        shared_engine.llm.remove_lora(lora_id)


@pytest.fixture
def errors(engine, monkeypatch):
    return record_errors(engine, monkeypatch)


def copy_of(tuned, folder):
    return Tuned(tuned.oracle, new_request(shutil.copytree(tuned.folder, folder)))


def in_place(request):
    return msgspec.structs.replace(request, load_inplace=True)


def test_more_adapters_than_slots_and_none_share_steps_match_peft_and_compile_nothing(engine, base, adapters, rng):
    models = [base, *adapters, *reversed(adapters), base]
    cases = [(tokens(rng, 1 + 7 * index), greedy(6), tuned) for index, tuned in enumerate(models)]
    with compilations() as compiled:
        outputs = engine.check(*cases)
    assert not compiled
    for output in outputs[1:-1]:  # or the test would pass with no adapter at all
        answer = output.outputs[0].token_ids
        assert base.oracle.errors(output.prompt_token_ids, answer, chosen_logprobs(output)).max() > 100 * FLOAT32_LIMIT


def test_the_memory_plan_counts_what_a_device_holds(engine):
    held = sum(half.addressable_shards[0].data.nbytes for pair in engine.runner.adapters.values() for half in pair)
    assert held == engine.worker.memory.adapter_bytes == adapter_bytes(engine.worker.deployment) > 0


def test_a_prefix_is_hit_only_by_the_adapter_that_computed_it(engine, base, adapters, rng, tmp_path):
    """The ranks take turns, so a hit on the next request comes from host memory, and on the one after from the rank."""
    prompt = tokens(rng, BLOCK + 5)

    def hit(tuned):
        (output,) = engine.check((prompt, greedy(2), tuned))
        return output.num_cached_tokens

    first = copy_of(adapters[0], tmp_path / "policy")
    assert [hit(tuned) for tuned in (base, first, first, first)] == [0, 0, BLOCK, BLOCK]
    rewrite(adapters[1].folder, first.folder)
    assert hit(first) == BLOCK  # new files change nothing until they are loaded
    assert engine.llm.add_lora(in_place(first.request))
    second = Tuned(adapters[1].oracle, first.request)
    assert [hit(tuned) for tuned in (second, second, base)] == [0, BLOCK, BLOCK]


def test_a_prompt_is_handed_over_only_to_the_same_adapter(engine, adapters, rng, errors, tmp_path):
    prompt = tokens(rng, 20)
    tuned = copy_of(adapters[0], tmp_path / "policy")
    name = engine.add(prompt, with_params(FOR_PREFILL, 1), tuned.request)
    while name not in engine.finished:
        engine.step()
    params = engine.finished.pop(name).kv_transfer_params
    rewrite(adapters[1].folder, tuned.folder)
    for other in (None, in_place(tuned.request)):
        name = engine.add(prompt, with_params(params, 4), other)
        while name not in engine.finished:
            engine.step()
        assert engine.finished.pop(name).outputs[0].finish_reason == "error"
        assert "does not have this prompt" in errors.pop()
    before = engine.metric("external_prefix_cache_hits")
    engine.check((prompt, with_params(params, 4), adapters[0]))
    assert engine.metric("external_prefix_cache_hits") == before + len(prompt) - 1


def test_running_and_preempted_requests_keep_their_adapter_when_it_is_replaced_or_removed(
    engine, adapters, rng, tmp_path
):
    """Two requests to a rank outgrow its four pages."""
    tuned = copy_of(adapters[0], tmp_path / "policy")
    preemptions = engine.metric("num_preemptions")
    old = [engine.add(tokens(rng, 2 * BLOCK - 12), greedy(24), tuned.request) for _ in range(4)]
    engine.step()
    rewrite(adapters[1].folder, tuned.folder)
    new = engine.add(tokens(rng, 9), greedy(4), in_place(tuned.request))
    assert engine.llm.remove_lora(tuned.request.lora_int_id)
    shutil.rmtree(tuned.folder)
    engine.drain()
    assert engine.metric("num_preemptions") > preemptions
    assert_right(adapters[0].oracle, [engine.finished[name] for name in old])
    assert_right(adapters[1].oracle, [engine.finished[new]])
    assert not engine.worker.adapters.held


def test_an_evicted_adapter_comes_back_only_as_it_was(engine, adapters, rng, errors, tmp_path):
    same, changed, gone = (copy_of(adapters[0], tmp_path / name) for name in ("same", "changed", "gone"))
    for tuned in (same, changed, gone, *adapters[1:]):
        assert engine.llm.add_lora(tuned.request)
    assert engine.llm.list_loras() == {tuned.request.lora_int_id for tuned in adapters[1:]}
    rewrite(adapters[1].folder, changed.folder)
    shutil.rmtree(gone.folder)
    for tuned, message in (changed, "has changed since it was loaded"), (gone, "no such folder"):
        (output,) = engine.generate(([1], greedy(1), tuned.request))
        assert output.outputs[0].finish_reason == "error"
        assert message in errors.pop()
    engine.check((tokens(rng, 3), greedy(2), same))


@pytest.mark.parametrize("theirs", [(None, "No such folder."), ("another key", "It holds other weights there.")])
def test_a_load_that_fails_on_another_host_leaves_the_old_adapter_here(engine, adapters, monkeypatch, theirs):
    first, second, *_ = adapters
    engine.llm.add_lora(first.request)
    before = dict(engine.worker.adapters.loaded)
    monkeypatch.setattr(engine.worker.adapters, "_gather", lambda own: [own, theirs])
    with pytest.raises(ValueError, match=f"On host 1: {theirs[1]}"):
        engine.llm.add_lora(msgspec.structs.replace(in_place(first.request), lora_path=str(second.folder)))
    assert engine.worker.adapters.loaded == before


def test_a_pinned_adapter_stays_in_host_memory(engine, adapters):
    first, second, third = (tuned.request for tuned in adapters)
    with pytest.raises(ValueError, match="load it before you pin it"):
        engine.llm.pin_lora(first.lora_int_id)
    assert engine.llm.add_lora(first) and engine.llm.pin_lora(first.lora_int_id)
    assert engine.llm.add_lora(second) and engine.llm.add_lora(third)
    assert engine.llm.list_loras() == {first.lora_int_id, third.lora_int_id}
    assert engine.llm.pin_lora(third.lora_int_id)
    with pytest.raises(ValueError, match="raise --max-cpu-loras"):
        engine.llm.add_lora(second)
    assert engine.llm.remove_lora(first.lora_int_id) and not engine.llm.remove_lora(first.lora_int_id)
    assert engine.llm.add_lora(second)


def test_a_bad_adapter_changes_nothing_and_fails_only_its_own_request(engine, adapters, rng, errors, tmp_path):
    tuned = copy_of(adapters[0], tmp_path / "policy")
    good = engine.add(tokens(rng, 9), greedy(8), tuned.request)
    engine.step()
    (tuned.folder / WEIGHTS).write_bytes(b"\xff" * 9)
    with pytest.raises(ValueError, match="truncated"):
        engine.llm.add_lora(in_place(tuned.request))
    with pytest.raises(LoRAAdapterNotFoundError):
        engine.llm.add_lora(new_request(tmp_path / "nowhere"))
    with pytest.raises(ValueError, match="stands for 'policy'"):
        engine.worker.add_lora(msgspec.structs.replace(adapters[1].request, lora_int_id=tuned.request.lora_int_id))
    bad = engine.add([1], greedy(1), new_request(tuned.folder))
    engine.check((tokens(rng, 3), greedy(2), tuned))
    assert engine.finished[bad].outputs[0].finish_reason == "error"
    assert "truncated" in errors.pop()
    assert_right(tuned.oracle, [engine.finished[good]])


def test_accepted_drafts_change_no_text(engine, adapters, rng):
    """The draft head is random, so the drafts are replaced with the right tokens."""
    case = tokens(rng, 5), greedy(12), adapters[0]
    (plain,) = engine.check(case)
    text = np.array([*case[0], *plain.outputs[0].token_ids, 0, 0])
    accepted = engine.metric("spec_decode_num_accepted_tokens")

    def foresee(computed, next_tokens):
        next_tokens[1] = text[min(computed + 1, len(text) - 1)]

    with after_each_draft(engine, foresee):
        (drafted,) = engine.check(case)
    assert engine.metric("spec_decode_num_accepted_tokens") >= accepted + 4
    assert drafted.outputs[0].token_ids == plain.outputs[0].token_ids
