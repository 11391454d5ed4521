"""Says where the functions of an object without line tables are defined.

Such an object came from numba's cache, or was compiled before the recording. Its symbols have only
the names of its functions, so the files and first lines come from numba's dispatchers.
"""

import json
from collections import defaultdict

from kprof.common.compiled_code import LOCATIONS_MARKER, ORIGIN_MARKER
from kprof.common.numba_names import describe_symbol, dotted_name
from kprof.integrations.numba.identity import jitted_functions
from kprof.integrations.numba.lines.elf import LoadedObject
from kprof.integrations.numba.lines.sources import is_internal_file

_NOT_USERS = ("numba.", "cpython.")  # numba's own functions, and its wrappers for Python


def with_locations(data: bytes, loaded: LoadedObject) -> bytes:
    """Return an object's `data`, followed by the locations of the functions that can be found."""
    machine_code, marker, origin = data.partition(ORIGIN_MARKER)
    origin_name = origin.decode(errors="replace")  # this has no module in it
    # The body of a parallel loop gets the location of the function that has the loop.
    symbols = {
        symbol: origin_name if describe_symbol(symbol).is_outlined else dotted_name(symbol)
        for symbol, _ in loaded.exported_functions()
    }
    wanted = {name for name in symbols.values() if name and not name.startswith(_NOT_USERS)}
    if not wanted:
        return data
    places: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
    for function in (dispatcher.py_func for dispatcher in jitted_functions()):
        code = function.__code__
        for name in (f"{function.__module__}.{function.__qualname__}", function.__qualname__):
            if name in wanted and not is_internal_file(code.co_filename):
                places[name].add((code.co_filename, code.co_firstlineno))
    # If functions in several places share a name, the symbol could belong to any of them.
    found = {symbol: min(places[n]) for symbol, n in symbols.items() if len(places[n]) == 1}
    if not found:
        return data
    return machine_code + LOCATIONS_MARKER + json.dumps(found).encode() + marker + origin
