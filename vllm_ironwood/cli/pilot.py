"""`ironwood pilot`: measures what is not stored yet, then judges and reports."""

import sys
import textwrap
from pathlib import Path

from tabulate import tabulate
from tqdm import tqdm

from vllm_ironwood.figures import figure, percent
from vllm_ironwood.pilot.client import Client
from vllm_ironwood.pilot.comparison import Comparison, Decision, compare
from vllm_ironwood.pilot.measure import Bench, check_endpoint
from vllm_ironwood.pilot.report import PAGE, REPORTS, as_json, write_reports
from vllm_ironwood.pilot.settings import PRICES, Endpoint, Pilot, read_pilot
from vllm_ironwood.pilot.store import Run, Store
from vllm_ironwood.pilot.workload import Workload

EXIT_CODES = {Decision.GO: 0, Decision.DEPENDS: 3, Decision.NO_GO: 4}  # 1 is an error, and 2 a wrong command line


def run_pilot(path: Path, *, out: Path | None, print_json: bool) -> int:
    pilot, out = read_pilot(path), out or Path(f"{path.stem}-results")
    workload = Workload.of(pilot, folder=path.parent)
    store, runs, missing = Store.of(out / "runs", workload), {}, []
    # The endpoints take turns, so that a change in the network or the hour meets them alike.
    for level in (None, *pilot.concurrency):
        for endpoint in pilot.endpoints:
            if run := store.load(endpoint, level):
                runs[endpoint.name, level] = run
            else:
                missing.append((endpoint, level))
    if runs:
        oldest = min(run.finished for run in runs.values())
        _say(f"Using {len(runs)} runs in {store.folder}, from {oldest} on. To measure afresh, give another --out.")
    if missing:
        runs |= _measure(missing, pilot, workload, store, out=out)
    comparison = compare(pilot, workload.questions, runs)
    write_reports(comparison, out)
    print(as_json(comparison) if print_json else _summary(comparison))
    _say(f"The report is in {out / PAGE}.")
    return EXIT_CODES[comparison.decision]


def _measure(
    missing: list[tuple[Endpoint, int | None]], pilot: Pilot, workload: Workload, store: Store, *, out: Path
) -> dict[tuple[str, int | None], Run]:
    clients = {endpoint.name: Client.of(endpoint) for endpoint, _ in missing}
    checkpoints = {name: check_endpoint(client, workload) for name, client in clients.items()}
    log = out / "load-tool.log"
    try:
        store.folder.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError as error:
        raise OSError(f"Cannot write in {out}: {error.strerror}; name another folder with --out.") from error
    for name in REPORTS:  # an earlier verdict must not pass for this pilot's
        (out / name).unlink(missing_ok=True)

    runs, total = {}, len(pilot.endpoints) * (1 + len(pilot.concurrency))
    with tqdm(desc="Starting the load tool", total=total, initial=total - len(missing), unit="run") as progress:
        try:
            from vllm_ironwood.plugin.load_tool import bench_serve  # takes seconds, so it comes after every check

            bench = Bench(bench_serve, workload, pilot.goals, pilot.concurrency[0], store, log)
            for endpoint, level in missing:
                name = endpoint.name
                progress.set_description(f"{name}, {f'{level} at once' if level else 'questions'}")
                runs[name, level] = bench.measure(clients[name], level, checkpoint=checkpoints[name])
                progress.update()
        except KeyboardInterrupt:
            _say(f"\nInterrupted with {progress.n} of {total} runs saved. The same command goes on from there.")
            raise
    return runs


def _summary(comparison: Comparison) -> str:
    headers = ["endpoint", "at\nonce", "failed", "within\ngoals", "cache\nhits", "tokens/s\nper chip"]
    headers += ["first\ntoken, s", "end to\nend, s", "tokens/s\nper user", *(f"$ per 1,000\n{one}" for one in PRICES)]
    rows = [
        [
            level.endpoint,
            level.concurrency,
            level.errors,
            *map(percent, (level.share_within_goals, level.cache_hit_rate)),
            *map(figure, (level.total_tokens_per_second_per_chip, level.first_token_seconds.p50)),
            *map(figure, (level.end_to_end_seconds.p50, level.tokens_per_second_per_user)),
            *(figure(1e3 * level.cost[price].dollars_per_request) for price in PRICES),
        ]
        for level in comparison.levels
    ]
    lines = [tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * (len(headers) - 1)), ""]
    lines += [textwrap.fill(f"Warning: {warning}", 120, subsequent_indent="  ") for warning in comparison.warnings]
    for verdict in comparison.verdicts:
        lines.append(f"\n{verdict.endpoint}, at {verdict.price} prices: {'go' if verdict.go else 'no go'}")
        lines += [f"  {'pass' if one.passed else 'FAIL'}  {one.subject}: {one.finding}" for one in verdict.checks]
    return "\n".join([*lines, f"\nVerdict: {comparison.decision}"])


def _say(message: str) -> None:
    print(message, file=sys.stderr)
