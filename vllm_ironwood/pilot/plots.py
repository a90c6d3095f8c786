"""The report's plots, as SVG. Each endpoint has one colour and one marker throughout."""

import io
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from vllm_ironwood.pilot.comparison import Comparison
from vllm_ironwood.pilot.intervals import Result
from vllm_ironwood.pilot.levels import Level
from vllm_ironwood.pilot.settings import PRICES

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for any colour vision
MARKERS = "osD^v"
STYLE: Any = {
    "svg.fonttype": "none",  # the browser has fonts for more scripts
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
FILLS = {Result.PASS: "full", Result.TOO_CLOSE: "left", Result.FAIL: "none"}
FARTHEST_GOAL = 3  # times the highest point; a line beyond that would flatten the plot
HEADROOM = 1.25  # for the intervals
GOAL_LINE: dict[str, Any] = {"color": "#555555", "linestyle": ":"}


@matplotlib.rc_context(STYLE)
def cost_plot(comparison: Comparison) -> str:
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    panels = figure.subplots(1, len(PRICES), sharey=True)
    for axes, price in zip(panels, PRICES, strict=True):
        for levels, look in _series(comparison):
            points = [
                (speed, level.cost[price].dollars_per_million_tokens, level)
                for level in levels
                if (speed := level.tokens_per_second_per_user)
            ]
            axes.plot([x for x, _, _ in points], [y for _, y, _ in points], color=look["color"])
            for x, y, level in points:
                axes.plot(x, y, fillstyle=FILLS[level.result], markersize=8, **look)
                if speeds := level.intervals["tokens_per_second_per_user"]:
                    _bar(axes, [speeds.low, speeds.high], [y, y], look, cap="|")
                if costs := level.intervals[f"cost_{price}_dollars_per_million_tokens"]:
                    _bar(axes, [x, x], [costs.low, costs.high], look, cap="_")
                axes.annotate(str(level.concurrency), (x, y), (6, 6), textcoords="offset points", color=look["color"])
        if goal := comparison.pilot.goals.tokens_per_second_per_user:
            axes.axvline(goal, **GOAL_LINE)
        axes.set(title=f"{price.capitalize()} prices", xlabel="Tokens/s per user (median, decode only)")
    panels[0].set_ylabel("Dollars per million tokens, in and out")
    _from_zero(panels[0])
    for axes in panels:
        axes.set_xlim(0, HEADROOM * axes.get_xlim()[1])
    return _svg(figure, comparison)


@matplotlib.rc_context(STYLE)
def latency_plot(comparison: Comparison) -> str:
    figure = Figure(figsize=(10.5, 3.8), layout="constrained")
    pilot = comparison.pilot
    panels = {
        "first_token_seconds": ("Time to first token", pilot.goals.first_token_seconds),
        "inter_token_seconds": ("Between tokens", None),
        "end_to_end_seconds": ("End to end", pilot.goals.end_to_end_seconds),
    }
    for axes, (field, (title, goal)) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for levels, look in _series(comparison):
            tails = [getattr(level, field) for level in levels]
            axes.plot(pilot.concurrency, [tail.p50 for tail in tails], **look)
            axes.plot(pilot.concurrency, [tail.p99 for tail in tails], "--", markersize=3, linewidth=1, **look)
            for level, rank in product(levels, ("p50", "p99")):
                if seconds := level.intervals[f"{field}_{rank}"]:
                    _bar(axes, [level.concurrency] * 2, [seconds.low, seconds.high], look, cap="_")
        if goal and goal < FARTHEST_GOAL * axes.get_ylim()[1]:
            axes.axhline(goal, **GOAL_LINE)
        axes.set(title=title, xlabel="Concurrency", ylabel="Seconds", xscale="log")
        axes.set_xticks(pilot.concurrency, map(str, pilot.concurrency))
        axes.minorticks_off()
        _from_zero(axes)
    return _svg(figure, comparison)


def _series(comparison: Comparison) -> Iterator[tuple[list[Level], dict[str, Any]]]:
    for index, endpoint in enumerate(comparison.pilot.endpoints):
        look = {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
        yield [level for level in comparison.levels if level.endpoint == endpoint.name], look


def _bar(axes: Axes, xs: list[float], ys: list[float], look: dict[str, Any], *, cap: str) -> None:
    """An interval. It does not stretch the axes, because a very wide one would flatten the plot."""
    axes.add_artist(Line2D(xs, ys, color=look["color"], marker=cap, linewidth=1, alpha=0.6))


def _from_zero(axes: Axes) -> None:
    axes.set_ylim(0, HEADROOM * axes.get_ylim()[1])


def _svg(figure: Figure, comparison: Comparison) -> str:
    handles = [Line2D([], [], **look) for _, look in _series(comparison)]
    names = [endpoint.name for endpoint in comparison.pilot.endpoints]
    figure.legend(handles, names, loc="outside lower center", ncols=min(len(names), 3), frameon=False)
    with io.StringIO() as svg, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None})
        return svg.getvalue()
