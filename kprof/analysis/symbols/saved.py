"""The file in a trace's folder that holds the symbols of its sampled library functions.

With it, the trace gives the same names on a machine that lacks those libraries. It is JSON:

    {"kprof_symbols": 1, "libraries": {"BUILD ID": {"1a2b0": "dgemm_", "1c400": null}}}

A library with no build id is listed under its path. Addresses are in hexadecimal, and null means
that the library has no symbol there.
"""

import contextlib
from typing import TypeAlias

from kprof.analysis.symbols.elf import is_valid_symbol
from kprof.tracefile.directory import finished
from kprof.tracefile.layout import SYMBOLS_NAME

_VERSION = 1

#: Symbols by library (its build id, or else its path) and address.
Symbols: TypeAlias = dict[tuple[str, int], str | None]


def read(folder: str) -> Symbols:
    """Return the symbols saved in `folder`. There are none if the file is missing or damaged."""
    data = finished.read(folder, SYMBOLS_NAME)
    # These mean that the JSON has another shape.
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        if data["kprof_symbols"] == _VERSION:
            return {
                (library, int(address, 16)): symbol
                for library, symbols in data["libraries"].items()
                for address, symbol in symbols.items()
                if symbol is None or (isinstance(symbol, str) and is_valid_symbol(symbol))
            }
    return {}


def merge(first: Symbols, second: Symbols) -> Symbols:
    """Combine two sets of symbols. Where they differ `first` wins, unless it has None."""
    return second | {key: name or second.get(key) for key, name in first.items()}


def add(folder: str, symbols: Symbols) -> None:
    """Add `symbols` to those saved in `folder`, atomically. Raises OSError if that fails."""
    already_saved = read(folder)
    if merge(already_saved, symbols) != already_saved:
        finished.update(folder, SYMBOLS_NAME, lambda: _as_json(merge(read(folder), symbols)))


def _as_json(symbols: Symbols) -> object:
    libraries: dict[str, dict[str, str | None]] = {}
    for library, address in sorted(symbols):
        libraries.setdefault(library, {})[f"{address:x}"] = symbols[library, address]
    return {"kprof_symbols": _VERSION, "libraries": libraries}
