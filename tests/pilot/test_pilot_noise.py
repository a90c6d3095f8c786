"""Intervals against SciPy's, the order of the runs, and verdicts on simulated noise."""

import math
from collections import Counter
from random import Random
from unittest import mock

import pytest
from scipy import stats

from tests.pilot.endpoints import endpoint, pilot_settings
from tests.pilot.made_up_runs import answers, compared, outcome, run
from vllm_ironwood.pilot import intervals, plots
from vllm_ironwood.pilot.schedule import schedule
from vllm_ironwood.pilot.settings import Pilot

GO = "go"
CLOSE = "too close to call"
NO_GO = "no go"
PILOTS = 40
FAST = outcome()
SLOW = outcome(5, 6)
BROKEN = outcome(error="x")


def ends(interval):
    return pytest.approx((interval.low, interval.high))


def test_a_rate_has_students_interval_on_its_logarithms():
    rates = [9.1, 10.4, 11.9, 10.2]
    expected = stats.ttest_1samp([math.log(rate) for rate in rates], 0).confidence_interval(0.95)
    assert tuple(map(math.exp, expected)) == ends(intervals.geometric_mean_interval(rates))
    assert intervals.geometric_mean(rates) == pytest.approx(stats.gmean(rates))


def test_a_latency_of_0_in_one_repeat_still_has_an_interval():
    expected = stats.ttest_1samp([0, 1, 2], 0).confidence_interval(0.95)
    assert (0, expected.high) == ends(intervals.geometric_mean_interval([0, 1, 2]))


@pytest.mark.parametrize("count", [0, 7, 10])
def test_repeats_that_agree_exactly_have_the_binomial_interval(count):
    expected = stats.binomtest(3 * count, 30).proportion_ci(0.95)
    assert tuple(expected) == ends(intervals.repeated_binomial_interval([count] * 3, [10] * 3))


@pytest.mark.parametrize(("lose", "gain"), [(0.02, 0), (0.05, 0.05), (0.2, 0.05)])
def test_the_interval_of_a_drop_in_accuracy_holds_the_true_drop_at_least_95_times_in_100(lose, gain):
    counts = [(lost, gained, 100 - lost - gained) for lost in range(45) for gained in range(20)]
    found = [intervals.paired_drop_interval(lost=lost, gained=gained, total=100) for lost, gained, _ in counts]
    holding = [count for count, one in zip(counts, found, strict=True) if one.low <= lose - gain <= one.high]
    assert stats.multinomial.pmf(holding, 100, [lose, gain, 1 - lose - gain]).sum() >= 0.95


def test_with_many_questions_the_interval_of_a_drop_is_that_of_their_mean_difference():
    expected = stats.ttest_1samp([1] * 500 + [-1] * 300 + [0] * 9200, 0).confidence_interval(0.95)
    found = intervals.paired_drop_interval(lost=500, gained=300, total=10_000)
    assert (found.low, found.high) == pytest.approx(tuple(expected), rel=1e-3)


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_every_endpoint_takes_every_place_equally_often_and_repeats_are_spread_out(names):
    keys = schedule(Pilot.model_validate(pilot_settings(*map(endpoint, names))))[len(names) :]
    places = Counter((key.level, key.endpoint.name, index % len(names)) for index, key in enumerate(keys))
    assert set(places.values()) == {6 // len(names)} and len(places) == 2 * len(names) ** 2
    assert [key.repeat for key in keys] == sorted(key.repeat for key in keys)


def simulated(*, speed=1, late=0, failing=0, wrong=(0, 0)):
    """The decisions of many pilots with the default repeats, whose rates vary by 5% from run to run.

    The candidate has `speed` times the baseline's rate. At its better level, a fraction `late` of requests is too slow,
    more in some runs than others, and a fraction `failing` fails. A fraction `wrong` of each side's answers is wrong.
    """
    rng = Random(0)
    usual = {level: run(level) for level in (1, 2)}

    def noisy(level, rate, late=0, failing=0):
        slow = [SLOW] * rng.binomialvariate(100, late * rng.uniform(0.5, 1.5))
        odd = slow + [BROKEN] * rng.binomialvariate(100, failing)
        summary = usual[level].summary | {"request_throughput": rate * rng.lognormvariate(0, 0.05)}
        return usual[level].model_copy(update={"summary": summary, "outcomes": odd + [FAST] * (100 - len(odd))})

    def decide():
        runs = {("old", level): [noisy(level, level**2) for _ in range(6)] for level in (1, 2)}
        runs["new", 1] = [noisy(1, speed) for _ in range(6)]
        runs["new", 2] = [noisy(2, 4 * speed, late, failing) for _ in range(6)]
        for name, fraction in zip(("old", "new"), wrong, strict=True):
            runs[name, None] = answers(*("5" if rng.random() < fraction else "4" for _ in range(50)))
        return compared(runs).decision

    return Counter(decide() for _ in range(PILOTS))


@pytest.mark.parametrize(
    "truth",
    [{}, {"speed": 2, "late": 0.1}, {"speed": 2, "failing": 0.01}, {"speed": 2, "wrong": (0.1, 0.12)}],
    ids=["equal endpoints", "on the latency goal", "on the error budget", "on the allowed drop"],
)
def test_an_endpoint_on_a_limit_rarely_gets_a_go_or_a_no_go(truth):
    assert simulated(**truth)[CLOSE] >= 0.9 * PILOTS


@pytest.mark.parametrize(
    ("truth", "decision"),
    [
        ({"speed": 1.25, "late": 0.02}, GO),
        ({"speed": 0.8}, NO_GO),
        ({"speed": 2, "late": 0.3}, NO_GO),
        ({"speed": 2, "wrong": (0.02, 0.4)}, NO_GO),
    ],
)
def test_a_clear_difference_gets_its_verdict(truth, decision):
    assert simulated(**truth)[decision] >= 0.95 * PILOTS


def on_the_edge(level, rate):
    return [run(level, rate, [SLOW] * late) for late in (5, 15, 8, 12, 7, 11)]


def test_a_level_that_passes_in_some_repeats_is_named():
    comparison = compared({("new", 2): on_the_edge(2, 4)})
    assert (comparison.decision, comparison.levels[-1].standing) == (CLOSE, "edge, 3 of 6")
    assert ends(comparison.verdicts[0].saving_interval) == (-1, 0.5)
    assert any("new at concurrency 2 was acceptable in 3 of 6 repeats" in one for one in comparison.warnings)


@pytest.mark.parametrize(
    ("runs", "decision"),
    [
        ({("new", 1): run(1, 3), ("new", 2): on_the_edge(2, 4)}, GO),
        ({("new", 2): on_the_edge(2, 1.5)}, NO_GO),
        ({("new", 1): on_the_edge(1, 3), ("new", 2): on_the_edge(2, 4)}, CLOSE),
        ({("old", 2): on_the_edge(2, 2)}, GO),
        ({("old", 2): on_the_edge(2, 8)}, CLOSE),
        ({("old", 1): on_the_edge(1, 1), ("old", 2): run(2, 8, [SLOW] * 50)}, CLOSE),
        ({("old", level): run(level, level, [BROKEN]) for level in (1, 2)}, CLOSE),
    ],
)
def test_a_level_on_the_edge_matters_only_if_the_verdict_hangs_on_it(runs, decision):
    assert compared(runs).decision == decision


@pytest.mark.parametrize(
    "changes",
    [
        {"runs": {("new", None): answers("5", "5")}},
        {"runs": {("new", None): answers("So 4", "So 4")}, "quality": {"min_agreement": 0.97}},
        {"runs": {("old", None): run(None, outcomes=[BROKEN, *[outcome(answer="4")] * 49])}},
    ],
)
def test_a_few_answers_are_too_close_to_call_and_more_repeats_are_not_advised(changes):
    comparison = compared(**changes)
    assert (comparison.decision, comparison.advice) == (CLOSE, None)


@pytest.mark.parametrize(("rate", "decision"), [(4, CLOSE), (1, NO_GO)])
def test_a_close_candidate_is_worse_than_a_go_and_better_than_a_no_go(rate, decision):
    runs = {("new", 2): on_the_edge(2, 4), ("third", None): answers()}
    runs |= {("third", 1): run(1, 1), ("third", 2): run(2, rate)}
    assert compared(runs, endpoints=list(map(endpoint, ["old", "new", "third"]))).decision == decision


def test_the_plots_draw_the_intervals():
    comparison = compared({("new", 2): [run(2, rate, summary={"p50_ttft_ms": 100 * rate}) for rate in (3, 4, 5) * 2]})
    with mock.patch.object(plots, "_svg", lambda figure, _: [tuple(line.get_ydata()) for line in figure.axes[0].lines]):
        drawn = plots.cost_plot(comparison) + plots.latency_plot(comparison)
    for name in ("cost_conservative_dollars_per_million_tokens", "first_token_seconds_p50"):
        interval = comparison.levels[-1].intervals[name]
        assert interval.low < interval.high and (interval.low, interval.high) in drawn
