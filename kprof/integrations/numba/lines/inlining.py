"""Remembers the calls that numba inlines in its own IR, which LLVM never sees.

numba does this for `inline="always"`, for inner functions, and for stencils and NumPy functions
under `parallel=True`. The inlined statements keep their file and line, but nothing says which
function they came from or where it was called. So each gets a location that does.
"""

import copy
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from numba.core import inline_closurecall, ir
from numba.stencils.stencilparfor import StencilPass

from kprof.integrations.numba.lines.failures import reporting_failure, wrap
from kprof.integrations.patches import Patches

Method = Callable[..., Any]

# numba may pickle a location into its cache, which must load without kprof. So these are plain
# tuples.
Function = tuple[str, str, int]  # its qualified name, file and first line
InlinedCall = tuple[Function, int]  # the callee, and the caller's line
InlinedCalls = tuple[InlinedCall, ...]  # innermost first

_ATTRIBUTE = "_kprof_inlined_calls"

# The calls through which each file and line was last inlined.
_latest_calls: dict[tuple[str, int], InlinedCalls] = {}


def install(patches: Patches) -> None:
    """Patch each of numba's inliners."""
    wrap(patches, inline_closurecall.InlineWorker, "inline_ir", _marking_function)
    wrap(patches, inline_closurecall, "inline_closure_call", _marking_closure)
    wrap(patches, StencilPass, "_mk_stencil_parfor", _marking_stencil)


def function_of(code: CodeType) -> Function:
    return code.co_qualname, code.co_filename, code.co_firstlineno


def calls_of(loc: Any) -> InlinedCalls:
    """Return the calls through which the statement at numba's location `loc` was inlined."""
    return getattr(loc, _ATTRIBUTE, ())


def latest_calls_of(loc: Any) -> InlinedCalls:
    """Return the calls through which the line of `loc` was last inlined, into any function.

    This is for statements that numba creates later, with the location of an inlined variable.
    """
    return _latest_calls.get((loc.filename, loc.line), ())


def _mark(blocks: dict[int, Any], callee: CodeType, call_loc: Any) -> None:
    """Record that the statements in `blocks` came from a call of `callee` at `call_loc`."""
    outer_calls = ((function_of(callee), call_loc.line), *calls_of(call_loc))

    def marked(loc: Any) -> Any:
        calls = _latest_calls[loc.filename, loc.line] = calls_of(loc) + outer_calls
        loc = copy.copy(loc)  # other statements may share it
        setattr(loc, _ATTRIBUTE, calls)
        return loc

    for block in blocks.values():
        for statement in block.body:
            statement.loc = marked(statement.loc)
            if isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr):
                statement.value.loc = marked(statement.value.loc)


def _marking_function(inline_ir: Method) -> Method:
    @functools.wraps(inline_ir)
    def inline_and_mark(*args: Any, **kwargs: Any) -> Any:
        call_loc = _call_location(args[2:4])
        result = inline_ir(*args, **kwargs)
        if call_loc:
            with reporting_failure():
                callee_ir, blocks = result[:2]
                _mark(blocks, callee_ir.func_id.code, call_loc)
        return result

    return inline_and_mark


def _marking_closure(inline_closure_call: Method) -> Method:
    @functools.wraps(inline_closure_call)
    def inline_and_mark(*args: Any, **kwargs: Any) -> Any:
        call_loc = _call_location(args[2:4])
        result = inline_closure_call(*args, **kwargs)
        if call_loc:
            with reporting_failure():
                callee = args[4] if len(args) > 4 else kwargs["callee"]
                # It is a function, or the IR expression that creates one.
                _mark(result[0], getattr(callee, "__code__", None) or callee.code, call_loc)
        return result

    return inline_and_mark


def _call_location(block_and_index: tuple[Any, ...]) -> Any:
    """Return the location of the call that is about to be inlined, or None if it is unknown."""
    try:
        block, index = block_and_index
        return block.body[index].loc
    except Exception:  # another library may pass them by keyword
        return None


def _marking_stencil(make_parallel_loop: Method) -> Method:
    @functools.wraps(make_parallel_loop)
    def mark_and_make(*args: Any, **kwargs: Any) -> Any:
        with reporting_failure():
            kernel_ir, result_variable = args[4], args[6]
            _mark(kernel_ir.blocks, kernel_ir.func_id.code, result_variable.loc)
        return make_parallel_loop(*args, **kwargs)

    return mark_and_make
