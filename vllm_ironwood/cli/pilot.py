"""`ironwood pilot`: measures what is not stored yet, then judges and reports."""

import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from vllm_ironwood.figures import percent
from vllm_ironwood.pilot.client import Client
from vllm_ironwood.pilot.comparison import Comparison, compare
from vllm_ironwood.pilot.intervals import Result
from vllm_ironwood.pilot.levels import Level
from vllm_ironwood.pilot.measure import Bench, check_endpoint
from vllm_ironwood.pilot.report import PAGE, REPORTS, as_json, estimate, write_reports
from vllm_ironwood.pilot.schedule import schedule, stored_runs, with_stored_questions, with_stored_repeats
from vllm_ironwood.pilot.settings import PRICES, Pilot, read_pilot
from vllm_ironwood.pilot.store import RunKey, Store
from vllm_ironwood.pilot.verdict import Decision
from vllm_ironwood.pilot.workload import Workload

# 1 is an error, and 2 a wrong command line.
EXIT_CODES = {Decision.GO: 0, Decision.DEPENDS: 3, Decision.NO_GO: 4, Decision.TOO_CLOSE: 5}
LABELS = {Result.PASS: "pass", Result.TOO_CLOSE: "CLOSE", Result.FAIL: "FAIL"}
WIDTH = 120


def run_pilot(path: Path, *, out: Path | None, print_json: bool) -> int:
    pilot = read_pilot(path)
    out = out or Path(f"{path.stem}-results")
    asked = Workload.of(pilot, folder=path.parent)
    workload = with_stored_questions(pilot, asked, out / "runs")
    if workload is not asked:
        _say(f"Keeping to the {len(workload.questions)} stored questions; set quality.generated_questions to ask more.")
    store = Store.of(out / "runs", workload)
    pilot = with_stored_repeats(pilot, store)
    runs = stored_runs(pilot, store)
    if times := [run.finished for repeats in runs.values() for run in repeats]:
        _say(f"Using {len(times)} runs in {store.folder}, from {min(times)} on. To measure afresh, give another --out.")
    if store.path(RunKey(pilot.baseline, pilot.concurrency[0], pilot.repeats + 1)).exists():
        _say(f"Stored repeats after the first {pilot.repeats} are left out; raise repeats to use them.")
    if missing := [key for key in schedule(pilot) if not store.path(key).exists()]:
        _measure(missing, pilot, workload, store, out=out)
        runs = stored_runs(pilot, store)
    comparison = compare(pilot, workload.questions, runs)
    write_reports(comparison, out)
    print(as_json(comparison) if print_json else _summary(comparison))
    _say(f"The report is in {out / PAGE}.")
    return EXIT_CODES[comparison.decision]


def _measure(missing: list[RunKey], pilot: Pilot, workload: Workload, store: Store, *, out: Path) -> None:
    clients = {key.endpoint.name: Client.of(key.endpoint) for key in missing}
    checkpoints = {name: check_endpoint(client, workload) for name, client in clients.items()}
    log = out / "load-tool.log"
    try:
        store.folder.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError as error:
        raise OSError(f"Cannot write in {out}: {error.strerror}; name another folder with --out.") from error
    for name in REPORTS:  # an earlier verdict must not pass for this pilot's
        (out / name).unlink(missing_ok=True)

    total = len(schedule(pilot))
    with tqdm(desc="Starting the load tool", total=total, initial=total - len(missing), unit="run") as progress:
        try:
            # This import takes seconds, so it comes after every check.
            from vllm_ironwood.plugin.internals.bench_serve import bench_serve

            bench = Bench(bench_serve, pilot, workload, store, log)
            for key in missing:
                name = key.endpoint.name
                progress.set_description(f"{name}, {key.title}")
                bench.measure(clients[name], key, checkpoint=checkpoints[name])
                progress.update()
        except KeyboardInterrupt:
            _say(f"\nInterrupted with {progress.n} of {total} runs saved. The same command goes on from there.")
            raise


def _summary(comparison: Comparison) -> str:
    lines = [f"{_table(comparison, cells)}\n" for cells in (_latency_cells, _goal_cells, _cost_cells)]
    times = f"{comparison.pilot.repeats} times" if comparison.pilot.repeats > 1 else "once"
    lines.append(f"Each level ran {times}. In brackets: {comparison.confidence:.0%} confidence intervals.")
    lines += [textwrap.fill(f"Warning: {warning}", WIDTH, subsequent_indent="  ") for warning in comparison.warnings]
    for verdict in comparison.verdicts:
        lines.append(f"\n{verdict.endpoint}, at {verdict.price} prices: {verdict.decision}")
        for check in verdict.checks:
            line = f"  {LABELS[check.result]:5}  {check.subject}: {check.finding}"
            lines.append(textwrap.fill(line, WIDTH, subsequent_indent=" " * 9))
    if comparison.advice:
        lines.append(f"\n{comparison.advice}")
    return "\n".join([*lines, f"\nVerdict: {comparison.decision}"])


def _latency_cells(level: Level) -> dict[str, str]:
    return {
        "first token,\nmedian s": estimate(level, "first_token_seconds_p50"),
        "end to end,\nmedian s": estimate(level, "end_to_end_seconds_p50"),
        "tokens/s\nper user": estimate(level, "tokens_per_second_per_user"),
    }


def _goal_cells(level: Level) -> dict[str, str]:
    return {
        "within\ngoals": estimate(level, "share_within_goals"),
        "failed": estimate(level, "error_share"),
        "acceptable,\nin repeats": level.standing,
        "cache\nhits": percent(level.cache_hit_rate),
    }


def _cost_cells(level: Level) -> dict[str, str]:
    costs = {f"$ per 1,000\n{price}": estimate(level, f"cost_{price}_dollars_per_request", 1e3) for price in PRICES}
    return {"tokens/s\nper chip": estimate(level, "total_tokens_per_second_per_chip")} | costs


def _table(comparison: Comparison, cells: Callable[[Level], dict[str, str]]) -> str:
    rows = [{"endpoint": level.endpoint, "at\nonce": level.concurrency} | cells(level) for level in comparison.levels]
    return tabulate(rows, "keys", disable_numparse=True, colalign=["left"] + ["right"] * (len(rows[0]) - 1))


def _say(message: str) -> None:
    print(message, file=sys.stderr)
