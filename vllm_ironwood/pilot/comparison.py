"""All that a finished pilot found, as every report gives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from vllm_ironwood.pilot.cautions import Runs, find_cautions
from vllm_ironwood.pilot.levels import Level, level_of
from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.quality import Marks, mark
from vllm_ironwood.pilot.settings import PRICES, Pilot
from vllm_ironwood.pilot.verdict import Verdict, judge


class Decision(StrEnum):
    GO = "go"
    DEPENDS = "depends on the price"
    NO_GO = "no go"


@dataclass(frozen=True)
class Comparison:
    pilot: Pilot
    tools: list[str]
    decision: Decision  # the worst candidate's
    verdicts: list[Verdict]
    warnings: list[str]
    levels: list[Level]
    quality: list[Marks]


def compare(pilot: Pilot, questions: Sequence[Request], runs: Runs) -> Comparison:
    endpoints, candidates, baseline = pilot.endpoints, pilot.endpoints[1:], runs[pilot.baseline.name, None]
    levels = [level_of(runs[one.name, level], pilot, one) for level in pilot.concurrency for one in endpoints]
    marks = {one.name: mark(one.name, questions, runs[one.name, None], baseline=baseline) for one in endpoints}
    verdicts = [judge(pilot, candidate, price, levels, marks) for candidate in candidates for price in PRICES]
    fewest = min(sum(verdict.go for verdict in verdicts if verdict.endpoint == one.name) for one in candidates)
    return Comparison(
        pilot,
        tools=sorted({run.tool for run in runs.values()}),
        decision=Decision.GO if fewest == len(PRICES) else Decision.DEPENDS if fewest else Decision.NO_GO,
        verdicts=verdicts,
        warnings=find_cautions(pilot, runs, levels),
        levels=levels,
        quality=list(marks.values()),
    )
