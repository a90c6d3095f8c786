"""Projects the FP8 397B's throughput on one host, from the real scheduler and a price for each step.

    python -m benchmarks.serving [CASE ...] [--json] [--plot FILE] [--flags=FLAGS] [--buckets N ...] [--seed N]

No figure is a measurement. docs/scheduling.md gives the method.
"""

import argparse
import gc
import json
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tabulate import tabulate

from benchmarks.serving.cases import CASES, Case

if TYPE_CHECKING:
    from benchmarks.serving.clients import Result

NOTICE = """\
These are projections from the kernels' lower bounds, not measurements. The baseline is --no-enable-prefill-hold.
"Hold and split" adds --prefill-context-parallel-size, which is off by default until the TPU compiler has built its
programs. "Hold alone" is the default."""
MOST_PROCESSES = 8  # each imports vLLM


class Variant(NamedTuple):
    prefix: str  # of its keys in the JSON
    label: str
    holds: bool
    splits: bool
    measured_links: bool = False


BASELINE = Variant("baseline_", "baseline", holds=False, splits=False)
NEW = Variant("", "hold and split", holds=True, splits=True)
DEFAULT = Variant("hold_only_", "hold alone", holds=True, splits=False)
SLOW_BASELINE = Variant("measured_links_baseline_", "baseline, measured links", False, False, measured_links=True)
SLOW_NEW = Variant("measured_links_", "hold and split, measured links", True, True, measured_links=True)
VARIANTS = (BASELINE, DEFAULT, NEW, SLOW_BASELINE, SLOW_NEW)

type Results = dict[tuple[str, Variant], Result]


def project(case: Case, variant: Variant, *, flags: str = "", buckets: Sequence[int] = (), seed: int = 0) -> "Result":
    """`flags` and `buckets` are added to all but the baseline."""
    from benchmarks.serving.clients import Clients  # vLLM reads its variables on import
    from tests.plugin.virtual_server import VirtualServer

    own = f"-dp {case.layout.ranks} -tp {case.layout.tp} {case.flags} "
    own += flags if variant.holds else "--no-enable-prefill-hold"
    own += f" --prefill-context-parallel-size {case.layout.ranks}" if variant.splits else ""
    server = VirtualServer(
        own, measured_links=variant.measured_links, buckets=buckets if variant.holds else (), seed=seed
    )
    return Clients(case, server, seed=seed).run()


def project_all(cases: list[Case], **options: Any) -> Results:
    processes = min(len(os.sched_getaffinity(0)), MOST_PROCESSES)
    with ProcessPoolExecutor(processes, mp_context=multiprocessing.get_context("fork")) as pool:
        runs = {
            (case.name, variant): pool.submit(project, case, variant, **options)
            for case in cases
            for variant in VARIANTS
        }
        return {key: run.result() for key, run in runs.items()}


def as_json(cases: list[Case], results: Results) -> list[dict[str, Any]]:
    return [
        {"case": case.name, "is_projection": True, "prefill_context_parallel_size": case.layout.ranks}
        | {one.prefix + key: value for one in VARIANTS for key, value in results[case.name, one]._asdict().items()}
        for case in cases
    ]


def as_table(cases: list[Case], results: Results) -> str:
    rows = []
    for case in cases:
        for variant in VARIANTS:
            own = results[case.name, variant]
            base = results[case.name, SLOW_BASELINE if variant.measured_links else BASELINE]
            speed_up = own.tokens_per_chip_second / base.tokens_per_chip_second
            wait = own.first_token_seconds / base.first_token_seconds
            figures = own.tokens_per_chip_second, speed_up, own.first_token_seconds, wait, own.padding
            rows.append((case.name * (variant is BASELINE), variant.label, *figures, own.tokens_per_user_second))
    headers = "case", "policy", "tokens/s per chip", "ratio", "p90 first token, s", "ratio", "padding", "per user"
    return tabulate(rows, headers, floatfmt=("", "", ",.0f", ".3f", ".2f", ".2f", ".0%", ".1f"))


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__.partition("\n")[0])
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", choices=names, help=f"of {', '.join(names)}; by default all"
    )
    parser.add_argument("--json", action="store_true", help="print a list with an object for each case")
    parser.add_argument("--plot", type=Path, default=Path("build/serving.svg"), help="default: %(default)s")
    parser.add_argument("--flags", default="", help="more flags of `vllm serve`, for all but the baseline")
    parser.add_argument("--buckets", type=int, nargs="+", default=(), help="more token buckets, likewise")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.update(VLLM_PLUGINS="ironwood", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", JAX_PLATFORMS="cpu")
    os.environ.update(TPU_SKIP_MDS_QUERY="1", VLLM_LOGGING_LEVEL="ERROR", VLLM_LOGGING_STREAM="ext://sys.stderr")
    from benchmarks.serving.plot import draw

    gc.freeze()  # as the engine does
    gc.set_threshold(50_000)
    cases = [case for case in CASES if case.name in (args.cases or names)]
    results = project_all(cases, flags=args.flags, buckets=args.buckets, seed=args.seed)
    print(json.dumps(as_json(cases, results), indent=1) if args.json else f"{as_table(cases, results)}\n\n{NOTICE}")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    draw({one.label: {case.name: results[case.name, one] for case in cases} for one in VARIANTS}, args.plot)


if __name__ == "__main__":
    main()
