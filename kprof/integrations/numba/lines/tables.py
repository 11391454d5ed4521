"""Adds line tables to the code that numba compiles for the CPU.

numba's own switches for debug information turn on bounds checks and stop inlining. So this leaves
them alone, and instead replaces the object to which numba's lowering reports each line.

Most of what numba compiles is its own implementation of Python and NumPy, whose lines no report
shows. That gets no line tables, which saves compile time: where LLVM inlines such code, it gives it
the line of the call.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.debuginfo import DummyDIBuilder
from numba.core.lowering import BaseLower
from numba.stencils.stencil import StencilFunc

from kprof.common import compiled_code
from kprof.integrations.numba.lines import bitcode, inlining, metadata
from kprof.integrations.numba.lines.failures import report_failure, reporting_failure, wrap
from kprof.integrations.numba.lines.inlining import InlinedCalls
from kprof.integrations.numba.lines.sources import is_internal_file
from kprof.integrations.patches import Patches

Method = Callable[..., Any]
Position = tuple[int, InlinedCalls]  # a line, and the calls through which numba inlined it

_GENERATED_NAMES = (
    compiled_code.PARALLEL_LOOP_NAME,
    compiled_code.ARRAY_EXPRESSION_NAME,
    compiled_code.STENCIL_NAME,
)
_METADATA_ATTRIBUTE = "_kprof_metadata"  # of an llvmlite module
_IMPLEMENTATION_ATTRIBUTE = "_kprof_is_implementation"  # of the module of one of numba's functions

# The symbols of numba's own functions that have no lines, and call nothing that has any.
_symbols_without_lines: set[str] = set()


class _SourceFunction:
    """A Python function that is being compiled, and the position that lowering has reached."""

    def __init__(self, code: CodeType, is_internal: bool) -> None:
        self.function = inlining.function_of(code)
        self.is_internal = is_internal
        self.file = code.co_filename
        self.lines = {line for _, _, line in code.co_lines()} | {code.co_firstlineno}
        self.position: Position = (code.co_firstlineno, ())

    def position_of(self, loc: Any, previous: Position) -> Position | None:
        """Return the position of numba's location `loc`, or None if it is in generated source."""
        if calls := inlining.calls_of(loc):
            return loc.line, calls
        if loc.filename == self.file and loc.line in self.lines:
            return loc.line, ()
        if calls := inlining.latest_calls_of(loc):
            previous_calls = previous[1]
            if previous_calls and previous_calls[0][0] == calls[0][0]:
                return loc.line, previous_calls
            if calls[-1][1] in self.lines:
                return loc.line, calls
        return None


class _ThreadState(threading.local):
    """The functions that the current thread is compiling, with the innermost last."""

    def __init__(self) -> None:
        self.stack: list[_SourceFunction] = []


_thread = _ThreadState()


class _LineBuilder(DummyDIBuilder):  # type: ignore[misc]
    """Takes the place of numba's builder of debug information, for one function.

    numba generates a function for each parallel loop, array expression and stencil. It is described
    as `source`, the function that it came from, and its generated lines as the line that uses it.
    """

    def __init__(self, lower: Any, source: _SourceFunction, is_generated: bool) -> None:
        self._lower = lower
        self._source = source
        self._start = self._position = source.position
        self._is_generated = is_generated
        # An array expression claims to be line 1 of the user's file.
        self._has_own_lines = not lower.fndesc.qualname.startswith(
            compiled_code.ARRAY_EXPRESSION_NAME
        )
        self._function: Any = None
        self._scope: Any = None
        self._locations: dict[Position, Any] = {}
        self.metadata = metadata.ModuleMetadata(lower.module)

    def mark_subprogram(self, function: Any, *args: Any, **kwargs: Any) -> None:
        """Start an LLVM function. A generator has two."""
        with reporting_failure():
            if self._source.is_internal:
                prefix = compiled_code.NUMBA_PREFIX
            elif self._is_generated:
                prefix = compiled_code.OUTLINED_PREFIX
            else:
                prefix = compiled_code.USER_PREFIX
            self._function, self._scope, self._locations = function, None, {}
            self._scope = self.metadata.add_function(self._source.function, prefix)
            function.set_metadata("dbg", self._scope)
            self._lower.builder.debug_metadata = self._location(self._start)

    def mark_location(self, builder: Any, line: int) -> None:
        """Give the instructions that follow the position of the statement being lowered."""
        try:  # cheaper than `reporting_failure`, and this runs for every statement
            if self._has_own_lines and self._scope is not None:
                position = self._source.position_of(self._lower.loc, self._position)
                if position is None:
                    position = self._start if self._is_generated else self._position
                self._source.position = self._position = position
                builder.debug_metadata = self._location(position)
        except Exception as error:
            report_failure(error)

    def finalize(self) -> None:
        """End an LLVM function."""
        self._source.position = self._start
        with reporting_failure():
            if self._scope is not None:
                metadata.locate_calls(self._function, self._location((0, ())))
                metadata.list_math_calls(self._scope, self._function)

    def _location(self, position: Position) -> Any:
        if position not in self._locations:
            self._locations[position] = self.metadata.location(self._scope, *position)
        return self._locations[position]


def install(patches: Patches) -> None:
    """Patch numba's lowering to LLVM."""
    wrap(patches, JITCodeLibrary, "add_ir_module", _describing_wrappers)
    wrap(patches, BaseLower, "lower", _lowering_with_lines)
    wrap(patches, StencilFunc, "_stencil_wrapper", _naming_stencil)


@contextlib.contextmanager
def _compiling(source: _SourceFunction | None) -> Iterator[None]:
    """Make `source` the function that the generated functions in this block come from."""
    depth = len(_thread.stack)
    if source:
        _thread.stack.append(source)
    try:
        yield
    finally:
        del _thread.stack[depth:]


def _lowering_with_lines(lower_function: Method) -> Method:
    @functools.wraps(lower_function)
    def lower_with_lines(lower: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = None
        with reporting_failure():
            # Other libraries hold code for a GPU, or for compiling ahead of time.
            if isinstance(lower.library, JITCodeLibrary):
                source = _replace_builder(lower)
        with _compiling(source):
            return lower_function(lower, *args, **kwargs)

    return lower_with_lines


def _replace_builder(lower: Any) -> _SourceFunction:
    """Have `lower` emit line tables, unless it has `debug=True`. Return its source function."""
    identity = lower.func_ir.func_id
    is_generated = identity.code.co_name.startswith(_GENERATED_NAMES)
    if is_generated and _thread.stack:
        source = _thread.stack[-1]
    else:
        source = _SourceFunction(identity.code, is_generated or _is_internal(identity.func))
    if not source.is_internal:
        bitcode.keep_for(lower.library)
    if type(lower.debuginfo) is not DummyDIBuilder:
        return source
    if not is_generated and _is_numbas_implementation(lower.func_ir):
        # The module still needs a compilation unit, or LLVM leaves out the tables for unwinding.
        setattr(lower.module, _METADATA_ATTRIBUTE, metadata.ModuleMetadata(lower.module))
        setattr(lower.module, _IMPLEMENTATION_ATTRIBUTE, True)
    else:
        lower.debuginfo = _LineBuilder(lower, source, is_generated)
        setattr(lower.module, _METADATA_ATTRIBUTE, lower.debuginfo.metadata)
    return source


def _is_numbas_implementation(func_ir: Any) -> bool:
    """Whether a function is numba's own, and numba has inlined no other code into it."""
    if not func_ir.func_id.modname.startswith("numba."):
        return False
    files = {
        statement.loc.filename for block in func_ir.blocks.values() for statement in block.body
    }
    return all(map(is_internal_file, files))


def _is_internal(function: Any) -> bool:
    """Whether a function is numba's or kprof's own."""
    path = function.__code__.co_filename
    if path != "<string>":
        return is_internal_file(path)
    # Both numba's generated wrappers and the program of `python -c` have this file name.
    module = function.__module__
    return module not in sys.modules or module.partition(".")[0] == "numba"


def _naming_stencil(compile_stencil: Method) -> Method:
    @functools.wraps(compile_stencil)
    def compile_as_kernel(stencil: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = None
        with reporting_failure():
            kernel = stencil.kernel_ir.func_id.func
            source = _SourceFunction(kernel.__code__, _is_internal(kernel))
        with _compiling(source):
            return compile_stencil(stencil, *args, **kwargs)

    return compile_as_kernel


def _describing_wrappers(add_ir_module: Method) -> Method:
    @functools.wraps(add_ir_module)
    def describe_and_add(library: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with reporting_failure():
            _describe_wrappers(module)
        try:
            return add_ir_module(library, module, *args, **kwargs)
        except Exception as error:
            if not hasattr(module, _METADATA_ATTRIBUTE):
                raise
            failure = error
        # If LLVM rejected the module because of its line tables, it will accept it without them.
        with reporting_failure():
            metadata.remove_debug_info(module)
        result = add_ir_module(library, module, *args, **kwargs)
        report_failure(failure)
        return result

    return describe_and_add


def _describe_wrappers(module: Any) -> None:
    """Describe the functions that numba builds by hand around others, such as a ufunc's loop.

    LLVM drops the lines of any code that it inlines into a function with no description. For that
    reason some of numba's implementations are described too, as are those that call mathematical
    functions, since such a call could be taken for one that its caller lists.
    """
    tables = getattr(module, _METADATA_ATTRIBUTE, None)
    if tables is None and metadata.has_debug_info(module):
        return  # it has numba's own
    is_implementation = hasattr(module, _IMPLEMENTATION_ATTRIBUTE)
    for function in module.functions:
        if "dbg" in function.metadata or not function.blocks:
            continue
        calls = list(metadata.calls_in(function))
        calls_math = is_implementation and any(map(metadata.is_math_call, calls))
        if not (calls_math or any(map(_may_inline_lines, calls))):
            if is_implementation:
                _symbols_without_lines.add(function.name)
            continue
        if tables is None:
            tables = metadata.ModuleMetadata(module)
            setattr(module, _METADATA_ATTRIBUTE, tables)
        name = function.name
        if _thread.stack and compiled_code.PARALLEL_LOOP_NAME in name:
            name = _thread.stack[-1].function[0]
        scope = tables.add_function((name, "", 0), compiled_code.NUMBA_PREFIX)
        if is_implementation:
            metadata.locate_all(function, tables.location(scope, 0))
            metadata.list_math_calls(scope, function)
        else:
            metadata.locate_calls(function, tables.location(scope, 0))
        function.set_metadata("dbg", scope)


def _may_inline_lines(call: Any) -> bool:
    """Whether LLVM may replace a call by code that has line tables."""
    name = getattr(call.callee, "name", "")
    is_compiled_function = name.startswith(("_Z", "__gufunc__"))
    return (
        is_compiled_function
        and name not in _symbols_without_lines
        and "noinline" not in call.attributes
    )
