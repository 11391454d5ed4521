"""Numbers as people read them."""

from collections.abc import Sequence


def duration(ns: int | float | None) -> str:
    """Return three significant digits and a unit, in at most 8 characters for up to a year."""
    if ns is None:
        return "-"
    if ns < 999.5:
        return f"{ns:.0f} ns" if ns else "0"
    if ns < 999.5e9:
        return _scaled(ns, ("ns", "us", "ms", "s"))
    return f"{_digits(ns / 60e9)} min" if ns < 6000e9 else f"{_digits(ns / 3600e9)} h"


def size(count: int) -> str:
    return f"{count} B" if count < 1000 else _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def count(number: int) -> str:
    """Return a count in full while it fits 9 characters."""
    return f"{number:,}" if number < 10**7 else _scaled(number, ("", "k", "M", "G", "T", "P"))


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if share < 9.9995 else f"{share:.0%}"


def rate(value: float, unit: str) -> str:
    """Return three significant digits or more, always in one unit, so that rows compare."""
    if value < 0.001:
        return f"<0.001 {unit}"
    return f"{value:#.3g} {unit}" if value < 99.95 else f"{value:,.0f} {unit}"


def plural(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _scaled(value: float, units: Sequence[str]) -> str:
    step = 0
    while value >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return f"{_digits(value)} {units[step]}"


def _digits(value: float) -> str:
    return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"
