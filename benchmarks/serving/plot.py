"""Draws throughput against speed per user, for the loads of 8k in and 1k out."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.serving.clients import Result
from vllm_ironwood.planning.published import CHIPS, PEER, PEER_LAYOUTS

CURVE = ("few", "several", "crowd")
INFERENCEX = (20, 9364)  # its September 2026 run on Ironwood: tokens/s per user, and per chip


def draw(curves: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    """`curves` has the results by label and by case."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for label, results in curves.items():
        points = [results[name] for name in CURVE if name in results]
        per_user = [point.tokens_per_user_second for point in points]
        axes.plot(per_user, [point.tokens_per_chip_second for point in points], "o--", label=f"Projected: {label}")
    loads = [point for point in PEER if point.input_tokens > point.output_tokens]
    for column, (layout, marker) in enumerate(zip(PEER_LAYOUTS, "s^v", strict=True)):
        per_chip = [PEER[load][column] for load in loads]
        per_user = [
            rate * CHIPS / load.concurrency * load.output_tokens / (load.input_tokens + load.output_tokens)
            for rate, load in zip(per_chip, loads, strict=True)
        ]
        axes.plot(per_user, per_chip, f"{marker}-", color="grey", label=f"Published: vllm-torchtpu, {layout}")
    axes.plot(*INFERENCEX, "k*", markersize=10, label="Published: InferenceX")
    axes.set(xlabel="Output tokens/s per user", ylabel="Total tokens/s per chip", xlim=(0, None), ylim=(0, None))
    axes.set_title("A projection from lower bounds, beside others' measurements\n397B-FP8, 8k in and 1k out, one host")
    axes.legend(fontsize="small")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
