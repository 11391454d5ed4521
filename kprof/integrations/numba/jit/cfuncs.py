"""An annotation above `@cfunc`: a copy of the cfunc whose address records each call.

That address is a small C function, which calls the original one inside a span. So the cfunc's own
machine code and cache entry do not change, and calls are recorded whoever makes them: Python,
compiled code or a C library.
"""

import copy
import itertools
from typing import Any

from llvmlite import ir
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kprof.core.annotations import Annotation, library_wrappers
from kprof.core.backend import engine
from kprof.integrations.numba import jit
from kprof.integrations.numba.jit import lowering
from kprof.integrations.numba.jit.rewrite import site_for

_serials = itertools.count()


def install() -> None:
    """Have kprof's decorators recognise a cfunc. numba loads kprof while it compiles the first."""
    library_wrappers.append(_annotate)


def _annotate(span: Annotation, cfunc: Any) -> Any:
    """Return a copy of `cfunc` that runs inside `span`, or None if it is not a cfunc."""
    if not isinstance(cfunc, CFunc):
        return None
    annotated = copy.copy(cfunc)
    annotated._pyfunc = span(cfunc._pyfunc)  # calling the cfunc itself runs this, in Python
    for cached_property in ("ctypes", "cffi"):
        vars(annotated).pop(cached_property, None)
    if not jit.is_enabled():
        return annotated
    if engine.NAME == "c":
        annotated._wrapper_address = _compile_timed_caller(span, cfunc)
    else:
        lowering.warn_of_python_engine()
    return annotated


def _compile_timed_caller(span: Annotation, cfunc: Any) -> int:
    """Compile a C function that calls `cfunc` inside `span`, and return its address."""
    context, signature = cpu_target.target_context, cfunc._sig
    function_type = ir.FunctionType(
        context.get_value_type(signature.return_type),
        [context.get_value_type(argument) for argument in signature.args],
    )
    name = f"kprof.timed_cfunc.{next(_serials)}"
    with global_compiler_lock:
        library = context.codegen().create_library(name)
        module = library.create_ir_module(name)
        function = ir.Function(module, function_type, name)
        function.attributes.add("uwtable")  # for the sampler to find its caller
        builder = ir.IRBuilder(function.append_basic_block())
        lowering.emit_begin(context, builder, site_for(span), span._bytes, span._flops)
        original = builder.inttoptr(ir.IntType(64)(cfunc.address), function_type.as_pointer())
        builder.ret(builder.call(original, function.args))  # which ends the span
        library.add_ir_module(module)
        address: int = library.get_pointer_to_function(name)
    return address
