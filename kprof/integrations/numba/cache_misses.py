"""Works out why numba did not find a function in its cache, without changing what it finds.

numba keeps an index file for each function, named after its first line and Python's version. The
index holds numba's version and a hash of the whole source file, and maps keys to data files. A key
has the signature, the CPU, and hashes of the bytecode and of the values that a closure captures.
"""

import glob
import os
import pickle
import re
from collections.abc import Iterable, Mapping
from typing import Any

from numba.core import sigutils, types
from numba.core.dispatcher import Dispatcher

from kprof.common.compilations import Miss

_INDEX_NAME = re.compile(r"(?P<function>.*)-[^-.]+\.(?P<python>py\w+)(?P<suffix>\.kprof)?\.nbi")


def permanent_miss(function: Any, result: Any) -> Miss | None:
    """Return why no run could load a CompileResult from the cache, or None if one could."""
    if any(not lifted.can_cache for lifted in result.lifted):
        return Miss.LIFTED_CODE
    # A dispatcher is pickled with an id that is new in each process, so keys with one never match.
    if any(map(_has_function_type, result.signature.args)):
        return Miss.FUNCTION_ARGUMENT
    if any(isinstance(value, Dispatcher) for value in _captured_values(function)):
        return Miss.CAPTURED_FUNCTION
    # Asking an unfinished library, as a cfunc's is at first, would make numba finish it early.
    if result.library._finalized and result.library.has_dynamic_globals:
        return Miss.DYNAMIC_GLOBALS
    return None if has_cache_folder(function.__code__.co_filename) else Miss.NO_SOURCE_FILE


def has_cache_folder(file: str) -> bool:
    """Whether numba can choose a folder for the cache of the code that is in `file`."""
    is_cell = file.startswith("<ipython-") or "/ipykernel_" in file
    return is_cell or ".zip" in file or os.path.exists(file)


def _has_function_type(numba_type: Any) -> bool:
    if isinstance(numba_type, types.BaseTuple):
        return any(map(_has_function_type, numba_type))
    return isinstance(numba_type, types.Dispatcher)


def _captured_values(function: Any) -> Iterable[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def miss_in_index(files: Any, index: Mapping[Any, str], key: Any) -> Miss:
    """Return why `key` was not loaded. `index` is what numba's `files` have just read."""
    if not index:
        return _why_index_is_empty(files)
    if key in index:
        return Miss.FILE_MISSING
    signature, cpu, _ = key
    if all(other_cpu != cpu for _, other_cpu, _ in index):
        return Miss.CPU
    cpus = [other_cpu for other, other_cpu, _ in index if _is_same_signature(other, signature)]
    if not cpus:
        return Miss.NEW_SIGNATURE
    return Miss.CAPTURED_VALUES if cpu in cpus else Miss.CPU


def _is_same_signature(first: Any, second: Any) -> bool:
    return bool(sigutils.normalize_signature(first) == sigutils.normalize_signature(second))


def _why_index_is_empty(files: Any) -> Miss:
    """numba reads an index as empty if it is missing, or for another version or source."""
    try:
        with open(files._index_path, "rb") as file:
            is_same_version = pickle.load(file) == files._version  # as numba has just done
    except FileNotFoundError:
        return _why_index_is_missing(files._index_path)
    return Miss.SOURCE_CHANGED if is_same_version else Miss.NUMBA_VERSION


def _why_index_is_missing(path: str) -> Miss:
    """Look for an index of the same function under another name."""
    folder, name = os.path.split(path)
    if (wanted := _INDEX_NAME.fullmatch(name)) is None:
        return Miss.FIRST_RUN
    names = glob.glob(f"{glob.escape(wanted['function'])}-*.nbi", root_dir=folder)
    others = [match for match in map(_INDEX_NAME.fullmatch, names) if match]
    same_python = [other for other in others if other["python"] == wanted["python"]]
    if wanted["suffix"] and name.replace(".kprof.nbi", ".nbi") in names:
        return Miss.LINE_TABLES
    if same_python and "lambda" not in wanted["function"]:
        is_moved = any(other["suffix"] == wanted["suffix"] for other in same_python)
        return Miss.SOURCE_CHANGED if is_moved else Miss.FIRST_RUN
    return Miss.PYTHON_VERSION if others and not same_python else Miss.FIRST_RUN
