"""One engine goes through a trainer's life: a dummy start, updates of every kind, and failures."""

import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.inproc_engine import InprocTrainerInitInfo
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import (
    assert_right,
    chosen_logprobs,
    compilations,
    greedy,
)
from tests.oracle import FLOAT32_LIMIT, read_shards
from tests.proxy import FOR_PREFILL
from tests.updates.trainers import (
    bytes_of,
    cached_tokens,
    call,
    device_bytes,
    failing_midway,
    failures,
    push,
    refusal_of_a_request,
    reload,
    thorough,
    through_one_buffer,
)
from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.storage import Folder
from vllm_ironwood.plugin.transfer.handover.facts import WEIGHTS

pytestmark = pytest.mark.xdist_group("updates")


def generated(engine):
    requests = [request for rank in engine.ranks for request in rank.requests.values()]
    return {request.request_id.rpartition("-")[0]: request.num_output_tokens for request in requests}


def assert_switched(output, before, after, *, at):
    """The first tokens came from one model, and the rest from the other as if it had computed the whole context."""
    answer = output.prompt_token_ids, output.outputs[0].token_ids, chosen_logprobs(output)
    assert max([*before.errors(*answer)[:at], *after.errors(*answer)[at:]]) < FLOAT32_LIMIT


def with_vllms_trainer(engine, new):
    client = mock.Mock(
        init_weight_transfer_engine=lambda info: call(engine, "init_weight_transfer_engine", init_info=info),
        start_weight_update=lambda: call(engine, "start_weight_update"),
        update_weights=lambda info: call(engine, "update_weights", update_info=info),
        finish_weight_update=lambda: call(engine, "finish_weight_update"),
    )
    source = ModuleSource(new.model)
    WeightTransferTrainerFactory.trainer_init(
        InprocTrainerInitInfo(rank=0), client=client, source=source
    ).send_weights()


WAYS = {
    "a folder": lambda engine, new: reload(engine, new.folder),
    "a state dict": lambda engine, new: push(engine, new.model.state_dict()),
    "one buffer": lambda engine, new: push(engine, through_one_buffer(new.model)),
    "backwards": lambda engine, new: push(engine, reversed(list(new.model.named_parameters()))),
    "inproc": with_vllms_trainer,
}


def test_after_a_dummy_start_a_trainer_without_a_draft_head_is_served_rightly(shared_engine, new, prompt):
    with compilations() as compiles:
        push(shared_engine, new.model.named_parameters())
        assert [cached_tokens(shared_engine, new, prompt) for _ in range(2)] == [0, 128]
    assert not compiles


@pytest.mark.parametrize("way", ["a folder", "one buffer", "inproc", *thorough("a state dict", "backwards")])
def test_an_update_replaces_the_weights_and_no_cached_or_offloaded_prefix_outlasts_it(engine, old, new, prompt, way):
    assert cached_tokens(engine, old, prompt) == 0
    assert engine.worker.connector.host_blocks
    draft = jax.tree.map(np.array, engine.runner.weights.draft)
    WAYS[way](engine, new)
    assert [cached_tokens(engine, new, prompt) for _ in range(2)] == [0, 128]
    jax.tree.map(np.testing.assert_array_equal, engine.runner.weights.draft, draft)


def test_bfloat16_tensors_are_taken_as_they_are(engine, old, new, prompt):
    push(engine, new.model.state_dict())
    push(engine, ((name, tensor.bfloat16()) for name, tensor in old.model.named_parameters()))
    assert cached_tokens(engine, old, prompt) == 0


def test_an_update_never_holds_more_device_memory_than_serving_does(engine, new):
    serving = device_bytes()
    pools = bytes_of(engine.runner.caches)
    seen = []

    def watched():
        for pair in new.model.named_parameters():
            yield pair
            seen.append(sum(array.nbytes for array in jax.live_arrays()))

    before = sum(array.nbytes for array in jax.live_arrays())
    push(engine, watched())
    assert max(seen) <= before and seen[-1] < before - pools / 2
    assert device_bytes() <= serving


@pytest.mark.parametrize("is_local", [True, False], ids=["one host", "as on several hosts"])
@pytest.mark.parametrize("steps", [8, *thorough(1, 2, 3, 4, 5, 6, 7, 9)])
def test_running_requests_go_on_as_if_the_new_weights_had_computed_their_context(
    engine, old, new, prompt, monkeypatch, steps, is_local
):
    """Nobody pauses or resets. Meanwhile one request has a grammar, one is in its prompt, and blocks are copied."""
    monkeypatch.setattr(engine.core.scheduler.renewal, "_is_local", is_local)
    grammar = StructuredOutputsParams(regex="[a-z]{40}")
    names = [engine.add(prompt, greedy(24)), engine.add(prompt[:5], greedy(24))]
    constrained = engine.add(prompt[5:9], greedy(24, structured_outputs=grammar, ignore_eos=False))
    for _ in range(steps):
        engine.step()
    push(engine, new.model.state_dict())
    while not is_local and engine.core.scheduler.renewal.status != engine.worker.get_status():
        engine.step()  # the step that was in flight is still delivered
    before = generated(engine)
    engine.drain()
    for name in names:
        assert len(engine.finished[name].outputs[0].token_ids) == 24
        assert_switched(engine.finished[name], old, new, at=before[name])
    assert engine.finished[constrained].outputs[0].text.isalpha()
    assert cached_tokens(engine, new, prompt) == 128


@pytest.mark.parametrize("steps", [1, *thorough(2, 3, 4, 6)])
def test_a_prefix_that_is_on_its_way_back_from_host_memory_is_not_used(engine, old, new, prompt, steps):
    cached_tokens(engine, old, prompt)
    assert engine.llm.reset_prefix_cache()
    name = engine.add(prompt, greedy(12))
    for _ in range(steps):
        engine.step()
    before = generated(engine)[name]
    push(engine, new.model.state_dict())
    engine.drain()
    assert_switched(engine.finished[name], old, new, at=before)
    assert engine.llm.reset_prefix_cache()
    cached_tokens(engine, new, prompt)


def test_a_prompt_on_offer_is_withdrawn_and_the_fingerprint_follows_the_weights(engine, old, new, prompt):
    def weights_named():
        connector = engine.worker.connector
        assert connector.offers.facts == connector.collector.facts
        return connector.offers.facts[WEIGHTS]

    def hand_over(between):
        name = engine.add(prompt, greedy(1, extra_args={"kv_transfer_params": dict(FOR_PREFILL)}))
        while name not in engine.finished:
            engine.step()
        between()
        params = {"kv_transfer_params": engine.finished[name].kv_transfer_params}
        with failures(engine) as errors:
            (output,) = engine.generate((prompt, greedy(3, extra_args=params)))
        return output, errors

    names = [weights_named()]
    assert names == [fingerprint(Folder(old.folder))]  # so a server that starts on the folder can join
    _, (error,) = hand_over(lambda: push(engine, new.model.state_dict()))
    assert "does not have this prompt" in error.message
    names.append(weights_named())
    transport = engine.worker.connector.collector.transport
    with mock.patch.object(transport, "pull", wraps=transport.pull) as pull:
        output, errors = hand_over(lambda: None)
    assert (errors, pull.call_count) == ([], 1)
    assert_right(new, [output])

    push(engine, reversed(list(new.model.named_parameters())))
    assert weights_named() == names[-1]
    one_changed = {name: tensor.clone() for name, tensor in new.model.state_dict().items()}
    one_changed["lm_head.weight"][-1, -1] += 1
    push(engine, one_changed)
    assert len({*names, weights_named()}) == 3


def test_weights_that_do_not_fit_are_refused_and_change_nothing(engine, old, new, prompt, tmp_path):
    good = new.model.state_dict()
    last = "model.layers.1.mlp.experts.down_proj"
    other_model = shutil.copytree(new.folder, tmp_path / "other")
    (other_model / "config.json").write_text(json.dumps(new.config | {"num_experts_per_tok": 1}))
    cut = shutil.copytree(new.folder, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((new.folder / "model.safetensors").read_bytes()[:-8])
    refused = [
        ({"weights_iterator": {name: own for name, own in good.items() if name != last}}, "lacks the tensor"),
        ({"weights_iterator": good | {last: good[last][:, :64]}}, "gives each expert the shape"),
        ({"weights_iterator": good | {"score.weight": good[last]}}, "no place for the tensor score.weight"),
        ({"weights_iterator": good | {"mtp.norm.weight": good["model.norm.weight"]}}, "lacks the tensor mtp"),
        ({"weights_iterator": good | {last: good[last].to(torch.float8_e4m3fn)}}, "which is quantised"),
        ({"weights_iterator": good | {last: good[last].to("meta")}}, "gather it first"),
        ({"weights_iterator": good | {last: good[last].numpy()}}, "not a torch tensor"),
        ({"weights_iterator": [*good.items(), (last, good[last])]}, "came twice"),
        ({"weights_iterator": iter([(last, good[last][:, :64])])}, "gives each expert the shape"),
        ({"weights_iterator": iter([])}, "lacks the tensor"),
        ({"weights_iterator": new.model.parameters()}, "pairs of a name and a tensor"),
        ({"weights_iterator": str(new.folder)}, "pass a folder as weights_path"),
        ({"weights_iterator": good, "is_checkpoint_format": False}, "remove is_checkpoint_format"),
        ({"weights_iterator": good, "weights_path": str(new.folder)}, "not both"),
        ({"weights_path": str(tmp_path / "absent")}, "is no folder"),
        ({"weights_path": str(tmp_path)}, "in a subfolder"),
        ({"weights_path": str(other_model)}, "is of another model"),
        ({"weights_path": str(cut)}, "is truncated"),
    ]
    cached_tokens(engine, old, prompt)
    running = engine.add(prompt[:9], greedy(20))
    for _ in range(3):
        engine.step()
    for arguments, reason in refused:
        with pytest.raises(ValueError, match=f"{reason}.* Nothing has changed"):
            call(engine, "reload_weights", **arguments)
    engine.step()
    assert [request.num_preemptions for rank in engine.ranks for request in rank.running] == [0]
    assert cached_tokens(engine, old, prompt) == 128
    assert_right(old, [engine.finished[running]])


def test_a_fault_on_another_host_refuses_the_update_here_too(engine, old, new, prompt, monkeypatch):
    others = {
        "On host 1: No such file": lambda own: [own, "No such file."],
        "different weights": lambda own: [own, own and "0"],
    }
    for reason, gather in others.items():
        monkeypatch.setattr(engine.worker._updater, "gather", gather)
        with pytest.raises(ValueError, match=f"{reason}.* Nothing has changed"):
            reload(engine, new.folder)
    assert cached_tokens(engine, old, prompt) == 0


def lose_a_stack(engine, new):
    """A program that fails has been given its stack already."""

    def fail(stack, *_):
        jax.tree.map(lambda array: array.delete(), stack)
        raise jax.errors.JaxRuntimeError("The trainer has gone.")

    placers = engine.worker.weights._placers
    with mock.patch.dict(placers, {key: fail for key in placers if key[0] == "attention.out"}):
        reload(engine, new.folder)


@pytest.mark.parametrize("fail", [lambda engine, new: push(engine, failing_midway(new.model)), lose_a_stack])
def test_after_an_update_fails_midway_nothing_is_served_until_one_succeeds(engine, old, new, prompt, fail):
    cached_tokens(engine, old, prompt)
    running = engine.add(prompt, greedy(20))
    for _ in range(3):
        engine.step()
    with pytest.raises(Exception, match="has gone"):
        fail(engine, new)
    engine.drain()
    assert engine.finished[running].outputs[0].finish_reason == "error"
    assert "failed part-way" in refusal_of_a_request(engine, prompt)
    assert not engine.core.is_inference_ready()
    with pytest.raises(ValueError, match="lacks the tensor"):
        push(engine, {})
    engine.llm.sleep()
    engine.llm.wake_up()
    assert "The trainer has gone" in refusal_of_a_request(engine, prompt)
    push(engine, new.model.named_parameters())
    assert engine.core.is_inference_ready()
    assert cached_tokens(engine, new, prompt) == 0


def test_a_paused_request_outlasts_a_failed_update_only_if_another_succeeds_first(engine, old, new, prompt):
    for is_mended, reason in (True, "length"), (False, "error"):
        engine.llm.sleep(0, mode="keep")
        name = engine.add(prompt[:9], greedy(3))
        with pytest.raises(ConnectionError):
            push(engine, failing_midway(old.model))
        engine.step()
        if is_mended:
            push(engine, new.model.state_dict())
        engine.llm.wake_up()
        engine.drain()
        assert engine.finished[name].outputs[0].finish_reason == reason


def test_between_the_chunks_of_an_update_running_requests_wait_and_new_ones_are_turned_away(engine, old, new, prompt):
    tensors = list(new.model.named_parameters())
    running = engine.add(prompt[:9], greedy(20))
    for _ in range(4):
        engine.step()
    before = generated(engine)[running]
    with pytest.raises(ValueError, match="call start_weight_update first"):
        call(engine, "update_weights", update_info={"weights": tensors})
    call(engine, "start_weight_update")
    call(engine, "update_weights", update_info={"weights": tensors[:20]})
    with failures(engine) as errors:
        late = engine.add(prompt, greedy(2))
        for _ in range(4):
            engine.step()
    assert [(error.retryable, "being updated" in error.message) for error in errors] == [(True, True)]
    assert list(engine.finished) == [late]
    for refused in (engine.llm.sleep, lambda: push(engine, tensors), lambda: call(engine, "start_weight_update")):
        with pytest.raises(ValueError, match="call finish_weight_update first"):
            refused()
    call(engine, "update_weights", update_info={"weights": tensors[20:]})
    call(engine, "finish_weight_update")
    engine.drain()
    assert_switched(engine.finished[running], old, new, at=before)


def test_nothing_is_served_after_a_failure_that_left_the_language_model_whole(engine, old, prompt):
    head = [pair for pair in read_shards(old.folder).items() if pair[0].startswith("mtp.")]
    call(engine, "start_draft_weight_update")
    call(engine, "update_weights", update_info={"weights": head[1:]})
    with pytest.raises(ValueError, match="Nothing is served"):
        call(engine, "finish_weight_update")
    assert "failed part-way" in refusal_of_a_request(engine, prompt)
    call(engine, "start_draft_weight_update")
    call(engine, "update_weights", update_info={"weights": head})
    call(engine, "finish_weight_update")
    assert cached_tokens(engine, old, prompt) == 0


def test_the_draft_head_can_be_updated_alone(engine, old, prompt):
    head = {name: 2 * tensor for name, tensor in read_shards(old.folder).items() if name.startswith("mtp.")}
    call(engine, "start_draft_weight_update")
    with pytest.raises(ValueError, match=r"only mtp\.\* tensors.* Nothing has changed"):
        call(engine, "update_weights", update_info={"weights": old.model.named_parameters()})
    call(engine, "start_draft_weight_update")
    call(engine, "update_weights", update_info={"weights": head.items()})
    call(engine, "finish_weight_update")
    np.testing.assert_array_equal(engine.runner.weights.draft.final_norm, head["mtp.norm.weight"].float())
    assert cached_tokens(engine, old, prompt) == 0
