"""What each precision costs a step of the FP8 397B, by the arithmetic in `costs/`. These are bounds, not timings.

    python -m benchmarks.precisions

One host under DP 8, with FP8 pages, serves 512 requests of 8,192 tokens in and 1,024 out.
"""

from typing import get_args

from tabulate import tabulate

from vllm_ironwood.costs.service import Load, Service
from vllm_ironwood.costs.work import added_up, overlapped
from vllm_ironwood.planning.calibration import FLAGSHIP
from vllm_ironwood.planning.setup import Setup
from vllm_ironwood.specs.deployment import Precision
from vllm_ironwood.specs.layout import Layout

LAYOUT = Layout(8)
LOAD = Load(input_tokens=8192, output_tokens=1024, concurrency=512)
HEADINGS = ("Step", "`precision`", "HBM, ms", "Matrix units, ms", "Links, ms", "Bound, ms", "Price, ms")


def service_at(precision: Precision) -> Service:
    deployment = Setup(FLAGSHIP, LAYOUT, "fp8", precision).deployment(LOAD.concurrency // LAYOUT.ranks)
    return Service.of(deployment, LOAD, running=LOAD.concurrency)


def rows() -> list[list[str]]:
    table = []
    for step in ("decode", "prefill"):
        for precision in get_args(Precision):
            work = getattr(service_at(precision), step)
            seconds = *work.by_resource.values(), overlapped(work), added_up(work)
            table.append([step.title(), f"`{precision}`", *(f"{1e3 * each:.1f}" for each in seconds)])
    return table


if __name__ == "__main__":
    print(tabulate(rows(), HEADINGS, tablefmt="github", disable_numparse=True))
