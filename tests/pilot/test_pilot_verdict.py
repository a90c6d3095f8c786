"""Costs, verdicts and warnings, from runs whose figures are chosen so that the answers can be worked out on paper."""

import pytest

from tests.pilot.endpoints import endpoint
from tests.pilot.made_up_runs import GOALS, answers, compared, outcome, run


def failed(comparison):
    return {check.subject for verdict in comparison.verdicts for check in verdict.checks if not check.passed}


def test_a_request_bears_chips_operators_and_idle_hours():
    new = {"utilisation": "50%", "operator_hours_per_month": 73}
    costs = compared(new=new, operator_dollars_per_hour=240).levels[-1].cost
    # (4 x $12 + $24) / 0.5 = $144 for 14,400 requests of 45 tokens; with $6 chips, $96.
    assert list(vars(costs["conservative"]).values()) == pytest.approx([0.01, 1e6 / 4500, 4500, 500])
    assert costs["optimistic"].dollars_per_request == pytest.approx(96 / 14400)


@pytest.mark.parametrize("late", [outcome(1.1, 1.2), outcome(0.1, 1.2), outcome(0.9, 1.8), outcome(error="Broken")])
def test_each_goal_and_a_failure_count_against_a_request(late):
    assert compared({("new", 2): run(2, odd=[late] * 7)}).levels[-1].share_within_goals == 0.93


@pytest.mark.parametrize(
    ("odd", "saving", "decision"),
    [
        ([outcome(5, 6)] * 7, 0.5, "go"),
        ([outcome(5, 6)] * 10, 0.5, "too close to call"),
        ([outcome(5, 6)] * 11, -1, "too close to call"),
        ([outcome(5, 6)] * 13, -1, "no go"),
        ([outcome(error="x")], 0.5, "too close to call"),
        ([outcome(error="x")] * 2, -1, "no go"),
    ],
)
def test_only_levels_within_the_goals_and_the_budget_set_the_cost(odd, saving, decision):
    comparison = compared({("new", 2): run(2, 4, odd)})
    assert [verdict.saving for verdict in comparison.verdicts] == pytest.approx([saving] * 2)
    assert comparison.decision == decision


def test_each_price_gets_its_own_verdict():
    comparison = compared(new={"price": {"conservative": 25, "optimistic": 11}})
    assert [(one.price, one.go) for one in comparison.verdicts] == [("conservative", False), ("optimistic", True)]
    assert comparison.decision == "depends on the price"


def test_one_candidate_that_fails_decides():
    third = {("third", None): answers(), ("third", 1): run(1, 1), ("third", 2): run(2, 1)}
    comparison = compared(third, endpoints=list(map(endpoint, ["old", "new", "third"])))
    assert ([one.go for one in comparison.verdicts], comparison.decision) == ([True, True, False, False], "no go")


def every_level(name, odd):
    return {(name, level): run(level, level, [odd] * 20) for level in (1, 2)}


@pytest.mark.parametrize(
    ("changes", "subjects"),
    [
        ({"goals": GOALS | {"saving": 0.49}}, set()),
        ({"goals": GOALS | {"saving": 0.51}}, {"Cost"}),
        ({"runs": every_level("new", outcome(5, 6))}, {"Latency and errors"}),
        ({"runs": every_level("old", outcome(5, 6))}, set()),
        ({"runs": every_level("old", outcome(error="x"))}, {"Cost"}),
        ({"runs": {("new", None): answers("It is 4.")}}, set()),
        ({"runs": {("new", None): answers("答案是4。", "答案是4", "2-4")}}, set()),
        ({"runs": {("new", None): answers(*["-4", "It is -4", "42", "14"] * 2)}}, {"Accuracy"}),
        ({"runs": {("old", None): run(None, outcomes=[outcome(answer="4"), outcome(error="x")] * 25)}}, {"Accuracy"}),
        (
            {"runs": every_level("new", outcome(1, 1)), "goals": {"tokens_per_second_per_user": 5}},
            {"Latency and errors"},
        ),
        ({"runs": {(name, None): answers(*[""] * 50) for name in ("old", "new")}}, {"Accuracy"}),
        ({"runs": {("new", None): answers(*["So 4"] * 6)}, "quality": {"min_agreement": 0.97}}, {"Agreement"}),
        (
            {
                "goals": GOALS | {"recovery_minutes": 20},
                "endpoints": [endpoint("old", recovery_minutes=5), endpoint("new", recovery_minutes=21)],
            },
            {"Recovery"},
        ),
    ],
)
def test_each_check_can_stop_a_move(changes, subjects):
    comparison = compared(**changes)
    assert (failed(comparison), comparison.decision) == (subjects, "no go" if subjects else "go")


@pytest.mark.parametrize("text", ["42", "-4", "It is -4", "4.5", "4?</think>5"])
def test_an_answer_that_only_resembles_the_expected_one_is_wrong(text):
    assert compared({("new", None): answers(text)}).quality[1].accuracy == 0.98


@pytest.mark.parametrize(
    ("new", "fields", "warning"),
    [
        ({"precision": "FP8"}, {"checkpoint": "/b/model"}, None),
        ({"precision": "nvfp4"}, {}, "differ in precision, so this compares more than hardware: old has fp8; new has"),
        ({"model": "other"}, {}, "differ in model"),
        ({"extra_body": {"top_k": 1}}, {}, "differ in extra_body"),
        ({}, {"checkpoint": "/a/smaller"}, "differ in the checkpoint"),
        ({}, {"summary": {"p50_tpot_ms": 0}}, "in one piece"),
        ({}, {"outcomes": [outcome(answer="[API key]")] * 100}, "use a longer key"),
        ({}, {"short_answers": 1}, "ignore_eos"),
        ({}, {"summary": {"total_output_tokens": 400}}, "longer or shorter"),
        ({}, {"cache_queried_tokens": None}, "hit rate is unknown"),
        ({}, {"repeat": None, "cache_hit_tokens": 1}, "KV transfers that failed"),
        ({}, {"cache_hit_tokens": 3900, "cache_transferred_tokens": 0}, None),
        ({}, {"cache_hit_tokens": 3900, "cache_transferred_tokens": 3900}, "If it is a decode server"),
        ({}, {"cache_hit_tokens": 3900, "cache_transferred_tokens": 4000}, None),
        ({}, {"cache_hit_tokens": 3900}, "may count KV transfers as hits. If it is a decode server of stock vLLM"),
        ({}, {"cache_queried_tokens": 9000}, "other traffic"),
        ({}, {"outcomes": [outcome()] * 99}, "Fewer than 100 requests ran at concurrency 2"),
        ({}, {"finished": "2026-02-01T00:00:00+00:00"}, "from 2026-01-01 to 2026-02-01"),
    ],
)
def test_an_unfair_comparison_gets_one_warning(new, fields, warning):
    warnings = compared({("new", 2): run(2, 4, **fields)}, new=new, quality={"max_drop": 0.1}).warnings
    assert [warning in found for found in warnings] == ([True] if warning else [])
