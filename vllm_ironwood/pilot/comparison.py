"""All that a finished pilot found, as every report gives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from vllm_ironwood.pilot.intervals import CONFIDENCE, Result
from vllm_ironwood.pilot.levels import Level, level_of
from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.quality import Scores, score
from vllm_ironwood.pilot.settings import DEFAULT_REPEATS, MOST_REPEATS, PRICES, Pilot
from vllm_ironwood.pilot.verdict import COST, LATENCY, Decision, Verdict, judge
from vllm_ironwood.pilot.warnings import Runs, find_warnings


@dataclass(frozen=True)
class Comparison:
    pilot: Pilot
    tools: list[str]
    decision: Decision  # the worst candidate's
    verdicts: list[Verdict]
    warnings: list[str]
    levels: list[Level]
    quality: list[Scores]
    confidence: float = CONFIDENCE

    @property
    def advice(self) -> str | None:
        """What to do about a level or a cost that is too close to call. Other checks name their own remedy."""
        checks = [check for one in self.verdicts if one.decision == Decision.TOO_CLOSE for check in one.checks]
        if not any(check.result == Result.TOO_CLOSE and check.subject in (LATENCY, COST) for check in checks):
            return None
        if (repeats := self.pilot.repeats) == MOST_REPEATS:
            return "To narrow the intervals, send more requests at each level. The endpoints may simply be alike."
        more = min(max(2 * repeats, DEFAULT_REPEATS), MOST_REPEATS)
        return f"To know more, set repeats to {more} in the pilot file and run it again. The stored runs are kept."


def compare(pilot: Pilot, questions: Sequence[Request], runs: Runs) -> Comparison:
    endpoints = pilot.endpoints
    (baseline,) = runs[pilot.baseline.name, None]
    levels = [level_of(runs[one.name, level], pilot, one) for level in pilot.concurrency for one in endpoints]
    scores = {one.name: score(one.name, questions, runs[one.name, None][0], baseline=baseline) for one in endpoints}
    verdicts = [judge(pilot, candidate, price, levels, scores) for candidate in endpoints[1:] for price in PRICES]
    decisions = map(_under_both_prices, batched(verdicts, len(PRICES)))
    quality = list(scores.values())
    return Comparison(
        pilot,
        tools=sorted({run.tool for repeats in runs.values() for run in repeats}),
        decision=max(decisions, key=list(Decision).index),
        verdicts=verdicts,
        warnings=find_warnings(pilot, runs, levels, quality),
        levels=levels,
        quality=quality,
    )


def _under_both_prices(verdicts: Sequence[Verdict]) -> Decision:
    decisions = {verdict.decision for verdict in verdicts}
    if Decision.TOO_CLOSE in decisions:
        return Decision.TOO_CLOSE
    return decisions.pop() if len(decisions) == 1 else Decision.DEPENDS
