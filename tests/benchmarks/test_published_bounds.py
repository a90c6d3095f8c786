"""A bound is published with a dagger exactly when its kernel is not known to be the present one."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.cases import attention, experts, gated_delta, turboquant, variants, vision
from benchmarks.roofline import PLOTTED
from tests.compile.hashes import kernel_hash, lower_on_one_device

REPOSITORY = Path(__file__).parents[2]
DOCS = "".join(page.read_text() for page in (REPOSITORY / "docs").rglob("*.md"))
README = (REPOSITORY / "README.md").read_text()


def daggers(text, figure):
    """Whether it has one, for each table cell that holds the figure."""
    return {bool(mark) for mark in re.findall(rf"\| {re.escape(figure)}( †)? (?=\|)", text)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("results", "modules", "decimals"),
    [
        ("kernels", (gated_delta, attention, experts), 1),
        ("variants", (variants,), 1),
        ("turboquant", (turboquant,), 1),
        ("vision", (vision,), 0),
    ],
)
def test_a_bound_is_marked_when_its_kernel_has_changed(results, modules, decimals):
    cases = {case.name: case for module in modules for case in module.cases()}
    for row in json.loads((REPOSITORY / f"benchmarks/results/{results}.json").read_text()):
        case = cases[row["case"]]
        bound = row.get("ours", row)["bound_us"]
        measured = row["kernel_hash"]
        is_stale = measured is None or measured != kernel_hash(lower_on_one_device(case.function, *case.arguments))
        assert daggers(DOCS, f"{bound:,.{decimals}f}") == {is_stale}, case.name
        if case.name in PLOTTED:
            assert daggers(README, f"{bound:.0f}") == {is_stale}, case.name
