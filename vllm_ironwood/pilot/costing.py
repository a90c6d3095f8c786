"""What a request costs on each side, allowing for noise and for levels that may or may not be acceptable."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vllm_ironwood.pilot.intervals import Interval, Result, hull
from vllm_ironwood.pilot.levels import Level


@dataclass(frozen=True)
class Costing:
    level: Level  # the cheapest that qualifies, as measured
    dollars_per_request: float
    interval: Interval | None  # reaches to any level that could be the cheapest to qualify


def cost_of_candidate(levels: Sequence[Level], price: str) -> Costing | None:
    """None if every level is clearly unacceptable."""
    possible = [level for level in levels if level.result != Result.FAIL]
    if not (level := cheapest(one for one in levels if one.acceptable) or cheapest(possible)):
        return None
    return Costing(level, level.cost[price].dollars_per_request, _least_cost(levels, price, lambda one: one.result))


def cost_of_baseline(levels: Sequence[Level], price: str, *, error_budget: float) -> Costing | None:
    """A baseline that is too slow at every level still has a cost to beat. One that is failing does not."""
    level = (
        cheapest(one for one in levels if one.acceptable)
        or cheapest(one for one in levels if one.error_share <= error_budget)
        or cheapest(one for one in levels if one.error_result != Result.FAIL)
    )
    if not level:
        return None
    cases = [_least_cost(levels, price, lambda one: one.result)]
    if not any(one.result == Result.PASS for one in levels):
        cases.append(_least_cost(levels, price, lambda one: one.error_result))
    intervals = [case for case in cases if case]
    return Costing(level, level.cost[price].dollars_per_request, hull(intervals) if intervals else None)


def saving_interval(own: Costing, base: Costing) -> Interval | None:
    """From the far ends of the two costs, so it holds 0 exactly when their intervals overlap."""
    if not own.interval or not base.interval:
        return None
    return Interval(1 - own.interval.high / base.interval.low, 1 - own.interval.low / base.interval.high)


def cheapest(levels: Iterable[Level]) -> Level | None:
    """An endpoint's hour costs the same at every level."""
    return max(levels, key=lambda level: level.requests_per_second, default=None)


def _least_cost(levels: Sequence[Level], price: str, qualifies: Callable[[Level], Result]) -> Interval | None:
    """At best every level on the edge qualifies. At worst none does, or only the dearest if there is no other."""
    costs = [(qualifies(level), level.intervals[f"cost_{price}_dollars_per_request"]) for level in levels]
    possible = [cost for result, cost in costs if cost and result != Result.FAIL]
    if not possible:
        return None
    widest = hull(possible)
    sure = [cost.high for result, cost in costs if cost and result == Result.PASS]
    return Interval(widest.low, min(sure, default=widest.high))
