"""Finds the options that lead, going by the slow end of each range."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

from vllm_ironwood.costs.service import Pace
from vllm_ironwood.planning.options import Option, Question, at_concurrency, project


def leading(options: Sequence[Option], question: Question, *, tie_factor: float) -> list[Option]:
    """The cheapest that meets the goals, or else the nearest to them, and all that tie with it.

    The first is the one to serve. They keep the options' order of formats, and each format's best layout comes first.
    """
    goals = [option.projection.goals(question) for option in options]
    if "met" in goals:
        met = [option for option, goal in zip(options, goals, strict=True) if goal == "met"]
        unqueued = [option for option in met if option.projection.running == question.load.concurrency]
        scores = {option: option.projection.tokens_per_second_per_chip.slow for option in unqueued or met}
    else:
        near = [option for option, goal in zip(options, goals, strict=True) if goal == "possible"] or options
        scores = {option: 1 / option.projection.shortfall(question, "slow") for option in near}
    best = max(scores.values())
    tied = (option for option, score in scores.items() if tie_factor * score >= best)
    by_formats = itertools.groupby(tied, key=lambda option: replace(option.setup, layout=options[0].setup.layout))
    return [option for _, alike in by_formats for option in sorted(alike, key=scores.__getitem__, reverse=True)]


def concurrency_within_goals(option: Option, question: Question, slow: Pace) -> int:
    """The most requests at which it meets the goals even at the slow end, with as many seats as they need."""

    def misses(concurrency: int) -> bool:
        seats = -(-concurrency // option.setup.layout.ranks)
        return project(option.setup, at_concurrency(question, concurrency), slow, seats=seats).goals(question) != "met"

    return bisect.bisect_left(range(1, option.most_requests + 1), True, key=misses)
