"""Giving each parallel loop its function's name and its line.

libkprof knows a loop by the address of its body, so no compiled or cached code has to change.
"""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

from numba.core.registry import CPUDispatcher, cpu_target

from kprof.common.devices import THREADS
from kprof.core.backend import engine
from kprof.integrations.numba.identity import Identity, identify
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

# A body's symbol holds the hash of its loop, then a number that rises as bodies are compiled.
_BODY = re.compile(r"__gufunc__\..*?__numba_parfor_gufunc_(0x[0-9a-f]+?)B\d+v(\d+)")

_named: set[str] = set()  # symbols; a caller links in copies of its callees' bodies


def install(patches: Patches) -> None:
    patches.wrap(CPUDispatcher, "add_overload", _naming_loops)
    engine.record_all_loops(True)
    patches.on_undo(lambda: engine.record_all_loops(False))
    for dispatcher in _existing_dispatchers():
        for result in list(dispatcher.overloads.values()):
            _name_loops(dispatcher, result)


def _existing_dispatchers() -> list[Any]:
    from numba.np.ufunc import parallel

    if not parallel._is_initialized:  # then nothing with a parallel loop has been compiled
        return []
    keys = list(cpu_target.typing_context._globals)
    values = (key() for key in keys if isinstance(key, weakref.ref))
    return [value for value in values if isinstance(value, CPUDispatcher)]


def _naming_loops(add_overload: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @functools.wraps(add_overload)
    def add_and_name(dispatcher: Any, result: Any) -> None:
        add_overload(dispatcher, result)
        _name_loops(dispatcher, result)

    return add_and_name


def _name_loops(dispatcher: Any, result: Any) -> None:
    if not dispatcher.targetoptions.get("parallel"):
        return
    try:
        function = identify(dispatcher)
        for number, (symbol, line) in enumerate(_loops(result, function), 1):
            if symbol not in _named and (address := result.library.get_pointer_to_function(symbol)):
                _named.add(symbol)
                name = f"{function.name}: loop {f'at line {line}' if line else number}"
                engine.name_loop(address, engine.Span(fmt.LOOP, name, THREADS, function.file, line))
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        pass  # a numba that keeps these elsewhere: its loops are named after their kernel


def _loops(result: Any, function: Identity) -> list[tuple[str, int]]:
    """Return the symbol and line of each of a function's loops. An unknown line is 0."""
    cached = isinstance(result.type_annotation, str)
    module = result.library._shared_module if cached else result.library._final_module
    matches = filter(None, (_BODY.match(each.name) for each in module.functions))
    bodies = sorted(matches, key=lambda match: int(match[2]))
    if not cached:
        lines = _lines_by_hash(result.type_annotation.blocks, function)
        return [(body.string, lines[body[1]]) for body in bodies if body[1] in lines]

    # A cached function keeps only a listing of its IR. That gives its loops in the order of their
    # lines, which is the order of their bodies only if the function has no branches.
    listed = _lines_in_listing(result.type_annotation, function)
    bodies = [body for body in bodies if body.string not in _named] or bodies
    in_order = len(listed) == 1 or not re.search(r"^\s*#\s+branch ", result.type_annotation, re.M)
    if not (in_order and len(listed) == len(bodies)):
        listed = [0] * len(bodies)
    return [(body.string, line) for body, line in zip(bodies, listed, strict=True)]


def _lines_by_hash(blocks: dict[int, Any], function: Identity) -> dict[str, int]:
    statements = (statement for block in blocks.values() for statement in block.body)
    loops = (statement for statement in statements if type(statement).__name__ == "Parfor")
    return {hex(hash(loop)): _line_of(loop, function) for loop in loops}


def _line_of(loop: Any, function: Identity) -> int:
    pattern = loop.patterns[0]
    # A loop that stands for a call such as np.sum is in numba's source, but remembers the call.
    place = pattern[2][1] if pattern[1:2] == ("internal",) else loop.loc
    return int(place.line) if place.filename == function.file else 0


def _lines_in_listing(listing: str, function: Identity) -> list[int]:
    found = re.findall(
        r"^\s*#\s+id=\d+\[LoopNest.*?<ir\.Block at (.*?) \(\d+\)>|--- LINE (\d+)", listing, re.M
    )
    lines, line = [], 0
    for file, heading in found:
        if heading:
            line = int(heading)
        elif file == function.file:  # one from numba's source can land on any line of the listing
            lines.append(line)
    return lines
