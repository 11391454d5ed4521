"""Says where the functions of an object without line tables are defined.

Such an object came from numba's cache, or was compiled before the recording. Its symbols have only
the names of its functions, so the files and first lines come from numba's dispatchers.
"""

import json
from collections import defaultdict

from kprof.common.compiled_code import LOCATIONS_MARKER, ORIGIN_MARKER
from kprof.common.numba_names import dotted_name
from kprof.integrations.numba.identity import jitted_functions
from kprof.integrations.numba.lines.elf import LoadedObject
from kprof.integrations.numba.lines.sources import is_internal_file

_NOT_USERS = ("numba.", "cpython.")  # numba's own functions, and its wrappers for Python


def with_locations(data: bytes, loaded: LoadedObject) -> bytes:
    """Return an object's `data`, followed by the locations of the functions that can be found."""
    symbols = {symbol: dotted_name(symbol) for symbol, _ in loaded.exported_functions()}
    wanted = {name for name in symbols.values() if name and not name.startswith(_NOT_USERS)}
    if not wanted:
        return data
    places: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
    for function in (dispatcher.py_func for dispatcher in jitted_functions()):
        name = f"{function.__module__}.{function.__qualname__}"
        if name in wanted and not is_internal_file(function.__code__.co_filename):
            places[name].add((function.__code__.co_filename, function.__code__.co_firstlineno))
    # If functions in several places share a name, the symbol could belong to any of them.
    found = {symbol: min(places[n]) for symbol, n in symbols.items() if len(places[n]) == 1}
    if not found:
        return data
    data, marker, origin = data.partition(ORIGIN_MARKER)
    return data + LOCATIONS_MARKER + json.dumps(found).encode() + marker + origin
