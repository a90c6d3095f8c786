"""Finds the options that lead, going by the slow end of each range."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_ironwood.costs.service import Pace
from vllm_ironwood.planning.calibration import Calibration
from vllm_ironwood.planning.options import Option, Question, at_concurrency, project


def leading(options: Sequence[Option], question: Question, calibration: Calibration) -> list[Option]:
    """The cheapest that meets the goals, or else the nearest to them, and all that tie with it.

    The first is the one to serve, and meets the goals if any does.
    """

    def shortfall(option: Option) -> float:
        return option.projection.shortfall(question, "slow")

    def unqueued(option: Option) -> bool:
        return option.projection.running == question.load.concurrency

    tie_factor = calibration.tie_factor
    met = [option for option in options if option.projection.goals(question) == "met"]
    if not met:
        near = [option for option in options if option.projection.goals(question) == "possible"] or options
        least = min(map(shortfall, near))
        return _in_order([option for option in near if shortfall(option) <= tie_factor * least], shortfall)
    rivals = [option for option in options if shortfall(option) <= calibration.worst_underestimate]
    if any(map(unqueued, met)):
        rivals = list(filter(unqueued, rivals))
    least = min(_cost(option) for option in rivals if option in met)
    tied = _in_order([option for option in rivals if _cost(option) <= tie_factor * least], _cost)
    return sorted(tied, key=lambda option: option not in met)


def concurrency_within_goals(option: Option, question: Question, slow: Pace) -> int:
    """The most requests at which it meets the goals even at the slow end, with as many seats as they need."""

    def misses(concurrency: int) -> bool:
        max_num_seqs = -(-concurrency // option.setup.layout.ranks)
        return (
            project(option.setup, at_concurrency(question, concurrency), slow, max_num_seqs=max_num_seqs).goals(
                question
            )
            != "met"
        )

    return bisect.bisect_left(range(1, option.most_requests + 1), True, key=misses)


def _cost(option: Option) -> float:
    return option.projection.dollars_per_million_tokens.slow


def _in_order(options: Sequence[Option], badness: Callable[[Option], float]) -> list[Option]:
    """Keep the order of formats, and put each format's best layout first."""
    by_formats = itertools.groupby(options, key=lambda option: replace(option.setup, layout=options[0].setup.layout))
    return [option for _, alike in by_formats for option in sorted(alike, key=badness)]
