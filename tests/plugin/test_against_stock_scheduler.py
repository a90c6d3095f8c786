"""Our scheduler against vLLM's, on random loads."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

from tests.plugin.loop import Loop, build, configure, make_request, plan_alone, sample_ones, with_stock_states
from tests.plugin.stand_ins import PAGE, Devices, logprobs_of, next_prompt
from vllm_ironwood.plugin.scheduling.rank_scheduler import AsyncRankScheduler, RankScheduler
from vllm_ironwood.plugin.scheduling.stats import merge_outputs
from vllm_ironwood.plugin.scheduling.steps import RankSchedules

EOS = 7
STOP = 8
SAMPLINGS = [
    {},
    {"ignore_eos": True},
    {"stop_token_ids": [STOP]},
    {"logprobs": 0},
    {"repetition_detection": RepetitionDetectionParams(max_pattern_size=1, min_count=7)},
]
LOADS = [
    (0, ""),
    (1, "--scheduling-policy priority --no-scheduler-reserve-full-isl"),
    (2, "--spec-method mtp --spec-tokens 3"),
]


class WithoutFastPaths(RankScheduler, AsyncScheduler):
    """vLLM's own code allocates for every request and handles every token. Only the state cache is ours."""

    _make_cached_request_data = Scheduler._make_cached_request_data

    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.kv_cache_manager.allocate_slots = self.kv_cache_manager.allocate


def plan(scheduler):
    if isinstance(scheduler, RankScheduler):
        return plan_alone(scheduler)
    return scheduler.schedule(), {}


def decisions(scheduler_class, seed, flags, *, pages):
    """What the scheduler tells the worker and the clients at each step, on a starved pool."""
    config, _, cache = configure(6, pages=pages, tokens=200, flags=f"--block-size {PAGE} {flags}")
    caching = config.cache_config.enable_prefix_caching
    scheduler = build(scheduler_class, config, cache)
    scheduler.max_model_len = 900 if caching else 400
    rng = random.Random(seed)
    requests = []
    told = []
    answered = []

    def schedule():
        schedule, state_orders = plan(scheduler)
        running = schedule.scheduled_cached_reqs
        new_blocks = {name: ids for name, ids in zip(running.req_ids, running.new_block_ids, strict=True) if ids}
        new = [
            (new.req_id, new.block_ids, len(new.prefill_token_ids), new.num_computed_tokens)
            for new in schedule.scheduled_new_reqs
        ]
        told.append(
            (schedule.num_scheduled_tokens, new, new_blocks, caching and state_orders, schedule.preempted_req_ids)
        )
        return schedule

    def work(schedule):
        output = sample_ones(scheduler, schedule)
        for tokens in filter(None, output.sampled_token_ids):
            tokens[:] = rng.choices([1, 2, EOS, STOP], [200, 200, 1, 2])
        numbered = np.repeat([int(name) for name in output.req_ids], 4)[:, None]
        output.logprobs = LogprobsLists(numbered, numbered, numbered, range(0, len(numbered), 4))
        return output

    def update(schedule, output):
        outputs = [
            (
                client,
                out.request_id,
                out.new_token_ids,
                out.finish_reason,
                out.stop_reason,
                out.trace_headers,
                logprobs_of(outputs, index),
                out.prefill_stats,
                [event.type for event in out.events or ()],
            )
            for client, outputs in merge_outputs([scheduler.update_from_output(schedule, output)]).items()
            for index, out in enumerate(outputs.outputs)
        ]
        answered.append(sorted(outputs))

    loop = Loop(SimpleNamespace(schedule=schedule, update_from_output=update), work, work_is_timed=False)
    for step in range(5000):
        if rng.random() < 0.04:
            # Unlike vLLM, we pad no lone token with drafts, so its prompts have two or more.
            prompt = next_prompt(rng, requests)[:800] if caching else [1] * rng.randint(2, 300)
            params = SamplingParams(max_tokens=rng.randint(1, 200), **rng.choice(SAMPLINGS))
            params.update_from_generation_config({}, EOS)
            options = {"priority": step % 3, "client_index": step % 2, "trace_headers": {"id": step}}
            requests.append(make_request(config, str(step), prompt, params, **options))
            scheduler.add_request(requests[-1])
        if rng.random() < 0.01 and scheduler.requests:
            scheduler.finish_requests(rng.choice(sorted(scheduler.requests)), RequestStatus.FINISHED_ABORTED)
        loop.step()
    assert sum(len(preempted) for *_, preempted in told) > 5
    ends = {output[3:5] for outputs in answered for output in outputs}
    assert len(ends) == 5  # none, and by length, EOS, a stop token and repetition
    return told, answered


@pytest.mark.parametrize(("seed", "flags"), LOADS)
def test_without_prefix_caching_the_rank_scheduler_decides_as_the_stock_one_does(seed, flags):
    flags += " --no-enable-prefix-caching"
    assert decisions(AsyncRankScheduler, seed, flags, pages=7) == decisions(AsyncScheduler, seed, flags, pages=7)


@pytest.mark.parametrize(("seed", "flags"), LOADS)
def test_with_prefix_caching_the_fast_paths_decide_as_vllms_own_code_does(seed, flags):
    told, answered = decisions(WithoutFastPaths, seed, flags, pages=11)
    assert sum(cached > 0 for _, new, *_ in told for *_, cached in new) > 20
    assert decisions(AsyncRankScheduler, seed, flags, pages=11) == (told, answered)


def test_at_the_defaults_conversations_end_as_with_the_stock_scheduler_and_get_at_least_its_hits():
    """Here the stock scheduler caches the states itself, by its own policy. `Devices` checks what our hits hold."""

    def converse(scheduler_class):
        config, deployment, cache = configure(16, pages=400, tokens=1024)
        is_ours = scheduler_class is AsyncRankScheduler
        scheduler = build(scheduler_class, config, cache if is_ours else with_stock_states(config, cache))
        rng = random.Random(0)
        devices = Devices(deployment, SimpleNamespace(randrange=lambda _: 1, randint=min, getrandbits=int))
        steps = SimpleNamespace(
            schedule=lambda: RankSchedules.of([plan(scheduler)]),
            update_from_output=lambda schedules, output: scheduler.update_from_output(schedules.ranks[0], output),
        )
        hits = {}

        def work(schedules):
            hits.update({new.req_id: new.num_computed_tokens for new in schedules.scheduled_new_reqs})
            return devices.run(schedules) if is_ours else sample_ones(scheduler, schedules.ranks[0])

        loop = Loop(steps, work, work_is_timed=False)
        texts = [[2] * 600 + [3 + number] for number in range(4)]
        for turn in range(4):
            prompts = [text + [9] * rng.randint(1, 500) for text in texts]
            requests = [
                make_request(config, f"{turn}-{n}", prompt, rng.randint(1, 400)) for n, prompt in enumerate(prompts)
            ]
            for request in requests:
                scheduler.add_request(request)
            while scheduler.has_requests():
                loop.step()
            texts = [list(request.all_token_ids) for request in requests]
        return texts, hits

    stock_texts, stock_hits = converse(AsyncScheduler)
    texts, hits = converse(AsyncRankScheduler)
    assert texts == stock_texts
    assert sum(hit > 0 for hit in stock_hits.values()) >= 12
    assert all(hits[name] >= stock_hits[name] for name in stock_hits)
