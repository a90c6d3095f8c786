"""Finds what makes a comparison less fair, or less sure, than it looks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from vllm_ironwood.pilot.client import REDACTED
from vllm_ironwood.pilot.intervals import Result, at_least, at_most
from vllm_ironwood.pilot.levels import Level, unproven
from vllm_ironwood.pilot.quality import Scores
from vllm_ironwood.pilot.settings import Fixed, Pilot
from vllm_ironwood.pilot.store import Run

Runs = Mapping[tuple[str, int | None], Sequence[Run]]  # the repeats, by endpoint and level

TOLERANCE = 0.1  # between two counts of tokens
FEWEST_FOR_TAILS = 100
NEARLY_ALL_HITS = 0.9  # a decode server computes only a prompt's end, so it is above this
LONGEST_SPAN = timedelta(days=1)
UNPROVABLE = "No sample can prove a limit of 0% or 100%."


def find_warnings(pilot: Pilot, runs: Runs, levels: Sequence[Level], quality: Sequence[Scores]) -> list[str]:
    found = [*_unlike_endpoints(pilot, runs), *_unlike_lengths(pilot, levels), *_unsteady_levels(pilot, levels)]
    found += _unproven_levels(pilot, levels)
    found += [doubt for scores in quality[1:] for doubt in _unproven_quality(pilot, scores)]
    for (name, level), repeats in runs.items():
        found += _failures(name, level, repeats)
        found += [doubt for run in repeats for doubt in _doubts(name, level, run)]
    if few := sorted({one.concurrency for one in levels if one.requests < FEWEST_FOR_TAILS * one.repeats}):
        found.append(
            f"Fewer than {FEWEST_FOR_TAILS} requests ran at concurrency {', '.join(map(str, few))} in a repeat, "
            "so the tails there rest on one or two."
        )
    times = [datetime.fromisoformat(run.finished) for repeats in runs.values() for run in repeats]
    if max(times) - min(times) > LONGEST_SPAN:
        found.append(f"The runs date from {min(times):%F} to {max(times):%F}; the servers may have changed between.")
    return list(dict.fromkeys(found))


def _unlike_endpoints(pilot: Pilot, runs: Runs) -> Iterator[str]:
    endpoints = {endpoint.name: endpoint for endpoint in pilot.endpoints}
    # Hosts keep one checkpoint in different folders.
    loaded = {
        (name, PurePosixPath(run.checkpoint).name)
        for (name, _), repeats in runs.items()
        for run in repeats
        if run.checkpoint
    }
    facts = {
        "model": [(name, endpoint.model) for name, endpoint in endpoints.items()],
        "the checkpoint that they loaded": sorted(loaded),
        "precision": [(name, endpoint.precision) for name, endpoint in endpoints.items()],
        "extra_body": [(name, str(dict(sorted(endpoint.extra_body.items())))) for name, endpoint in endpoints.items()],
    }
    for subject, values in facts.items():
        if len({value.casefold() for _, value in values}) > 1:
            listed = "; ".join(f"{name} has {value}" for name, value in values)
            yield f"The endpoints differ in {subject}, so this compares more than hardware: {listed}."


def _unlike_lengths(pilot: Pilot, levels: Sequence[Level]) -> Iterator[str]:
    baseline = {level.concurrency: level for level in levels if level.endpoint == pilot.baseline.name}
    for level in levels:
        base = baseline[level.concurrency]
        name = level.endpoint
        if _apart(level.mean_input_tokens, base.mean_input_tokens):
            yield f"{name} counts over {TOLERANCE:.0%} more or fewer tokens than the baseline in the same prompts."
        if _apart(level.mean_output_tokens, base.mean_output_tokens):
            yield f"{name}'s answers are over {TOLERANCE:.0%} longer or shorter than the baseline's."
        if isinstance(pilot.workload, Fixed) and _apart(level.mean_input_tokens, asked := pilot.workload.input_tokens):
            yield f"{name} counts over {TOLERANCE:.0%} more or fewer input tokens than the workload's {asked:,}."


def _unsteady_levels(pilot: Pilot, levels: Sequence[Level]) -> Iterator[str]:
    if pilot.repeats == 1:
        yield "Each level was measured once, so its noise is unknown, and only fractions of requests have intervals."
        return
    for level in levels:
        if level.result == Result.TOO_CLOSE or 0 < level.acceptable_repeats < level.repeats:
            edge = ", and is on the edge of the goals or the error budget" if level.result == Result.TOO_CLOSE else ""
            yield (
                f"{level.endpoint} at concurrency {level.concurrency} was acceptable in {level.acceptable_repeats} of "
                f"{level.repeats} repeats{edge}."
            )


def _unproven_levels(pilot: Pilot, levels: Sequence[Level]) -> Iterator[str]:
    provable = pilot.error_budget > 0 and pilot.goals.share < 1
    remedy = "More repeats would show more." if provable else UNPROVABLE
    for level in levels:
        if seen := unproven(level, pilot):
            yield (
                f"{level.endpoint} at concurrency {level.concurrency} passes on too few requests to be sure: {seen}. "
                f"{remedy}"
            )


def _unproven_quality(pilot: Pilot, scores: Scores) -> Iterator[str]:
    drop = scores.accuracy_drop_interval
    agreement = scores.agreement_interval
    ask_more = f"To know more, {pilot.quality.how_to_ask_more}."
    if drop and scores.accuracy and not scores.lost and at_most(drop, pilot.quality.max_drop) != Result.PASS:
        yield (
            f"{scores.endpoint} lost no answer in {scores.scored:,} questions, which are too few to be sure: the drop "
            f"could be {100 * drop.high:.1f} points. {ask_more if pilot.quality.max_drop > 0 else UNPROVABLE}"
        )
    if agreement and scores.agreement == 1 and at_least(agreement, pilot.quality.min_agreement) != Result.PASS:
        yield (
            f"{scores.endpoint} gave the baseline's answer to all {len(scores.answers):,} questions, which are too few "
            f"to be sure: as few as {agreement.low:.1%} could agree. "
            f"{ask_more if pilot.quality.min_agreement < 1 else UNPROVABLE}"
        )


def _failures(name: str, level: int | None, repeats: Sequence[Run]) -> Iterator[str]:
    outcomes = [outcome for run in repeats for outcome in run.outcomes]
    if errors := Counter(outcome.error for outcome in outcomes if outcome.error):
        what = f"requests at concurrency {level}" if level else "questions"
        ((commonest, _),) = errors.most_common(1)
        yield f"{name} failed {errors.total()} of {len(outcomes)} {what}, most often with: {commonest}"


def _doubts(name: str, level: int | None, run: Run) -> Iterator[str]:
    if level and not run.summary["p50_tpot_ms"] and run.summary["total_output_tokens"] > run.summary["completed"]:
        yield f"{name} sends each answer in one piece, so its speed is judged by the whole time; let it stream."
    if any(REDACTED in (outcome.answer or "") for outcome in run.outcomes):
        yield f"{name}'s API key occurs in its answers, and was removed before they were marked; use a longer key."
    if run.short_answers:
        yield f"{name} ended answers before their fixed length, so it did less work; it may not honour ignore_eos."
    if level and run.repeat is None and run.cache_hit_tokens:
        yield f"{name} has runs of an earlier release, whose hit rate includes any KV transfers that failed."
    if level and _may_be_a_decode_server(run):
        yield (
            f"{name}'s hit rate is over {NEARLY_ALL_HITS:.0%}, and may count KV transfers as hits. If it is a decode "
            "server of stock vLLM, those include what the prefill server computed; point metrics_url at that server."
        )
    if level and run.cache_queried_tokens is None:
        yield f"{name}'s cache counters could not be read, so its hit rate is unknown; give its metrics_url."
    elif level and run.cache_queried_tokens and _apart(run.cache_queried_tokens, run.summary["total_input_tokens"]):
        yield f"{name}'s cache counters do not match the tokens sent: it has other traffic, or other replicas."


def _may_be_a_decode_server(run: Run) -> bool:
    if not run.cache_queried_tokens or not run.cache_hit_tokens or run.cache_transferred_tokens == 0:
        return False
    if run.cache_hit_tokens < (run.cache_transferred_tokens or 0):  # so not every transfer counts as a hit
        return False
    return run.cache_hit_tokens > NEARLY_ALL_HITS * run.cache_queried_tokens


def _apart(value: float, reference: float) -> bool:
    return abs(value - reference) > TOLERANCE * reference
