"""Writes a comparison as a page, as JSON and as spreadsheets."""

import base64
import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from vllm_ironwood.figures import figure, percent
from vllm_ironwood.pilot.comparison import Comparison
from vllm_ironwood.pilot.intervals import with_interval
from vllm_ironwood.pilot.levels import Level
from vllm_ironwood.pilot.plots import cost_plot, latency_plot
from vllm_ironwood.pilot.settings import PRICES

REPORT_VERSION = 1
PAGE = "report.html"
JSON = "report.json"
LEVELS = "levels.csv"
ANSWERS = "answers.csv"
REPORTS = (PAGE, JSON, LEVELS, ANSWERS)
FORMULA_STARTS = ("=", "+", "-", "@")


def write_reports(comparison: Comparison, folder: Path) -> None:
    (folder / PAGE).write_text(as_page(comparison), encoding="utf-8", errors="replace")
    (folder / JSON).write_text(as_json(comparison), encoding="utf-8")
    _write_csv(folder / LEVELS, [_row(level) for level in comparison.levels])
    answers = [{"endpoint": scores.endpoint} | asdict(one) for scores in comparison.quality for one in scores.answers]
    _write_csv(folder / ANSWERS, answers)


def as_json(comparison: Comparison) -> str:
    pilot = comparison.pilot.model_dump(exclude={"endpoints": {"__all__": {"api_key_env"}}})
    report: dict[str, Any] = {"format_version": REPORT_VERSION} | asdict(comparison) | {"pilot": pilot}
    for scores in report["quality"]:
        del scores["answers"]
    return json.dumps(report, indent=1)


def as_page(comparison: Comparison) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("vllm_ironwood.pilot", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.filters.update(figure=figure, percent=percent, estimate=estimate, with_interval=with_interval)
    pages.globals.update(percent=percent)
    plots = {"cost": cost_plot(comparison), "latency": latency_plot(comparison)}
    images = {
        name: f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}" for name, svg in plots.items()
    }
    page = pages.get_template("report.html.jinja")
    return page.render(**vars(comparison), advice=comparison.advice, prices=PRICES, images=images)


def estimate(level: Level, column: str, scale: float = 1) -> str:
    """The figure in that column of levels.csv, with its interval."""
    write = percent if "share" in column else lambda value: figure(scale * value)
    return with_interval(_row(level)[column], level.intervals[column], write)


def _row(level: Level) -> dict[str, Any]:
    """The columns are the same with or without intervals."""
    record = asdict(level)
    ends = {name: one or {"low": None, "high": None} for name, one in record.pop("intervals").items()}
    return dict(_columns(record)) | dict(_columns(ends))


def _columns(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _columns(value, f"{prefix}{key}_")
        else:
            yield prefix + key, value


def _write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Excel reads UTF-8 only after a byte order mark."""
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(_as_text, row.values()) for row in rows)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run such a cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell
