"""Runs whose figures a test chooses, and their comparison."""

from tests.pilot.endpoints import endpoint, pilot_settings
from vllm_ironwood.pilot.comparison import compare
from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.settings import Pilot
from vllm_ironwood.pilot.store import Outcome, Run

GOALS = {"first_token_seconds": 1, "tokens_per_second_per_user": 4, "end_to_end_seconds": 1.75}
QUESTIONS = [Request([{"role": "user", "content": "?"}], 9, expected="4")] * 50


def outcome(first=0.5, last=1.5, error=None, answer=None):
    """By default exactly as fast as the goal for decoding."""
    times = {"first_token_seconds": first, "end_to_end_seconds": last}
    return Outcome(error=error, input_tokens=40, output_tokens=5, answer=answer, **times)


def run(concurrency, rate=1, odd=(), summary=None, **fields):
    """100 requests."""
    tails = {f"p{rank}_{name}_ms": 250 for rank in (50, 90, 99) for name in ("ttft", "tpot", "itl", "e2el")}
    totals = {"completed": 100, "total_input_tokens": 4000, "total_output_tokens": 500}
    rates = {"request_throughput": rate, "output_throughput": 5 * rate, "total_token_throughput": 45 * rate}
    usual = {"finished": "2026-01-01T00:00:00+00:00", "tool": "", "checkpoint": "/a/model", "short_answers": 0}
    usual |= {
        "repeat": 1,
        "cache_queried_tokens": 4000,
        "cache_hit_tokens": 0,
        "outcomes": [*odd, *[outcome()] * (100 - len(odd))],
    }
    return Run(
        conditions={"concurrency": concurrency}, summary=tails | totals | rates | (summary or {}), **usual | fields
    )


def answers(*odd, count=50):
    return run(None, outcomes=[outcome(answer=text) for text in [*odd, *["4"] * (count - len(odd))]])


def compared(runs=None, new=None, questions=QUESTIONS, **settings):
    """Unless told otherwise, the candidate is twice as fast at the same price. A lone run stands for six alike."""
    endpoints = endpoint("old"), endpoint("new", **new or {})
    pilot = Pilot.model_validate(pilot_settings(*endpoints, **{"goals": GOALS} | settings))
    usual = {("old", 1): run(1, 1), ("old", 2): run(2, 2), ("new", 1): run(1, 1), ("new", 2): run(2, 4)}
    usual |= {("old", None): answers(), ("new", None): answers()}
    repeats = {
        (name, level): given if isinstance(given, list) else [given] * (pilot.repeats if level else 1)
        for (name, level), given in (usual | (runs or {})).items()
    }
    return compare(pilot, questions, repeats)
