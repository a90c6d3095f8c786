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
def test_requests_that_are_kept_through_sleep_go_on_rightly(engine, old, prompt, steps):
    """Steps are in flight, and so are copies to host memory."""
    names = [engine.add(prompt, greedy(20)), engine.add(prompt[:7], greedy(20))]
    for _ in range(steps):
        engine.step()
    engine.llm.sleep(1, mode="keep")
    engine.step()
    engine.llm.wake_up()
    engine.drain()
    assert [len(engine.finished[name].outputs[0].token_ids) for name in names] == [20, 20]
    assert_right(old, [engine.finished[name] for name in names])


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
