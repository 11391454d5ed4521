"""Names each parallel loop after its function and source line.

numba compiles the body of each parallel loop as a separate function. libkprof identifies a loop by
that function's address, so no compiled or cached code has to change.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from numba.core.registry import CPUDispatcher

from kprof.common.devices import THREADS
from kprof.core.backend import engine
from kprof.integrations.numba.identity import Identity, identify, jitted_functions
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

# The symbol of a loop body. Group 1 is the hash of the loop's IR node, and group 2 is a counter
# that increases with each function that numba compiles.
_BODY_SYMBOL = re.compile(r"__gufunc__\..*?__numba_parfor_gufunc_(0x[0-9a-f]+?)B\d+v(\d+)")

# A caller links in copies of its callees' loop bodies, which must keep the callees' names.
_named_symbols: set[str] = set()


def install(patches: Patches) -> None:
    """Record every parallel loop, and name those of past and future compilations."""
    patches.wrap(CPUDispatcher, "add_overload", _naming_loops)
    engine.record_all_loops(True)
    patches.on_undo(lambda: engine.record_all_loops(False))
    for dispatcher in _existing_dispatchers():
        for result in list(dispatcher.overloads.values()):
            _name_loops(dispatcher, result)


def _existing_dispatchers() -> list[Any]:
    """Return the jitted functions that may already have compiled a parallel loop."""
    from numba.np.ufunc import parallel

    if not parallel._is_initialized:  # then nothing with a parallel loop has been compiled
        return []
    return jitted_functions()


def _naming_loops(add_overload: Callable[..., None]) -> Callable[..., None]:
    """Wrap `add_overload`, so that the loops of each new overload are named."""

    @functools.wraps(add_overload)
    def add_and_name(dispatcher: Any, result: Any, *args: Any, **kwargs: Any) -> None:
        add_overload(dispatcher, result, *args, **kwargs)
        _name_loops(dispatcher, result)

    return add_and_name


def _name_loops(dispatcher: Any, result: Any) -> None:
    """Give libkprof a span for each parallel loop in `result`, a numba CompileResult."""
    if not dispatcher.targetoptions.get("parallel"):
        return
    try:
        function = identify(dispatcher)
        for number, (symbol, line) in enumerate(_loops(result, function), 1):
            if symbol not in _named_symbols and (
                address := result.library.get_pointer_to_function(symbol)
            ):
                _named_symbols.add(symbol)
                position = f"at line {line}" if line else str(number)
                name = f"{function.name}: loop {position}"
                engine.name_loop(address, engine.Span(fmt.LOOP, name, THREADS, function.file, line))
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        # This version of numba stores these details elsewhere. Each loop is then named after the
        # span that launched it.
        pass


def _loops(result: Any, function: Identity) -> list[tuple[str, int]]:
    """Return the symbol and line of each of a function's loops. An unknown line is 0."""
    cached = isinstance(result.type_annotation, str)
    module = result.library._shared_module if cached else result.library._final_module
    matches = filter(None, (_BODY_SYMBOL.match(symbol.name) for symbol in module.functions))
    bodies = sorted(matches, key=lambda match: int(match[2]))
    if not cached:
        lines = _lines_by_hash(result.type_annotation.blocks, function)
        return [(body.string, lines[body[1]]) for body in bodies if body[1] in lines]

    # A cached function keeps only a text listing of its IR. The listing has the loops in source
    # order, which matches the order of their bodies only if the function has no branches.
    listed_lines = _lines_in_listing(result.type_annotation, function)
    if unnamed := [body for body in bodies if body.string not in _named_symbols]:
        bodies = unnamed
    in_order = len(listed_lines) == 1 or not re.search(
        r"^\s*#\s+branch ", result.type_annotation, re.M
    )
    if not (in_order and len(listed_lines) == len(bodies)):
        listed_lines = [0] * len(bodies)
    return [(body.string, line) for body, line in zip(bodies, listed_lines, strict=True)]


def _lines_by_hash(blocks: dict[int, Any], function: Identity) -> dict[str, int]:
    """Return the line of each parallel loop in the IR, by the hash that is in its body's symbol."""
    statements = (statement for block in blocks.values() for statement in block.body)
    loops = (statement for statement in statements if type(statement).__name__ == "Parfor")
    return {hex(hash(loop)): _line_of(loop, function) for loop in loops}


def _line_of(loop: Any, function: Identity) -> int:
    """Return the line of a parallel loop in `function`'s file, or 0 if it is not in that file."""
    pattern = loop.patterns[0]
    # The loop that implements a call such as np.sum is located in numba's source, but its pattern
    # holds the location of the call.
    location = pattern[2][1] if pattern[1:2] == ("internal",) else loop.loc
    return int(location.line) if location.filename == function.file else 0


def _lines_in_listing(listing: str, function: Identity) -> list[int]:
    """Return the line of each of `function`'s parallel loops in a text listing of its IR."""
    matches = re.findall(
        r"^\s*#\s+id=\d+\[LoopNest.*?<ir\.Block at (.*?) \(\d+\)>|--- LINE (\d+)", listing, re.M
    )
    lines, line = [], 0
    for file, heading in matches:
        if heading:
            line = int(heading)
        # Skip loops from numba's own source, which can appear under any line of the listing.
        elif file == function.file:
            lines.append(line)
    return lines
