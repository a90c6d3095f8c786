"""Prefix caching over thousands of steps, against devices that only note which tokens each slot and page stands for."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.v1.request import RequestStatus

from tests.plugin.loop import Loop, build, configure, make_request, plan_alone
from tests.plugin.stand_ins import PAGE, Devices, holds_nothing, next_prompt
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler
from vllm_ironwood.plugin.scheduling.steps import RankSchedules
from vllm_ironwood.state_cache.writes import LastWrite, StateOrder, has_left, has_written, state_access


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
    flags = f"--block-size {PAGE} {flags}"
    config, deployment, cache = configure(6, pages=19, tokens=200, flags=flags, state_slots=slots)
    scheduler = build(AsyncRankScheduler, config, cache)
    rng = random.Random(seed)
    devices = Devices(deployment, rng)
    requests = []
    ranks = SimpleNamespace(
        schedule=lambda: RankSchedules.of([plan_alone(scheduler, spares_decodes=True)]),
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
    assert holds_nothing(scheduler)
    assert devices.seen["hits"] > 50
    assert devices.seen["hits in answers"] > 5 or slots < 10
    assert sum(request.num_preemptions for request in requests) > 5


@pytest.mark.parametrize(("decode_tokens", "replay_tokens"), [(1, 1), (1, 16), (2, 4), (4, 10), (4, 16), (6, 16)])
def test_what_the_host_infers_of_a_checkpoint_follows_from_the_devices_rule(decode_tokens, replay_tokens):
    """Every run of accepted drafts, from every prompt length, across a checkpoint at 40."""
    order = StateOrder(own_slot=1, checkpoint_slot=2, checkpoint_at=40)
    sizes = {"decode_tokens": decode_tokens, "replay_tokens": replay_tokens}
    reached = {(prompt, LastWrite(1, prompt), False) for prompt in range(1, 40)}
    unvisited = list(reached)
    while unvisited:
        context, last, is_written = unvisited.pop()
        assert context + decode_tokens <= last.position + replay_tokens, "the replay buffer would overflow"
        access = state_access(np, order, last, context=context, tokens=decode_tokens, is_prefill=False, **sizes)
        assert access.write != 2 or access.write_at == 40
        after = LastWrite(int(access.write), int(access.write_at)) if access.write else last
        is_written |= after.slot == 2
        for confirmed in range(context + 1, min(context + decode_tokens, 80) + 1):
            assert is_written or not has_written(40, confirmed=confirmed, decode_tokens=decode_tokens)
            assert (is_written and after.slot == 1) or not has_left(
                40, confirmed=confirmed, replay_tokens=replay_tokens
            )
            if (confirmed, after, is_written) not in reached:
                reached.add((confirmed, after, is_written))
                unvisited.append((confirmed, after, is_written))
    assert any(context == 80 for context, *_ in reached)
