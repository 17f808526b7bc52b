"""Samples as text."""

from statistics import median

UNITS = {"µs": 1e6, "ms": 1e3, "s": 1, "MB": 1e-6, "": 1}


def figure(values, unit=""):
    """The median, with the lowest and the highest."""
    if not values:
        return "not measured"
    middle, low, high = (_number(f(values) * UNITS[unit]) for f in (median, min, max))
    return f"{middle} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 5):.3g}"
