"""Writes numbers for people to read."""

import math


def figure(value: float | None) -> str:
    """To at least three significant digits, with no exponent."""
    if not value:
        return "n/a" if value is None else "0"
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}"


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"
