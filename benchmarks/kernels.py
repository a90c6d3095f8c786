"""Our kernels beside tokamax's, by the compiler's schedules, and by the clock too where there is an Ironwood.

python -m benchmarks.kernels                  # everything; rewrites benchmarks/results/ and the plot
python -m benchmarks.kernels gdn_decode       # some cases; only prints
"""

import argparse
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.cases import turboquant, variants, vision
from benchmarks.links import measure_links
from benchmarks.machine import has_ironwood, prepare_compiler
from benchmarks.peer.hardware import timed_cases
from benchmarks.roofline import PLOTTED, draw_roofline
from benchmarks.schedule import Bound, Case, measure
from benchmarks.timing import time_case
from tests.compile.hashes import kernel_hash, lower_on_one_device

OPERATIONS = ("gated_delta", "attention", "experts")  # a module of this name is in cases/ and in peer/
RESULTS = Path(__file__).parent / "results"
PLOT = Path(__file__).parents[1] / "docs" / "roofline.svg"

Row = dict[str, Any]


def compare(case: Case, rivals: Sequence[Case]) -> Row:
    """The peer counts at the best of its settings."""
    ours = _summarise(_measure(case))
    tried = [_summarise(_measure(rival)) | {"kernel": rival.name, "settings": rival.work} for rival in rivals]
    peer, *others = sorted(tried, key=lambda side: (side.get("timed_us") or side["bound_us"], side["cycles"]))
    return {
        "case": case.name,
        "kernel_hash": _hash(case),
        "work": case.work,
        "ours_us": ours["bound_us"],
        "peer_us": peer["bound_us"],
        "floor_us": _us(case.floor_seconds),
        "flops": case.bf16_flops + case.fp8_flops,
        "ours": ours,
        "peer": peer,
        "peer_also_tried": [{key: side[key] for key in ("kernel", "settings", "bound_us")} for side in others],
    }


def _hash(case: Case) -> str:
    """By it a test knows when a published bound is older than its kernel."""
    return kernel_hash(lower_on_one_device(case.function, *case.arguments))


def _measure(case: Case) -> Bound:
    print(f"compiling {case.name}: {case.work}", file=sys.stderr, flush=True)
    return measure(case)


def _summarise(bound: Bound) -> Row:
    schedule = bound.schedule
    return {
        "bound_us": _us(bound.seconds),
        "issue_us": _us(bound.issue_seconds),
        "hbm_us": _us(bound.hbm_seconds),
        "cycles": round(schedule.cycles),
        "xla_cycles": round(sum(operation.cycles for operation in schedule.operations if not operation.kernel)),
        "hbm_bytes": round(bound.hbm_bytes),
        "spills": round(schedule.spills),
        "slot_use": {kind.lower(): round(busy / schedule.cycles, 3) for kind, busy in schedule.busy_cycles.items()},
    } | _timed(bound.case, runnable=bound.case.can_run)


def _timed(case: Case, *, runnable: bool = True) -> Row:
    return {"timed_us": _us(time_case(case)) if runnable else None} if has_ironwood() else {}


def _us(seconds: float) -> float:
    return round(float(seconds) * 1e6, 1)


def unrivalled_rows(cases: Sequence[Case]) -> list[Row]:
    keys = ("bound_us", "issue_us", "hbm_us", "timed_us")
    summaries = ((case, _summarise(_measure(case))) for case in cases)
    return [
        {"case": case.name, "kernel_hash": _hash(case), "floor_us": _us(case.floor_seconds)}
        | {key: row[key] for key in keys if key in row}
        for case, row in summaries
    ]


def link_rows() -> list[Row]:
    return [
        {
            "case": traffic.case.name,
            "bytes_per_link": traffic.bytes_per_link,
            "serial_hops": traffic.serial_hops,
            "link_us": _us(traffic.link_seconds),
            "floor_us": _us(traffic.case.floor_seconds),
            "issue_us": _us(traffic.issue_seconds),
        }
        | _timed(traffic.case)
        for traffic in measure_links()
    ]


def hardware_rows() -> list[Row]:
    bounds = [(case, _measure(case).seconds, seconds) for case, seconds in timed_cases()]
    return [
        {"kernel": case.name, "work": case.work, "bound_us": _us(bound), "shipped_us": _us(seconds)}
        | {"ratio": round(bound / seconds, 2)}
        for case, bound, seconds in bounds
    ]


def print_kernels(rows: Sequence[Row]) -> None:
    keys = ("case", "work", "ours_us", "peer_us", "floor_us")
    _print("Lower bounds from the compiler, not timings", [{key: row[key] for key in keys} for row in rows])
    details = [
        {"case": row["case"], "side": side}
        | {key: row[side][key] for key in ("cycles", "xla_cycles", "issue_us", "hbm_us", "spills")}
        | {"hbm_MB": round(row[side]["hbm_bytes"] / 1e6)}
        | {f"{kind} %": round(100 * row[side]["slot_use"][kind]) for kind in ("matmul", "valu", "vload", "vstore")}
        | {key: value for key, value in row[side].items() if key == "timed_us"}
        for row in rows
        for side in ("ours", "peer")
    ]
    _print("What limits each", details)


def _print(title: str, rows: Sequence[Row]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers='keys', tablefmt='github', intfmt=',')}", flush=True)


def _save(name: str, rows: Sequence[Row]) -> None:
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile our kernels and tokamax's for Ironwood, and compare them.")
    parser.add_argument("names", nargs="*", help="of cases; all by default")
    names = parser.parse_args().names
    prepare_compiler()
    cases: dict[str, tuple[Case, Callable[[Case], list[Case]]]] = {
        case.name: (case, importlib.import_module(f"benchmarks.peer.{operation}").rivals)
        for operation in OPERATIONS
        for case in importlib.import_module(f"benchmarks.cases.{operation}").cases()
    }
    if unknown := [name for name in names if name not in cases]:
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(cases)}")

    rows = [compare(case, rivals(case)) for case, rivals in (cases[name] for name in names or cases)]
    print_kernels(rows)
    if names:
        return
    _save("kernels", rows)
    draw_roofline([row for row in rows if row["case"] in PLOTTED], PLOT)
    for name, title, make_rows in [
        ("variants", "Our kernels, built other ways", lambda: unrivalled_rows(variants.cases())),
        ("turboquant", "Attention over TurboQuant pages", lambda: unrivalled_rows(turboquant.cases())),
        ("vision", "Vision attention, beside the floor at a width of 256", lambda: unrivalled_rows(vision.cases())),
        ("links", "Between chips, on one host", link_rows),
        ("peer_hardware", "The bound beside the hardware times that tokamax ships", hardware_rows),
    ]:
        _print(title, table := make_rows())
        _save(name, table)


if __name__ == "__main__":
    main()
