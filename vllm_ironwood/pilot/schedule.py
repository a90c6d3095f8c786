"""Which runs a pilot needs, in what order, and which of them are stored."""

from dataclasses import replace
from pathlib import Path

from vllm_ironwood.pilot.settings import Pilot
from vllm_ironwood.pilot.store import Run, RunKey, Store
from vllm_ironwood.pilot.workload import Workload

EARLIER_QUESTIONS = 100  # as many as were generated before the pilot file could say


def schedule(pilot: Pilot) -> list[RunKey]:
    """The questions, then a sweep of every level for each repeat.

    So a bad quarter of an hour widens the intervals of all, and is not taken for one level's or one endpoint's speed.
    Going first passes from each endpoint to the next.
    """
    endpoints = pilot.endpoints
    keys = [RunKey(endpoint, None) for endpoint in endpoints]
    for sweep in range(pilot.repeats):
        for index, level in enumerate(pilot.concurrency):
            first = (sweep + index) % len(endpoints)
            keys += [RunKey(endpoint, level, sweep + 1) for endpoint in endpoints[first:] + endpoints[:first]]
    return keys


def with_stored_repeats(pilot: Pilot, store: Store) -> Pilot:
    """A pilot that was finished with unnumbered runs, one to a level, stays finished until its file asks for more."""
    if "repeats" in pilot.model_fields_set:
        return pilot
    keys = [key for key in schedule(pilot) if key.level]
    first_runs = [store.load(key) for key in keys if key.repeat == 1]
    later_runs = [store.load(key) for key in keys if key.repeat > 1]
    finished_unnumbered = all(run and run.repeat is None for run in first_runs)
    if finished_unnumbered and not any(later_runs):
        return pilot.model_copy(update={"repeats": 1})
    return pilot


def with_stored_questions(pilot: Pilot, workload: Workload, folder: Path) -> Workload:
    """A pilot whose baseline has answered only 100 generated questions keeps to them until its file gives a number."""
    if pilot.quality.path or pilot.quality.generated_questions:
        return workload

    def answered(asked: Workload) -> bool:
        return Store.of(folder, asked).path(RunKey(pilot.baseline, None)).exists()

    earlier = replace(workload, questions=workload.questions[:EARLIER_QUESTIONS])
    return earlier if answered(earlier) and not answered(workload) else workload


def stored_runs(pilot: Pilot, store: Store) -> dict[tuple[str, int | None], list[Run]]:
    """By endpoint and level."""
    runs: dict[tuple[str, int | None], list[Run]] = {}
    for key in schedule(pilot):
        if run := store.load(key):
            runs.setdefault((key.endpoint.name, key.level), []).append(run)
    return runs
