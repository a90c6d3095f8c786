"""Decides, for one candidate under one price, whether the move from the baseline is worth making."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from vllm_ironwood.figures import figure, percent
from vllm_ironwood.pilot.costing import Costing, cheapest, cost_of_baseline, cost_of_candidate, saving_interval
from vllm_ironwood.pilot.intervals import Interval, Result, at_least, at_most, binomial_interval, with_interval, worst
from vllm_ironwood.pilot.levels import Level, unproven
from vllm_ironwood.pilot.quality import Scores
from vllm_ironwood.pilot.settings import Endpoint, Pilot

LATENCY = "Latency and errors"
COST = "Cost"


class Decision(StrEnum):
    """From best to worst. One that is too close to call may yet be a no go."""

    GO = "go"
    DEPENDS = "depends on the price"
    TOO_CLOSE = "too close to call"
    NO_GO = "no go"


DECISIONS = {Result.PASS: Decision.GO, Result.TOO_CLOSE: Decision.TOO_CLOSE, Result.FAIL: Decision.NO_GO}


@dataclass(frozen=True)
class Check:
    subject: str
    passed: bool
    finding: str
    result: Result


@dataclass(frozen=True)
class Verdict:
    endpoint: str
    price: str
    go: bool
    saving: float | None  # per completed request, with each side at its cheapest acceptable level
    checks: list[Check]
    decision: Decision
    saving_interval: Interval | None


def judge(
    pilot: Pilot, candidate: Endpoint, price: str, levels: Sequence[Level], scores: Mapping[str, Scores]
) -> Verdict:
    own_levels = [level for level in levels if level.endpoint == candidate.name]
    base_levels = [level for level in levels if level.endpoint == pilot.baseline.name]
    own = cost_of_candidate(own_levels, price)
    base = cost_of_baseline(base_levels, price, error_budget=pilot.error_budget)
    checks = [_latency_check(pilot, own_levels)]
    if own and base:
        checks.append(_cost_check(pilot, own, base, own_levels=own_levels, base_levels=base_levels))
    elif own:
        checks.append(_check(COST, Result.FAIL, "The baseline is over the error budget at every level; repair it."))
    checks += _accuracy_checks(pilot, scores[candidate.name], scores[pilot.baseline.name])
    if pilot.quality.min_agreement:
        checks.append(_agreement_check(pilot, scores[candidate.name]))
    if (limit := pilot.goals.recovery_minutes) and (minutes := candidate.recovery_minutes) is not None:
        finding = f"{minutes:g} minutes, as the pilot file states; the limit is {limit:g}."
        checks.append(_check("Recovery", Result.PASS if minutes <= limit else Result.FAIL, finding))

    decision = DECISIONS[worst(check.result for check in checks)]
    saving = interval = None
    if own and base and own.level.acceptable and base.level.error_share <= pilot.error_budget:
        saving = _saving(own, base)
        interval = saving_interval(own, base)
    return Verdict(candidate.name, price, decision == Decision.GO, saving, checks, decision, interval)


def _check(subject: str, result: Result, finding: str) -> Check:
    return Check(subject, result == Result.PASS, finding, result)


def _latency_check(pilot: Pilot, levels: Sequence[Level]) -> Check:
    wanted = f"at least {pilot.goals.share * 100:g}% within the goals and at most {pilot.error_budget * 100:g}% failed"
    if best := cheapest(level for level in levels if level.result == Result.PASS):
        finding = f"Concurrency {best.concurrency} is its cheapest level sure of {wanted}."
        if seen := unproven(best, pilot):
            finding = f"Concurrency {best.concurrency}, its cheapest level to pass, had {seen}. It needs {wanted}."
        return _check(LATENCY, Result.PASS, finding)
    if all(level.result == Result.FAIL for level in levels):
        return _check(LATENCY, Result.FAIL, f"No level has {wanted}.")
    if pilot.repeats == 1:
        met = _listed(level for level in levels if level.acceptable)
        where = f"Concurrency {met}" if met else "No level"
        return _check(LATENCY, Result.TOO_CLOSE, f"{where} had {wanted}, but one run settles only a clear miss.")
    edge = _listed(level for level in levels if level.result == Result.TOO_CLOSE)
    return _check(LATENCY, Result.TOO_CLOSE, f"No level is sure of {wanted}; it is on the edge at {edge}.")


def _cost_check(
    pilot: Pilot, own: Costing, base: Costing, *, own_levels: Sequence[Level], base_levels: Sequence[Level]
) -> Check:
    interval = saving_interval(own, base)
    result = at_least(interval, pilot.goals.saving)
    remark = "" if base.level.acceptable else ", where it misses the goals"
    finding = (
        f"{_dollars(own)} per 1,000 requests at concurrency {own.level.concurrency}, against the baseline's "
        f"{_dollars(base)} at {base.level.concurrency}{remark}. "
        f"The saving is {with_interval(_saving(own, base), interval, percent)}, "
        f"and must be at least {pilot.goals.saving * 100:g}%."
    )
    if not interval:
        return _check(COST, result, f"{finding} One run gives a cost no interval.")
    if result == Result.PASS and not any(level.error_result == Result.PASS for level in base_levels):
        return _check(COST, Result.TOO_CLOSE, f"{finding} But the baseline may be over the error budget.")
    if result == Result.TOO_CLOSE and any(level.result == Result.TOO_CLOSE for level in (*own_levels, *base_levels)):
        finding += " The intervals allow for each level on the edge being acceptable or not."
    return _check(COST, result, finding)


def _accuracy_checks(pilot: Pilot, own: Scores, base: Scores) -> Iterator[Check]:
    failures = binomial_interval(base.errors, len(base.answers))
    baseline_result = at_most(failures, pilot.error_budget) if base.errors else Result.PASS
    if baseline_result != Result.PASS:
        fraction = with_interval(base.errors / len(base.answers), failures, percent)
        finding = (
            f"The baseline failed {base.errors} of the questions, or {fraction}, where the error budget is "
            f"{pilot.error_budget * 100:g}%; repair it, and delete its stored run of them to ask again."
        )
        yield _check("Accuracy", baseline_result, finding)
    if baseline_result == Result.FAIL:
        return
    if base.accuracy == 0:
        finding = "The baseline got no answer right, so this shows nothing; raise quality.max_tokens, or ask others."
        yield _check("Accuracy", Result.FAIL, finding)
    elif own.accuracy is not None and base.accuracy is not None:
        limit = pilot.quality.max_drop
        drop = with_interval(base.accuracy - own.accuracy, own.accuracy_drop_interval, lambda one: f"{100 * one:.1f}")
        finding = (
            f"{own.accuracy:.1%} of answers are right, and {base.accuracy:.1%} of the baseline's: "
            f"a drop of {drop} points, where {limit * 100:g} are allowed."
        )
        if own.lost:
            yield _quality_check("Accuracy", at_most(own.accuracy_drop_interval, limit), finding, pilot)
        else:
            yield _check("Accuracy", Result.PASS, f"{finding} It lost no answer in {own.scored:,} questions.")


def _agreement_check(pilot: Pilot, own: Scores) -> Check:
    limit = pilot.quality.min_agreement
    result = Result.PASS if own.agreement == 1 else at_least(own.agreement_interval, limit)
    finding = (
        f"{with_interval(own.agreement, own.agreement_interval, percent)} of {len(own.answers):,} answers are the "
        f"baseline's; {limit * 100:g}% must be."
    )
    return _quality_check("Agreement", result, finding, pilot)


def _quality_check(subject: str, result: Result, finding: str, pilot: Pilot) -> Check:
    if result == Result.TOO_CLOSE:
        finding += f" Only more questions can settle it; {pilot.quality.how_to_ask_more}."
    return _check(subject, result, finding)


def _saving(own: Costing, base: Costing) -> float:
    return 1 - own.dollars_per_request / base.dollars_per_request


def _dollars(costing: Costing) -> str:
    return with_interval(costing.dollars_per_request, costing.interval, lambda dollars: f"${figure(1e3 * dollars)}")


def _listed(levels: Iterable[Level]) -> str:
    return ", ".join(str(level.concurrency) for level in levels)
