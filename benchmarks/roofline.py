"""The roofline plot: each case's useful matrix work against the bytes it moves and the bound on its time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from vllm_ironwood.specs.chip import TPU7X

PLOTTED = ("gdn_prefill", "gdn_decode", "attention_decode", "attention_prefill", "moe_decode", "moe_prefill")
SIDES = {"ours": ("vllm-ironwood", "o", "#0b62a4"), "peer": ("tokamax 0.0.18", "s", "#d9822b")}


def draw_roofline(rows: Sequence[dict[str, Any]], path: Path) -> None:
    """`rows` are entries of kernels.json."""
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    intensity = np.geomspace(0.3, 2e4, 400)
    for name, peak, style in [("bf16", TPU7X.bf16_flops_per_second, "-"), ("FP8", TPU7X.fp8_flops_per_second, "--")]:
        roof = np.minimum(intensity * TPU7X.hbm_bytes_per_second, peak) / 1e12
        axes.plot(intensity, roof, style, color="0.4", linewidth=1, label=f"HBM, then the {name} peak")

    for row in rows:
        points = {
            side: (row["flops"] / row[side]["hbm_bytes"], row["flops"] / row[f"{side}_us"] / 1e6) for side in SIDES
        }
        axes.plot(*zip(*points.values(), strict=True), color="0.75", linewidth=1)
        for side, (label, marker, colour) in reversed(SIDES.items()):
            axes.plot(*points[side], marker, color=colour, label=label if row is rows[0] else None)
        axes.annotate(row["case"], points["ours"], xytext=(9, -3), textcoords="offset points", fontsize=9)

    axes.set(xscale="log", yscale="log", xlim=intensity[[0, -1]])
    axes.set(xlabel="useful FLOPs per byte of HBM traffic", ylabel="useful TFLOP/s at the bound")
    axes.set_title("One 397B layer on one Ironwood device: compiler bounds, not timings")
    axes.legend(loc="lower right", frameon=False)
    # Text stays text, and the file changes only when a figure does.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "roofline"}):
        figure.savefig(path, metadata={"Date": None})
