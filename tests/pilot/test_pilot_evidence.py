"""What few requests, few questions and a single run can decide, and what the verdict says of them."""

import pytest

from tests.pilot.endpoints import pilot_settings
from tests.pilot.made_up_runs import GOALS, QUESTIONS, answers, compared, outcome, run
from vllm_ironwood.pilot.settings import Pilot
from vllm_ironwood.pilot.workload import Workload

SLOW = outcome(5, 6)
BROKEN = outcome(error="x")


def finding(comparison, subject):
    return next(check.finding for check in comparison.verdicts[0].checks if check.subject.startswith(subject))


def unsure(comparison):
    return [warning for warning in comparison.warnings if "to be sure" in warning]


def with_questions(count, *, lost=0, gained=0, **quality):
    old = answers(*["5"] * gained, count=count)
    new = answers(*["4"] * gained, *["5"] * lost, count=count)
    return compared({("old", None): old, ("new", None): new}, questions=QUESTIONS[:1] * count, quality=quality)


def with_requests(outcomes):
    runs = {("new", level): run(level, 2 * level, outcomes=outcomes) for level in (1, 2)}
    return compared(runs, repeats=2, quality={"max_drop": 0.1})


def test_the_default_questions_give_a_go_to_equals_that_differ_on_a_few_answers(tmp_path):
    count = len(Workload.of(Pilot.model_validate(pilot_settings()), folder=tmp_path).questions)
    changes = [(1, 3), (4, 0), (10, 10), (5, 0)]
    decisions = [with_questions(count, lost=lost, gained=gained).decision for lost, gained in changes]
    assert decisions == ["go", "go", "go", "too close to call"]


@pytest.mark.parametrize(
    ("quality", "remedy"),
    [
        ({}, "raise quality.generated_questions, up to 10,000"),
        ({"generated_questions": 10_000}, "give your own in quality.path"),
        ({"path": "own.jsonl"}, "add some to the file in quality.path"),
    ],
)
def test_accuracy_that_is_too_close_names_the_key_for_more_questions(quality, remedy):
    assert remedy in finding(with_questions(100, lost=1, gained=3, **quality), "Accuracy")


@pytest.mark.parametrize(
    ("outcomes", "seen"),
    [  # With no fault in n, the bound is 1 - 0.025 ** (1 / n).
        ([outcome()], "no fault in 2 requests; up to 84.2% could fail or miss the goals"),
        ([SLOW] + [outcome()] * 99, "no failure in 200 requests; up to 1.8% could fail"),
    ],
)
def test_a_level_that_passes_only_for_having_no_fault_says_what_was_seen(outcomes, seen):
    comparison = with_requests(outcomes)
    assert comparison.decision == "go"
    assert seen in finding(comparison, "Latency") and "sure" not in finding(comparison, "Latency")
    assert [seen in warning for warning in unsure(comparison) if warning.startswith("new")] == [True, True]


def test_a_level_is_called_sure_once_its_intervals_support_the_limits():
    comparison = with_requests([outcome()] * 184)
    assert "sure of" in finding(comparison, "Latency")
    assert not any(warning.startswith("new") for warning in unsure(comparison))


def test_three_questions_pass_with_their_intervals_and_a_warning_for_each_check():
    comparison = with_questions(3, min_agreement=0.9)
    # 1.96 x sqrt(2) / 5 is 0.554, and 0.025 ** (1 / 3) is 0.292.
    assert "(-55.4 to 55.4) points" in finding(comparison, "Accuracy")
    accuracy, agreement = unsure(comparison)
    assert "no answer in 3 questions" in accuracy and "could be 55.4 points" in accuracy
    assert "as few as 29.2% could agree" in agreement
    assert not unsure(with_questions(137, min_agreement=0.9))


@pytest.mark.parametrize(
    ("odd", "rate", "decision", "standing"),
    [
        ([SLOW] * 100, 0.01, "no go", "no, 0 of 1"),
        ([SLOW] * 17, 9, "no go", "no, 0 of 1"),
        ([SLOW] * 16, 9, "too close to call", "unsure, 0 of 1"),
        ([BROKEN] * 4, 9, "no go", "no, 0 of 1"),
        ([BROKEN] * 3, 9, "too close to call", "unsure, 0 of 1"),
        ([], 0.01, "too close to call", "unsure, 1 of 1"),
    ],
)
def test_a_single_run_is_a_no_go_only_if_its_binomial_interval_misses(odd, rate, decision, standing):
    comparison = compared({("new", level): run(level, rate, odd) for level in (1, 2)}, repeats=1)
    assert (comparison.decision, comparison.levels[-1].standing) == (decision, standing)


def test_a_single_run_does_not_pass_however_many_its_requests():
    comparison = compared({("new", 2): run(2, 4, outcomes=[outcome()] * 1000)}, repeats=1)
    assert comparison.levels[-1].result == "too close to call"


@pytest.mark.parametrize(
    ("fault", "counts", "decision"),
    [(SLOW, (50, 40), "no go"), (SLOW, (50, 16), "too close to call"), (BROKEN, (4, 9), "no go")],
)
def test_a_level_fails_if_every_repeat_clearly_does(fault, counts, decision):
    runs = {("new", level): [run(level, 9, [fault] * count) for count in counts] for level in (1, 2)}
    assert compared(runs, repeats=2).decision == decision


@pytest.mark.parametrize(("fault", "limit"), [(BROKEN, {"error_budget": 0}), (SLOW, {"goals": GOALS | {"share": 1}})])
def test_one_fault_fails_a_limit_that_allows_none(fault, limit):
    runs = {("new", level): [run(level, 9, [fault]), *[run(level, 9)] * 5] for level in (1, 2)}
    assert (compared(runs, **limit).decision, compared(**limit).decision) == ("no go", "go")


@pytest.mark.parametrize(
    "limit",
    [
        {"error_budget": 0},
        {"goals": GOALS | {"share": 1}},
        {"quality": {"max_drop": 0}},
        {"quality": {"max_drop": 0.1, "min_agreement": 1}},
    ],
)
def test_a_larger_sample_is_not_advised_for_a_limit_that_none_can_prove(limit):
    warnings = unsure(compared(**{"quality": {"max_drop": 0.1}} | limit))
    assert warnings and all("No sample can prove" in one and "more" not in one for one in warnings)


def test_one_question_in_500_that_the_baseline_failed_is_too_close_and_names_its_remedy():
    runs = {("old", None): run(None, outcomes=[BROKEN, *[outcome(answer="4")] * 499])}
    comparison = compared(runs | {("new", None): answers(count=500)}, questions=QUESTIONS[:1] * 500)
    assert comparison.decision == "too close to call"
    assert "to 1.1%), where the error budget is 1%; repair it, and delete its" in finding(comparison, "Accuracy")
