"""Confidence intervals, and whether they settle which side of a limit a figure is on."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from scipy.special import betaincinv, ndtri, stdtrit

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2


@dataclass(frozen=True)
class Interval:
    low: float
    high: float


class Result(StrEnum):
    PASS = "pass"
    TOO_CLOSE = "too close to call"
    FAIL = "fail"


def worst(results: Iterable[Result]) -> Result:
    return max(results, key=list(Result).index)


def at_least(interval: Interval | None, limit: float) -> Result:
    if interval is None or interval.low < limit <= interval.high:
        return Result.TOO_CLOSE
    return Result.PASS if interval.low >= limit else Result.FAIL


def at_most(interval: Interval | None, limit: float) -> Result:
    return at_least(interval and Interval(-interval.high, -interval.low), -limit)


def with_interval(value: float | None, interval: Interval | None, write: Callable[[float], str]) -> str:
    """As in `4.20 (3.90 to 4.52)`."""
    if value is None:
        return "n/a"
    return f"{write(value)} ({write(interval.low)} to {write(interval.high)})" if interval else write(value)


def hull(intervals: Sequence[Interval]) -> Interval:
    return Interval(min(one.low for one in intervals), max(one.high for one in intervals))


def geometric_mean(values: Sequence[float]) -> float:
    """So that the mean of a cost is the cost of the mean rate. A 0 has no logarithm, and makes it the plain mean."""
    if len(values) == 1 or min(values) <= 0:
        return fmean(values)
    return math.exp(fmean(map(math.log, values)))


def geometric_mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's t, on the logarithms. One value says nothing about the spread, so it has no interval."""
    if len(values) < 2:
        return None
    if min(values) <= 0:
        plain = t_interval(values)
        return Interval(max(plain.low, 0), plain.high)
    logs = t_interval([math.log(value) for value in values])
    return Interval(math.exp(logs.low), math.exp(logs.high))


def binomial_interval(count: int, total: int) -> Interval:
    """Clopper and Pearson's."""
    low = betaincinv(count, total - count + 1, TAIL) if count else 0
    high = betaincinv(count + 1, total - count, 1 - TAIL) if count < total else 1
    return Interval(float(low), float(high))


def repeated_binomial_interval(counts: Sequence[int], totals: Sequence[int]) -> Interval:
    """Requests that share a run are often slow together, and a few repeats may agree by chance. This covers both.

    One run shows nothing of the first, so it has only the binomial interval.
    """
    if len(counts) == 1:
        return binomial_interval(counts[0], totals[0])
    between_repeats = t_interval([count / total for count, total in zip(counts, totals, strict=True)])
    both = hull([between_repeats, binomial_interval(sum(counts), sum(totals))])
    return Interval(max(both.low, 0), min(both.high, 1))


def paired_drop_interval(*, lost: int, gained: int, total: int) -> Interval:
    """Bonett and Price's adjusted Wald interval for the difference of two proportions of the same items."""
    drop = (lost - gained) / (total + 2)
    changed = (lost + gained + 2) / (total + 2)
    margin = float(ndtri(1 - TAIL)) * math.sqrt((changed - drop**2) / (total + 2))
    return Interval(max(drop - margin, -1), min(drop + margin, 1))


def t_interval(values: Sequence[float]) -> Interval:
    """Student's, for the mean of two or more values."""
    count = len(values)
    mean = fmean(values)
    variance = sum((value - mean) ** 2 for value in values) / (count - 1)
    margin = float(stdtrit(count - 1, 1 - TAIL)) * math.sqrt(variance / count)
    return Interval(mean - margin, mean + margin)
