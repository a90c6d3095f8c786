"""An operation that we refuse names its cause, and leaves requests and caches as they were."""

import pytest

from tests.engines import assert_right, greedy, tokens


def release_after_a_pause(llm):
    llm.engine_core.engine_core.pause_scheduler(mode="keep", clear_cache=False)
    try:
        llm.release_kv_cache_memory()
    finally:
        assert llm.wake_up()


REFUSED = [
    (lambda llm: llm.sleep(), "--enable-sleep-mode"),
    (lambda llm: llm.sleep(level=2), "--enable-sleep-mode"),
    (lambda llm: llm.sleep(level=1, mode="keep"), "--enable-sleep-mode"),
    (lambda llm: llm.release_kv_cache_memory(), "--enable-sleep-mode"),
    (release_after_a_pause, "--enable-sleep-mode"),
    (lambda llm: llm.apply_model(print), "no torch module"),
    (lambda llm: llm.collective_rpc("update_weights", kwargs={"update_info": {}}), "--weight-transfer-config"),
    (lambda llm: llm.collective_rpc("reload_weights", kwargs={"weights_path": "/nowhere"}), "is no folder"),
    (lambda llm: llm.collective_rpc("compute_weight_checksums"), "compare its logprobs"),
    (lambda llm: llm.engine_core.save_sharded_state("/nowhere"), "save the trainer's"),
    (lambda llm: llm.collective_rpc("no_such_method"), "no_such_method"),
    (lambda llm: llm.start_profile(), "--profiler-config"),
]


def start_beside_a_cached_prompt(engine, rng):
    """One request runs, on one of the two ranks, and both ranks have a prompt in their caches."""
    cached = [tokens(rng, 130), tokens(rng, 130)]
    engine.generate(*((prompt, greedy(1)) for prompt in cached))
    running = engine.add(tokens(rng, 9), greedy(12))
    for _ in range(3):
        engine.step()
    assert sorted(len(rank.running) for rank in engine.ranks) == [0, 1]
    return cached, running


def assert_nothing_changed(engine, checkpoint, cached, running):
    assert not engine.llm.is_sleeping()
    assert [request.num_preemptions for rank in engine.ranks for request in rank.running] == [0]
    engine.drain()
    again = engine.generate(*((prompt, greedy(1)) for prompt in cached))
    assert [output.num_cached_tokens for output in again] == [128, 128]
    assert len(engine.finished[running].outputs[0].token_ids) == 12
    assert_right(checkpoint, [engine.finished[running], *again])


def test_a_refusal_names_the_remedy_and_changes_nothing(drafting, checkpoint, rng):
    cached, running = start_beside_a_cached_prompt(drafting, rng)
    for operation, remedy in REFUSED:
        with pytest.raises((RuntimeError, ValueError), match=remedy):
            operation(drafting.llm)
    assert_nothing_changed(drafting, checkpoint, cached, running)


def test_a_reset_that_one_rank_cannot_make_leaves_every_rank_its_cache(drafting, checkpoint, rng):
    cached, running = start_beside_a_cached_prompt(drafting, rng)
    assert not drafting.llm.reset_prefix_cache()
    assert_nothing_changed(drafting, checkpoint, cached, running)


def test_a_forced_reset_preempts_nothing_while_a_copy_is_under_way(linked, checkpoint, rng):
    request = linked.add(tokens(rng, 260), greedy(4))
    while not any(rank.connector.has_pending_block_frees() for rank in linked.ranks):
        assert request not in linked.finished
        linked.step()
    with pytest.raises(RuntimeError, match="being copied"):
        linked.llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    assert [request.num_preemptions for rank in linked.ranks for request in rank.running] == [0]
    linked.drain()
    assert_right(checkpoint, [linked.finished[request]])


def test_a_forced_reset_succeeds_at_any_step_of_a_request_that_hit_the_cache(drafting, checkpoint, rng):
    prefix = tokens(rng, 130)
    for steps in range(1, 6):
        drafting.generate((prefix, greedy(1)))
        request = drafting.add(prefix + tokens(rng, 124), greedy(12))
        for _ in range(steps):
            drafting.step()
        assert drafting.llm.reset_prefix_cache(reset_running_requests=True)
        drafting.drain()
        assert_right(checkpoint, [drafting.finished[request]])


def test_sleep_at_level_0_pauses_until_wake_up(drafting, checkpoint, rng):
    cached, running = start_beside_a_cached_prompt(drafting, rng)
    drafting.llm.sleep(level=0, mode="keep")
    assert drafting.llm.is_sleeping()
    assert drafting.llm.wake_up()
    assert_nothing_changed(drafting, checkpoint, cached, running)
