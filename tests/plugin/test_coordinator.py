"""The prefill hold and context-parallel prefill, with the 397B's schedulers under a virtual clock."""

import itertools

import pytest
from vllm.v1.request import RequestStatus

from tests.plugin.virtual_server import VirtualServer

UNHELD = "--no-enable-prefill-hold"
STUBBORN = "--prefill-hold-ttft-weight 1e-9"
SPLIT = "--prefill-context-parallel-size"
LONGEST_STEP_SECONDS = 0.07

numbers = itertools.count(2)


def send(server, tokens, max_tokens=1, **options):
    number = next(numbers)
    server.add(str(number), [number] * tokens, max_tokens, **options)
    return str(number)


def start(flags="", *, decodes=64):
    server = VirtualServer(f"-dp 8 --no-enable-prefix-caching {flags}")
    for _ in range(decodes):
        send(server, 1, 1000)
    for _ in range(3 * bool(decodes)):
        server.step()
    return server


def steps_until_answered(server, *names):
    """Return the seconds that pass, and the steps that have tokens."""
    began = server.seconds
    waiting = set(names)
    steps = []
    while waiting:
        waiting -= {output.request_id for output in server.step()}
        steps += [server.last_schedules] * bool(server.last_schedules.num_scheduled_tokens)
    return server.seconds - began, steps


def first_token_seconds(flags, *, tokens=4000, priority=0, **options):
    server = start(flags, **options)
    seconds, _ = steps_until_answered(server, send(server, tokens, priority=priority))
    return seconds


def test_prompts_that_arrive_apart_fill_the_same_steps():
    def large_steps(flags):
        server = start(flags, decodes=384)
        steps = []
        for _ in range(6):
            last = send(server, 1900)
            for _ in range(3):
                server.step()
                steps.append(server.last_schedules)
        if server.scheduler.has_request(last):
            steps += steps_until_answered(server, last)[1]
        return sum(step.bucket == 1024 for step in steps)

    assert large_steps(UNHELD) == 12
    assert large_steps("") <= 6


def test_a_prompt_never_waits_when_nothing_decodes():
    server = start(STUBBORN, decodes=0)
    _, steps = steps_until_answered(server, *(send(server, 3000) for _ in range(2)))
    assert [step.total_num_scheduled_tokens for step in steps] == [2048, 2048, 1904]


def test_a_prompt_does_not_wait_when_no_others_have_come_lately():
    server = start(decodes=8)
    while server.seconds < 4:
        server.step()
    _, steps = steps_until_answered(server, send(server, 3000))
    assert not any(step.held_prompts for step in steps)


@pytest.mark.parametrize("max_wait", [0.2, 1.0])
def test_a_prompt_loses_the_longest_wait_and_no_more(max_wait):
    flags = STUBBORN if max_wait == 1 else f"{STUBBORN} --prefill-hold-max-wait {max_wait}"
    lost = first_token_seconds(flags) - first_token_seconds(UNHELD)
    assert lost == pytest.approx(max_wait, abs=LONGEST_STEP_SECONDS)


def test_a_prompt_deep_in_its_ranks_queue_loses_no_more():
    def last_answer_seconds(flags):
        server = start(flags)
        server.scheduler.coordinator.place = lambda _: server.scheduler.ranks[0]
        return steps_until_answered(server, *(send(server, 3000) for _ in range(6)))[0]

    assert last_answer_seconds(STUBBORN) - last_answer_seconds(UNHELD) == pytest.approx(1, abs=LONGEST_STEP_SECONDS)


def test_a_stream_of_later_prompts_starves_no_earlier_one():
    server = start(STUBBORN)
    first = send(server, 4000)
    began = server.seconds
    while server.scheduler.has_request(first):
        send(server, 20)
        server.step()
    assert server.seconds - began < 1 + 5 * LONGEST_STEP_SECONDS


def test_a_higher_weight_holds_less():
    waits = [first_token_seconds(f"--prefill-hold-ttft-weight {weight}") for weight in (0.1, 1, "inf")]
    assert waits[0] > waits[1] > waits[2] == pytest.approx(first_token_seconds(UNHELD))


def test_a_prompt_is_not_held_for_requests_of_lower_priority():
    by_priority = f"{STUBBORN} --scheduling-policy priority"
    unheld = first_token_seconds(UNHELD)
    assert first_token_seconds(by_priority, priority=-1) == pytest.approx(unheld)
    assert first_token_seconds(by_priority, priority=0) > unheld + 0.9
    assert first_token_seconds(STUBBORN, priority=-1) > unheld + 0.9, "without the policy a priority means nothing"


def test_a_prompt_that_fits_the_decodes_padding_is_not_held():
    assert first_token_seconds(STUBBORN, tokens=5) == pytest.approx(first_token_seconds(UNHELD, tokens=5))


def test_a_chunk_is_cut_to_fit_a_bucket_that_it_would_barely_exceed():
    def first_bucket(flags):
        server = start(flags)
        for _ in range(8):
            send(server, 260)
        server.step()
        return server.last_schedules.bucket

    assert (first_bucket(UNHELD), first_bucket("")) == (1024, 256)


def test_a_new_prompt_goes_to_a_rank_with_none_though_that_has_more_requests():
    def most_on_a_rank(flags):
        server = start(flags)
        emptied = server.scheduler.ranks[0]
        server.scheduler.finish_requests(list(emptied.requests), RequestStatus.FINISHED_ABORTED)
        names = [send(server, 4000) for _ in range(4)]
        return sum(name in emptied.requests for name in names)

    assert (most_on_a_rank(UNHELD), most_on_a_rank("")) == (4, 1)


def test_a_single_rank_holds_only_if_it_is_asked_to():
    one_rank = "-dp 1 -tp 8 --max-num-seqs 128"
    flags = UNHELD, "", "--enable-prefill-hold", "--prefill-hold-max-wait 2"
    unheld, by_default, *asked = (first_token_seconds(f"{one_rank} {flag}", tokens=600) for flag in flags)
    assert unheld == by_default < min(asked)


def test_the_hold_cuts_no_prompt_if_chunks_are_turned_off():
    server = start("--no-enable-chunked-prefill --max-model-len 1024")
    name = send(server, 260)
    _, steps = steps_until_answered(server, name)
    assert {step.num_scheduled_tokens.get(name) for step in steps} == {None, 260}


def test_the_hold_is_off_beside_a_prefill_interval():
    assert first_token_seconds("--prefill-schedule-interval 2") == first_token_seconds(UNHELD) < first_token_seconds("")


def test_a_long_prompt_fills_every_rank_and_its_pages_stay_on_one():
    server = start(f"{SPLIT} 8", decodes=0)
    name = send(server, 8 * 2248, max_tokens=9)
    _, steps = steps_until_answered(server, name)
    assert [step.slices[name] for step in steps[:3]] == [[1024] * 8, [1024] * 8, [200] * 8]
    assert sum(rank.get_kv_cache_usage() > 0 for rank in server.scheduler.ranks) == 1


def test_each_group_splits_a_prompt_of_its_own_into_the_room_that_decodes_leave():
    server = start(f"{SPLIT} 4 {UNHELD} --additional-config.placement round_robin")
    names = [send(server, 9000 if rank in (0, 5) else 100) for rank in range(6)]
    server.step()
    assert server.last_schedules.slices == {names[0]: [1016, 916, 916, 916], names[5]: [916, 1016, 1016, 1016]}
    assert len(server.last_schedules.num_scheduled_tokens) == 64 + 6


def test_nothing_is_split_when_every_rank_has_a_prompt_or_the_prompt_is_short():
    server = start(f"{SPLIT} 8", decodes=0)
    for lengths in ([4096] * 8, [200]):
        _, steps = steps_until_answered(server, *(send(server, tokens) for tokens in lengths))
        assert not any(step.slices for step in steps)


def test_a_prompt_that_finds_no_pages_keeps_no_other_from_being_split():
    server = start(f"{SPLIT} 8 --enable-prefix-caching --num-gpu-blocks-override 60 --max-model-len 15000", decodes=0)
    owner = server.scheduler.ranks[0]
    server.scheduler.coordinator.place = lambda _: owner
    server.add("first turn", [0] * 6000, 1)
    steps_until_answered(server, "first turn")
    steps_until_answered(server, send(server, 8000, max_tokens=5000))
    blocked = "second turn"
    server.add(blocked, [0] * 8000, 1)  # its hit's pages count as free
    server.scheduler.coordinator.place = lambda _: server.scheduler.ranks[1]
    name = send(server, 9000)
    _, steps = steps_until_answered(server, name)
    assert any(name in step.slices for step in steps)
    assert server.scheduler.has_request(blocked)


def test_a_limit_on_scheduled_tokens_holds_for_each_ranks_slice():
    server = start(f"{SPLIT} 8 --max-num-scheduled-tokens 900", decodes=0)
    name = send(server, 20_000)
    server.step()
    assert server.last_schedules.slices == {name: [900] * 8}
