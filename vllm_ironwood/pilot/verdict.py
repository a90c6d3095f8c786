"""Decides, for one candidate under one price, whether the move from the baseline is worth making."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from vllm_ironwood.figures import figure
from vllm_ironwood.pilot.levels import Level
from vllm_ironwood.pilot.quality import Marks
from vllm_ironwood.pilot.settings import Endpoint, Pilot

ROUNDING = 1e-9  # 0.98 - 0.96 is above 0.02 in floating point


@dataclass(frozen=True)
class Check:
    subject: str
    passed: bool
    finding: str


@dataclass(frozen=True)
class Verdict:
    endpoint: str
    price: str
    go: bool
    saving: float | None  # per completed request, with each side at its cheapest acceptable level
    checks: list[Check]


def judge(
    pilot: Pilot, candidate: Endpoint, price: str, levels: Sequence[Level], marks: Mapping[str, Marks]
) -> Verdict:
    goals, saving = pilot.goals, None
    own = _cheapest(level for level in levels if level.endpoint == candidate.name and level.acceptable)
    # A baseline that is too slow at every level still has a cost to beat. One that is failing does not.
    sound = [one for one in levels if one.endpoint == pilot.baseline.name and one.error_share <= pilot.error_budget]
    base = _cheapest(level for level in sound if level.acceptable) or _cheapest(sound)
    wanted = f"at least {goals.share * 100:g}% within the goals and at most {pilot.error_budget * 100:g}% failed"
    where = f"Concurrency {own.concurrency} is its cheapest level with" if own else "No level has"
    checks = [Check("Latency and errors", bool(own), f"{where} {wanted}.")]
    if own and base:
        ours, theirs = (level.cost[price].dollars_per_request for level in (own, base))
        saving = 1 - ours / theirs
        finding = (
            f"${figure(1e3 * ours)} per 1,000 requests, against the baseline's ${figure(1e3 * theirs)} at concurrency "
            f"{base.concurrency}{'' if base.acceptable else ', where it misses the goals'}: {abs(saving):.1%} "
            f"{'less' if saving >= 0 else 'more'}. The goal is a saving of at least {goals.saving * 100:g}%."
        )
        checks.append(Check("Cost", saving >= goals.saving, finding))
    elif own:
        checks.append(Check("Cost", False, "The baseline is over the error budget at every level; repair it."))
    checks += _quality_checks(pilot, marks[candidate.name], marks[pilot.baseline.name])
    if goals.recovery_minutes and (minutes := candidate.recovery_minutes) is not None:
        finding = f"{minutes:g} minutes, as the pilot file states; the limit is {goals.recovery_minutes:g}."
        checks.append(Check("Recovery", minutes <= goals.recovery_minutes, finding))
    return Verdict(candidate.name, price, all(check.passed for check in checks), saving, checks)


def _cheapest(levels: Iterable[Level]) -> Level | None:
    """An endpoint's hour costs the same at every level."""
    return max(levels, key=lambda level: level.requests_per_second, default=None)


def _quality_checks(pilot: Pilot, own: Marks, base: Marks) -> Iterator[Check]:
    quality = pilot.quality
    if base.errors > pilot.error_budget * len(base.answers):
        finding = f"The baseline failed {base.errors} of the questions; repair it, and delete its stored run of them."
        yield Check("Accuracy", False, finding)
    elif base.accuracy == 0:
        finding = "The baseline got no answer right, so this shows nothing; raise quality.max_tokens, or ask others."
        yield Check("Accuracy", False, finding)
    elif own.accuracy is not None and base.accuracy is not None:
        finding = (
            f"{own.accuracy:.1%} of answers are right, and {base.accuracy:.1%} of the baseline's; "
            f"it may drop by {quality.max_drop * 100:g} points."
        )
        yield Check("Accuracy", base.accuracy - own.accuracy <= quality.max_drop + ROUNDING, finding)
    if quality.min_agreement:
        finding = f"{own.agreement:.1%} of answers are the baseline's; {quality.min_agreement * 100:g}% must be."
        yield Check("Agreement", own.agreement >= quality.min_agreement, finding)
