"""One endpoint's figures at one concurrency, over its repeats.

Each repeat's rates and percentiles are the load tool's; goals, costs and intervals are added.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

from vllm_ironwood.figures import percent
from vllm_ironwood.pilot import intervals
from vllm_ironwood.pilot.intervals import Interval, Result, at_least, at_most, repeated_binomial_interval
from vllm_ironwood.pilot.settings import PRICES, Endpoint, Goals, Pilot
from vllm_ironwood.pilot.store import Outcome, Run

LATENCIES = {"inter_token_seconds": "itl", "first_token_seconds": "ttft", "end_to_end_seconds": "e2el"}


@dataclass(frozen=True)
class Tail:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Cost:
    dollars_per_request: float  # for each one that completed
    dollars_per_million_tokens: float  # input and output together, as is the next
    tokens_per_dollar: float
    output_tokens_per_dollar: float


@dataclass(frozen=True)
class Level:
    endpoint: str
    concurrency: int
    finished: str
    requests: int  # in all repeats, as are the errors, the fractions and the hit rate
    errors: int
    error_share: float
    share_within_goals: float
    acceptable: bool  # within both the goals and the error budget, as measured
    mean_input_tokens: float
    mean_output_tokens: float
    cache_hit_rate: float | None
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    total_tokens_per_second_per_chip: float
    tokens_per_second_per_user: float | None  # the median request's, after its first token
    inter_token_seconds: Tail
    first_token_seconds: Tail
    end_to_end_seconds: Tail
    cost: dict[str, Cost]  # by price
    repeats: int
    acceptable_repeats: int
    result: Result  # whether it is acceptable, allowing for noise
    error_result: Result  # the same for the error budget alone
    intervals: dict[str, Interval | None]  # by the figure's column in levels.csv

    @property
    def standing(self) -> str:
        """Whether it is acceptable, for a table."""
        close = "edge" if self.repeats > 1 else "unsure"
        word = {Result.PASS: "yes", Result.TOO_CLOSE: close, Result.FAIL: "no"}[self.result]
        return f"{word}, {self.acceptable_repeats} of {self.repeats}"


def level_of(runs: Sequence[Run], pilot: Pilot, endpoint: Endpoint) -> Level:
    counts = [len(run.outcomes) for run in runs]
    errors = [sum(bool(outcome.error) for outcome in run.outcomes) for run in runs]
    within = [sum(meets(outcome, pilot.goals) for outcome in run.outcomes) for run in runs]
    means, of_means = _over_repeats([_figures(run.summary, pilot, endpoint) for run in runs])
    fractions = {"error_share": errors, "share_within_goals": within}
    goal_result = _fraction_result(within, counts, at_least, pilot.goals.share, perfect=1)
    error_result = _fraction_result(errors, counts, at_most, pilot.error_budget, perfect=0)

    def acceptable(count: int, within_goals: int, failed: int) -> bool:
        return within_goals / count >= pilot.goals.share and failed / count <= pilot.error_budget

    def total(name: str) -> float:
        return sum(run.summary[name] for run in runs)

    return Level(
        endpoint=endpoint.name,
        concurrency=runs[0].conditions["concurrency"],
        finished=max(run.finished for run in runs),
        requests=sum(counts),
        errors=sum(errors),
        error_share=sum(errors) / sum(counts),
        share_within_goals=sum(within) / sum(counts),
        acceptable=acceptable(sum(counts), sum(within), sum(errors)),
        mean_input_tokens=total("total_input_tokens") / total("completed"),
        mean_output_tokens=total("total_output_tokens") / total("completed"),
        cache_hit_rate=_hit_rate(runs),
        requests_per_second=means["requests_per_second"],
        output_tokens_per_second=means["output_tokens_per_second"],
        total_tokens_per_second=means["total_tokens_per_second"],
        total_tokens_per_second_per_chip=means["total_tokens_per_second_per_chip"],
        tokens_per_second_per_user=means.get("tokens_per_second_per_user"),
        inter_token_seconds=_gathered(Tail, means, "inter_token_seconds"),
        first_token_seconds=_gathered(Tail, means, "first_token_seconds"),
        end_to_end_seconds=_gathered(Tail, means, "end_to_end_seconds"),
        cost={price: _gathered(Cost, means, f"cost_{price}") for price in PRICES},
        repeats=len(runs),
        acceptable_repeats=sum(map(acceptable, counts, within, errors)),
        result=intervals.worst([goal_result, error_result]),
        error_result=error_result,
        intervals={name: repeated_binomial_interval(hits, counts) for name, hits in fractions.items()} | of_means,
    )


def unproven(level: Level, pilot: Pilot) -> str | None:
    """What was seen, if it passes only for having no fault while an interval reaches past its limit."""
    within = level.intervals["share_within_goals"]
    failed = level.intervals["error_share"]
    if level.result != Result.PASS or not within or not failed:
        return None
    could_fail = f"up to {percent(failed.high)} could fail"
    if at_least(within, pilot.goals.share) != Result.PASS:
        return f"no fault in {level.requests:,} requests; {could_fail} or miss the goals"
    if at_most(failed, pilot.error_budget) != Result.PASS:
        return f"no failure in {level.requests:,} requests; {could_fail}"
    return None


def meets(outcome: Outcome, goals: Goals) -> bool:
    speed = goals.tokens_per_second_per_user
    decode_seconds = outcome.end_to_end_seconds - outcome.first_token_seconds
    if not decode_seconds and outcome.output_tokens > 1:  # a gateway held the tokens back, and hid their speed
        decode_seconds = outcome.end_to_end_seconds
    limits = (
        (outcome.first_token_seconds, goals.first_token_seconds),
        (decode_seconds, speed and (outcome.output_tokens - 1) / speed),
        (outcome.end_to_end_seconds, goals.end_to_end_seconds),
    )
    return not outcome.error and all(seconds <= limit for seconds, limit in limits if limit)


def _fraction_result(
    counts: list[int], totals: list[int], judge: Callable[[Interval, float], Result], limit: float, *, perfect: int
) -> Result:
    """`perfect` is the fraction that a record without a fault has."""
    faultless = sum(counts) == perfect * sum(totals)
    if limit == perfect and not faultless:
        return Result.FAIL
    # Over few repeats, Student's interval can hold the limit though each of them clearly misses it.
    if all(judge(interval, limit) == Result.FAIL for interval in map(intervals.binomial_interval, counts, totals)):
        return Result.FAIL
    if len(counts) == 1:  # a pass must hold from run to run
        return Result.TOO_CLOSE
    # No interval can prove a fraction of 100%, and proving 99% takes 368 requests, so repeats without a fault pass.
    return Result.PASS if faultless else judge(repeated_binomial_interval(counts, totals), limit)


def _figures(summary: dict[str, float], pilot: Pilot, endpoint: Endpoint) -> dict[str, float | None]:
    """One repeat's rates, latencies and costs, by their columns in levels.csv."""
    figures = {
        "requests_per_second": summary["request_throughput"],
        "output_tokens_per_second": summary["output_throughput"],
        "total_tokens_per_second": summary["total_token_throughput"],
        "total_tokens_per_second_per_chip": summary["total_token_throughput"] / endpoint.chips,
        "tokens_per_second_per_user": 1e3 / summary["p50_tpot_ms"] if summary["p50_tpot_ms"] else None,
    }
    for name, theirs in LATENCIES.items():
        figures |= {f"{name}_{rank.name}": summary[f"{rank.name}_{theirs}_ms"] / 1e3 for rank in fields(Tail)}
    for price in PRICES:
        dollars_per_second = pilot.dollars_per_busy_hour(endpoint, price) / 3600
        figures |= {
            f"cost_{price}_dollars_per_request": dollars_per_second / summary["request_throughput"],
            f"cost_{price}_dollars_per_million_tokens": 1e6 * dollars_per_second / summary["total_token_throughput"],
            f"cost_{price}_tokens_per_dollar": summary["total_token_throughput"] / dollars_per_second,
            f"cost_{price}_output_tokens_per_dollar": summary["output_throughput"] / dollars_per_second,
        }
    return figures


def _over_repeats(repeats: Sequence[Mapping[str, float | None]]) -> tuple[dict[str, float], dict[str, Interval | None]]:
    """Each figure's mean, if any repeat has the figure, and its interval."""
    known = {name: [value for one in repeats if (value := one[name]) is not None] for name in repeats[0]}
    means = {name: intervals.geometric_mean(values) for name, values in known.items() if values}
    return means, {name: intervals.geometric_mean_interval(values) for name, values in known.items()}


def _gathered[R: (Tail, Cost)](record: type[R], means: Mapping[str, float], prefix: str) -> R:
    return record(*(means[f"{prefix}_{field.name}"] for field in fields(record)))


def _hit_rate(runs: Sequence[Run]) -> float | None:
    queried = [run.cache_queried_tokens for run in runs if run.cache_queried_tokens is not None]
    # A server with its cache off has the counters, and they may stay at 0.
    return sum(run.cache_hit_tokens or 0 for run in runs) / max(sum(queried), 1) if queried else None
