"""One endpoint's figures at one concurrency. Rates and percentiles are the load tool's; goals and costs are added."""

from dataclasses import dataclass

from vllm_ironwood.pilot.settings import PRICES, Endpoint, Goals, Pilot
from vllm_ironwood.pilot.store import Outcome, Run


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
    requests: int
    errors: int
    error_share: float
    share_within_goals: float
    acceptable: bool  # within both the goals and the error budget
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


def level_of(run: Run, pilot: Pilot, endpoint: Endpoint) -> Level:
    summary, count, queried = run.summary, len(run.outcomes), run.cache_queried_tokens
    errors = sum(bool(outcome.error) for outcome in run.outcomes)
    within = sum(meets(outcome, pilot.goals) for outcome in run.outcomes) / count

    def tail(name: str) -> Tail:
        return Tail(*(summary[f"p{percentile}_{name}_ms"] / 1e3 for percentile in (50, 90, 99)))

    return Level(
        endpoint=endpoint.name,
        concurrency=run.conditions["concurrency"],
        finished=run.finished,
        requests=count,
        errors=errors,
        error_share=errors / count,
        share_within_goals=within,
        acceptable=within >= pilot.goals.share and errors / count <= pilot.error_budget,
        mean_input_tokens=summary["total_input_tokens"] / summary["completed"],
        mean_output_tokens=summary["total_output_tokens"] / summary["completed"],
        # A server with its cache off has the counters, and they stay at 0.
        cache_hit_rate=None if queried is None else (run.cache_hit_tokens or 0) / max(queried, 1),
        requests_per_second=summary["request_throughput"],
        output_tokens_per_second=summary["output_throughput"],
        total_tokens_per_second=summary["total_token_throughput"],
        total_tokens_per_second_per_chip=summary["total_token_throughput"] / endpoint.chips,
        tokens_per_second_per_user=1e3 / summary["p50_tpot_ms"] if summary["p50_tpot_ms"] else None,
        inter_token_seconds=tail("itl"),
        first_token_seconds=tail("ttft"),
        end_to_end_seconds=tail("e2el"),
        cost={price: _cost(summary, pilot.dollars_per_busy_hour(endpoint, price) / 3600) for price in PRICES},
    )


def meets(outcome: Outcome, goals: Goals) -> bool:
    decode_seconds, speed = outcome.end_to_end_seconds - outcome.first_token_seconds, goals.tokens_per_second_per_user
    if not decode_seconds and outcome.output_tokens > 1:  # a gateway held the tokens back, and hid their speed
        decode_seconds = outcome.end_to_end_seconds
    limits = (
        (outcome.first_token_seconds, goals.first_token_seconds),
        (decode_seconds, speed and (outcome.output_tokens - 1) / speed),
        (outcome.end_to_end_seconds, goals.end_to_end_seconds),
    )
    return not outcome.error and all(seconds <= limit for seconds, limit in limits if limit)


def _cost(summary: dict[str, float], dollars_per_second: float) -> Cost:
    return Cost(
        dollars_per_request=dollars_per_second / summary["request_throughput"],
        dollars_per_million_tokens=1e6 * dollars_per_second / summary["total_token_throughput"],
        tokens_per_dollar=summary["total_token_throughput"] / dollars_per_second,
        output_tokens_per_dollar=summary["output_throughput"] / dollars_per_second,
    )
