"""Which runs a pilot needs, in what order, and which of them are stored."""

from vllm_ironwood.pilot.settings import Pilot
from vllm_ironwood.pilot.store import Run, Store, Turn


def schedule(pilot: Pilot) -> list[Turn]:
    """The questions, then a sweep of every level for each repeat.

    So a bad quarter of an hour widens the intervals of all, and is not taken for one level's or one endpoint's speed.
    Going first passes from each endpoint to the next.
    """
    endpoints = pilot.endpoints
    turns = [Turn(endpoint, None) for endpoint in endpoints]
    for sweep in range(pilot.repeats):
        for index, level in enumerate(pilot.concurrency):
            first = (sweep + index) % len(endpoints)
            turns += [Turn(endpoint, level, sweep + 1) for endpoint in endpoints[first:] + endpoints[:first]]
    return turns


def with_stored_repeats(pilot: Pilot, store: Store) -> Pilot:
    """A pilot that was finished with unnumbered runs, one to a level, stays finished until its file asks for more."""
    if "repeats" in pilot.model_fields_set:
        return pilot
    stored = [(turn, store.load(turn)) for turn in schedule(pilot)]
    finished_once = all(run and run.repeat is None if turn.repeat == 1 else not run for turn, run in stored)
    return pilot.model_copy(update={"repeats": 1}) if finished_once else pilot


def stored_runs(pilot: Pilot, store: Store) -> dict[tuple[str, int | None], list[Run]]:
    """By endpoint and level."""
    runs: dict[tuple[str, int | None], list[Run]] = {}
    for turn in schedule(pilot):
        if run := store.load(turn):
            runs.setdefault((turn.endpoint.name, turn.level), []).append(run)
    return runs
