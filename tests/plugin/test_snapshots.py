"""Prefix caching over thousands of steps, against devices that only note which tokens each slot and page stands for."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm.v1.request import RequestStatus

from tests.plugin.loop import Loop, build, configure, make_request
from tests.plugin.stand_ins import PAGE, Devices, next_prompt
from vllm_ironwood.plugin.cache.pools import STATES, StatePool
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler
from vllm_ironwood.plugin.scheduling.steps import RankSchedules


@pytest.mark.parametrize(
    ("seed", "slots", "flags"),
    [
        (0, 26, ""),
        (1, 26, "--spec-method mtp --spec-tokens 5"),
        (2, 22, "--spec-method mtp --spec-tokens 2 --scheduling-policy priority"),
        (3, 8, "--spec-method mtp --spec-tokens 3"),
    ],
)
def test_every_hit_on_starved_pools_gets_the_state_and_pages_of_its_own_tokens(seed, slots, flags):
    config, deployment, cache = configure(6, pages=19, tokens=200, flags=f"--block-size {PAGE} {flags}")
    states = cache.kv_cache_groups[STATES]
    cache.kv_cache_groups[STATES] = replace(states, manager_config=StatePool.config(slots=slots, deployment=deployment))
    scheduler, rng = build(AsyncRankScheduler, config, cache), random.Random(seed)
    devices, requests = Devices(deployment, rng), []
    ranks = SimpleNamespace(
        schedule=lambda: RankSchedules.of(*zip(scheduler.plan(False, someone_decodes=True), strict=True)),
        update_from_output=lambda schedules, output: scheduler.update_from_output(schedules.ranks[0], output),
    )
    loop = Loop(ranks, devices.run, work_is_timed=False)
    for step in range(8000):
        if step < 7000 and len(scheduler.requests) < 9 and rng.random() < 0.1:
            prompt = next_prompt(rng, requests)
            requests.append(make_request(config, str(step), prompt, rng.randint(1, 200), priority=step % 3))
            scheduler.add_request(requests[-1])
        if rng.random() < 0.005 and scheduler.requests:
            scheduler.finish_requests(rng.choice(sorted(scheduler.requests)), RequestStatus.FINISHED_ABORTED)
        loop.step()
    assert not scheduler.requests
    assert all(
        manager.block_pool.get_usage() == 0 for manager in scheduler.kv_cache_manager.coordinator.single_type_managers
    )
    assert devices.seen["hits"] > 50
    assert devices.seen["hits in answers"] > 5 or slots < 10
    assert sum(request.num_preemptions for request in requests) > 5
