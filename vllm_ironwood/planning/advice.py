"""Makes a plan: all the options, and those that lead, going by the slow end of each range."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vllm_ironwood.costs.service import Pace
from vllm_ironwood.planning.calibration import Calibration, calibrate
from vllm_ironwood.planning.options import Misfit, Option, Question, list_options, project
from vllm_ironwood.specs import TPU7X, Layout


@dataclass(frozen=True)
class Plan:
    question: Question
    calibration: Calibration
    options: list[Option | Misfit]
    leaders: list[Option]  # several, if the projections cannot tell them apart
    within_goals: int | None  # the chosen one's highest concurrency, if there are goals

    @property
    def fitting(self) -> list[Option]:
        return [option for option in self.options if isinstance(option, Option)]

    @property
    def chosen(self) -> Option:
        return self.leaders[0]

    @property
    def leading_layouts(self) -> list[Layout]:
        return sorted({option.setup.layout for option in self.leaders}, key=lambda layout: layout.tp)

    @property
    def near_misses(self) -> list[Option]:
        """The leaders that miss goals which the chosen one meets."""
        return [option for option in self.leaders if option.goals != "met"] if self.chosen.goals == "met" else []

    @property
    def chips(self) -> int:
        return self.chosen.setup.layout.devices // TPU7X.devices_per_chip


def make_plan(question: Question) -> Plan:
    calibration = calibrate()
    options = list_options(question, calibration.efficiency.pace)
    leaders = _leaders([option for option in options if isinstance(option, Option)], question, calibration)
    has_goals = question.first_token_seconds or question.tokens_per_second_per_user
    within = _concurrency_within_goals(leaders[0], question, calibration.efficiency.pace) if has_goals else None
    return Plan(question, calibration, options, leaders, within)


def _leaders(options: Sequence[Option], question: Question, calibration: Calibration) -> list[Option]:
    """The cheapest that meets the goals, or else the nearest to them, and all that tie with it.

    The first is the one to serve, and meets the goals if any does.
    """

    def shortfall(option: Option) -> float:
        return option.projection.shortfall(question, "slow")

    def unqueued(option: Option) -> bool:
        return option.projection.running == question.load.concurrency

    met = [option for option in options if option.goals == "met"]
    if not met:
        near = [option for option in options if option.goals == "possible"] or options
        least = min(map(shortfall, near))
        return _in_order([option for option in near if shortfall(option) <= calibration.tie_factor * least], shortfall)
    rivals = [option for option in options if shortfall(option) <= calibration.worst_underestimate]
    if any(map(unqueued, met)):
        rivals = list(filter(unqueued, rivals))
    least = min(_cost(option) for option in rivals if option in met)
    tied = _in_order([option for option in rivals if _cost(option) <= calibration.tie_factor * least], _cost)
    return sorted(tied, key=lambda option: option not in met)


def _concurrency_within_goals(option: Option, question: Question, slow: Pace) -> int:
    """The most requests at which it meets the goals even at the slow end, with --max-num-seqs raised to suit."""

    def misses(concurrency: int) -> bool:
        max_num_seqs = -(-concurrency // option.setup.layout.ranks)
        loaded = replace(question, load=replace(question.load, concurrency=concurrency))
        return project(option.setup, loaded, slow, max_num_seqs=max_num_seqs).goals(question) != "met"

    return bisect.bisect_left(range(1, option.most_requests + 1), True, key=misses)


def _cost(option: Option) -> float:
    return option.projection.dollars_per_million_tokens.slow


def _in_order(options: Sequence[Option], badness: Callable[[Option], float]) -> list[Option]:
    """Keep the order of formats, and put each format's best layout first."""
    by_formats = itertools.groupby(options, key=lambda option: replace(option.setup, layout=options[0].setup.layout))
    return [option for _, alike in by_formats for option in sorted(alike, key=badness)]
