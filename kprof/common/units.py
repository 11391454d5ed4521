"""Formatting durations, sizes, counts and rates for people to read."""

from collections.abc import Sequence


def duration(ns: int | float | None) -> str:
    """Format nanoseconds with three significant digits and a unit, or None as "-".

    The result has at most 8 characters for any duration up to a year, besides a minus sign.
    """
    if ns is None:
        return "-"
    if ns < 0:
        return f"-{duration(-ns)}"
    if ns < 999.5:
        return f"{ns:.0f} ns" if ns else "0"
    if ns < 999.5e9:
        return _scaled(ns, ("ns", "us", "ms", "s"))
    return f"{_three_digits(ns / 60e9)} min" if ns < 6000e9 else f"{_three_digits(ns / 3600e9)} h"


def exact_duration(ns: int) -> str:
    """Format nanoseconds without rounding, as in "1.5s", in a form that `--from` accepts."""
    if ns == 0:
        return "0s"
    if ns > 100 * 10**9:
        minutes, rest_ns = divmod(ns, 60 * 10**9)
        hours, minutes = divmod(minutes, 60)
        text = (f"{hours}h" if hours else "") + (f"{minutes}min" if minutes else "")
        return text + exact_duration(rest_ns) if rest_ns else text
    units = (("s", 10**9), ("ms", 10**6), ("us", 10**3), ("ns", 1))
    unit, unit_ns = next(pair for pair in units if ns >= pair[1])
    whole, remainder = divmod(ns, unit_ns)
    return f"{whole}.{remainder * 10**9 // unit_ns:09}".rstrip("0").rstrip(".") + unit


def size(count: int) -> str:
    """Format a number of bytes in decimal units, such as "8.39 MB"."""
    return f"{count} B" if count < 1000 else _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def count(number: int) -> str:
    """Format a count in full if that takes at most 9 characters, and otherwise as "12.3 M"."""
    return f"{number:,}" if number < 10**7 else _scaled(number, ("", "k", "M", "G", "T", "P"))


def percent(share: float | None) -> str:
    """Format a fraction as a percentage, or None as "-"."""
    if share is None:
        return "-"
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if -0.9995 < share < 9.9995 else f"{share:.0%}"


def rate(value: float, unit: str) -> str:
    """Format a rate with at least three significant digits.

    The unit is never rescaled, so that the rates in a column can be compared.
    """
    if value < 0.001:
        return f"<0.001 {unit}"
    return f"{value:#.3g} {unit}" if value < 99.95 else f"{value:,.0f} {unit}"


def plural(number: int, singular: str, plural_form: str | None = None) -> str:
    """Return "1 call" or "2 calls". Give `plural_form` if it is not `singular` plus "s"."""
    if number == 1:
        return f"{number:,} {singular}"
    return f"{number:,} {plural_form or singular + 's'}"


def _scaled(value: float, units: Sequence[str]) -> str:
    """Format a value in the best of `units`, each of which is 1000 times the one before."""
    step = 0
    while value >= 999.5 and step < len(units) - 1:
        value /= 1000
        step += 1
    return f"{_three_digits(value)} {units[step]}"


def _three_digits(value: float) -> str:
    if value < 9.995:
        return f"{value:.2f}"
    if value < 99.95:
        return f"{value:.1f}"
    return f"{value:.0f}"
