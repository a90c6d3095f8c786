"""Sleep really frees the devices, and the engine wakes to give right answers."""

import jax
import numpy as np
import pytest

from tests.engines import (
    assert_right,
    greedy,
)
from tests.updates.trainers import (
    bytes_of,
    cached_tokens,
    call,
    device_bytes,
    push,
    refusal_of_a_request,
    reload,
    thorough,
)

pytestmark = pytest.mark.xdist_group("updates")


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_weights_and_the_pools_and_each_tag_brings_its_own_back(engine, old, new, prompt, level):
    cached_tokens(engine, old, prompt)
    draft = jax.tree.map(np.array, engine.runner.weights.draft)
    weights = bytes_of(engine.runner.weights)
    pools = bytes_of(engine.runner.caches)
    awake = device_bytes()
    engine.llm.sleep(level)
    asleep = device_bytes()
    assert asleep <= awake - weights - pools
    with pytest.raises(ValueError, match="wake_up with the tag 'weights' first"):
        reload(engine, new.folder)
    with pytest.raises(ValueError, match="call wake_up"):
        engine.core.resume_scheduler()

    early = engine.add(prompt, greedy(4))
    engine.step()
    assert not engine.llm.wake_up(["weights"])
    assert device_bytes() == asleep + weights
    engine.step()
    if level == 2:
        push(engine, new.model.named_parameters())
        assert device_bytes() == asleep + weights
    assert not engine.finished
    assert engine.llm.wake_up(["kv_cache"])
    assert asleep + weights + pools <= device_bytes() <= awake
    engine.drain()
    assert engine.finished[early].num_cached_tokens == 0
    assert_right(new if level == 2 else old, [engine.finished[early]])
    jax.tree.map(np.testing.assert_array_equal, engine.runner.weights.draft, draft)


def test_after_level_2_nothing_is_served_until_weights_are_reloaded(engine, old, prompt):
    engine.llm.sleep(2)
    assert not engine.llm.wake_up(["kv_cache"])
    assert engine.llm.wake_up()
    assert "reload_weights" in refusal_of_a_request(engine, prompt)
    call(engine, "reload_weights")
    assert cached_tokens(engine, old, prompt) == 0


@pytest.mark.parametrize("steps", [6, *thorough(1, 4, 5, 7, 8)])
@pytest.mark.parametrize("reset_connector", [True, False])
def test_requests_that_are_kept_through_sleep_go_on_rightly(engine, old, prompt, steps, reset_connector):
    """Steps are in flight, and so are copies to host memory."""
    names = [engine.add(prompt, greedy(20)), engine.add(prompt[:7], greedy(20))]
    for _ in range(steps):
        engine.step()
    engine.llm.sleep(1, mode="keep", reset_connector=reset_connector)
    engine.step()
    engine.llm.wake_up()
    engine.drain()
    assert [len(engine.finished[name].outputs[0].token_ids) for name in names] == [20, 20]
    assert_right(old, [engine.finished[name] for name in names])


def test_a_request_that_ends_while_the_engine_falls_asleep_is_delivered_when_it_wakes(engine, old):
    name = engine.add([1, 2, 3], greedy(1))
    engine.step()
    assert not engine.finished
    engine.llm.sleep(1, mode="keep", reset_connector=False)
    engine.llm.wake_up()
    engine.step()
    engine.step()
    assert_right(old, [engine.finished[name]])


def test_the_pools_may_wake_between_the_chunks_of_an_update(engine, new, prompt):
    tensors = list(new.model.named_parameters())
    engine.llm.sleep(1, mode="keep")
    name = engine.add(prompt[:9], greedy(3))
    engine.step()
    engine.llm.wake_up(["weights"])
    call(engine, "start_weight_update")
    call(engine, "update_weights", update_info={"weights": tensors[:20]})
    engine.llm.wake_up(["kv_cache"])
    engine.step()
    call(engine, "update_weights", update_info={"weights": tensors[20:]})
    call(engine, "finish_weight_update")
    engine.drain()
    assert engine.finished[name].outputs[0].finish_reason == "length"
    assert_right(new, [engine.finished[name]])


def test_the_kv_cache_is_released_though_a_paused_request_holds_a_prefix_from_host_memory(engine, old, prompt):
    cached_tokens(engine, old, prompt)
    assert engine.llm.reset_prefix_cache()
    name = engine.add(prompt, greedy(4))
    engine.step()
    engine.llm.sleep(0, mode="keep")
    while engine.core.scheduler.has_requests() or engine.core.batch_queue:
        engine.step()
    assert any(rank.kv_cache_manager.is_held(()) for rank in engine.ranks)
    engine.core.release_kv_cache_memory()
    engine.llm.wake_up()
    engine.drain()
    assert_right(old, [engine.finished[name]])


def test_offloaded_blocks_outlast_sleep_if_asked_but_not_an_update(engine, old, new, prompt):
    cached_tokens(engine, old, prompt)
    engine.llm.sleep(1, reset_connector=False)
    engine.llm.wake_up()
    assert cached_tokens(engine, old, prompt) == 128
    engine.llm.sleep(2, reset_connector=False)
    engine.llm.wake_up(["weights"])
    push(engine, new.model.state_dict())
    engine.llm.wake_up()
    assert cached_tokens(engine, new, prompt) == 0


def test_releasing_the_kv_cache_frees_only_the_pools(engine, old, prompt):
    cached_tokens(engine, old, prompt)
    with pytest.raises(RuntimeError, match="pause first"):
        engine.llm.release_kv_cache_memory()
    with pytest.raises(ValueError, match="no sleep level 3"):
        engine.llm.sleep(3)
    assert cached_tokens(engine, old, prompt) == 128
    pools = bytes_of(engine.runner.caches)
    awake = device_bytes()
    engine.llm.sleep(0)
    engine.llm.release_kv_cache_memory()
    assert device_bytes() <= awake - pools
    assert not any(array.is_deleted() for array in jax.tree.leaves(engine.runner.weights))
    assert engine.llm.wake_up(["kv_cache"])
    assert cached_tokens(engine, old, prompt) == 0
