"""The plan's arithmetic for a steady load, against the real scheduler at the same prices. Neither is a timing."""

from dataclasses import replace

import pytest

from benchmarks.prices import flagship, simulate
from benchmarks.serving.cases import Case
from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import added_up, overlapped
from vllm_ironwood.specs import Layout

LONG = Case("long", 64, output_tokens=256, waves=2, is_staggered=True)
SHORT = Case("short", 128, input_tokens=2048, output_tokens=256, waves=2, is_staggered=True)
FEW = Case("few", 16, output_tokens=256, layout=Layout(4, 2), waves=3, is_staggered=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("case", "holds", "split_ranks"),
    [
        (LONG, False, 1),
        (LONG, True, 1),
        (LONG, True, 2),
        (SHORT, True, 1),
        (FEW, True, 1),
        (FEW, True, 4),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_plan_is_near_the_simulated_server_which_does_not_beat_its_bound(case, holds, split_ranks):
    """The hold on LONG and SHORT, and splitting on FEW, each gain far more than the error that is allowed."""
    found = simulate(case, holds=holds, split_ranks=split_ranks)
    assert found.service.tokens_per_second(added_up) == pytest.approx(found.tokens_per_second, rel=0.10)
    assert 0.5 < found.service.first_token_seconds(added_up) / found.first_token_seconds < 1.1
    assert found.tokens_per_second < found.service.tokens_per_second(overlapped)
    assert found.first_token_seconds > found.service.first_token_seconds(overlapped)


def test_the_hold_trades_the_first_token_for_throughput():
    held, unheld = (Service.of(flagship(), Load(8192, 1024, 256), running=256, holds=holds) for holds in (True, False))
    assert held.tokens_per_second(added_up) > 1.3 * unheld.tokens_per_second(added_up)
    assert held.first_token_seconds(added_up) > 1.1 * unheld.first_token_seconds(added_up)


@pytest.mark.parametrize(("layout", "requests"), [(Layout(8), 1), (Layout(8), 8), (Layout(1, 8), 64)])
def test_no_prompt_is_held_if_arrivals_are_rare_or_there_is_no_other_rank(layout, requests):
    load = Load(8192, 1024, requests)
    held, unheld = (Service.of(flagship(layout), load, running=requests, holds=holds) for holds in (True, False))
    assert held.request_seconds(added_up) == pytest.approx(unheld.request_seconds(added_up))


@pytest.mark.parametrize(("tokens", "steps"), [(65_536, 8), (8192, 1)])
def test_a_lone_prompt_is_split_over_all_the_room_in_its_group(tokens, steps):
    deployment = replace(flagship(), split_ranks=8)
    assert Service.of(deployment, Load(tokens, 1, 1), running=1).prefill_steps == pytest.approx(steps, rel=0.25)


def test_a_prompt_too_short_to_gain_is_not_split():
    split, whole = (Service.of(replace(flagship(), split_ranks=ranks), Load(16, 99, 1), running=1) for ranks in (8, 1))
    assert split == whole
