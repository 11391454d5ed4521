"""PyTorch: annotating a module, and keeping annotations out of what `torch.compile` compiles."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from kprof.common.console import notify_once
from kprof.core import annotations, foreign
from kprof.core.annotations import Annotation
from kprof.core.backend import engine
from kprof.core.wrapping import object_proxy, wrap_function
from kprof.core.wrapping.function_wrappers import is_wrapper_code, span_and_function
from kprof.core.wrapping.object_proxy import ObjectProxy


def _bind_bare(self: Any, instance: object, owner: type | None = None) -> Any:
    if isinstance(self, types.FunctionType):  # as the compiler takes an `lru_cache` to be
        return self if instance is None else functools.partial(self, instance)
    return self.__get__(instance, owner)


# The compiler takes a proxy's `self` to be the bare descriptor, so these replace its methods.
_BARE_DESCRIPTOR_METHODS: dict[Any, Callable[..., Any]] = {
    object_proxy.bind: _bind_bare,
    object_proxy.timed_get: lambda self, instance, owner=None: self.__get__(instance, owner),
    object_proxy.timed_set: lambda self, instance, value: self.__set__(instance, value),
    object_proxy.timed_delete: lambda self, instance: self.__delete__(instance),
}


def wrap_module(span: Annotation, module: Any) -> Any:
    """Return a second instance of a `torch.nn.Module`, which shares its state and is timed.

    A proxy would not do: `to`, `eval` and the like return `self`, which would be the bare module.
    """
    cls: Any = type(module)

    def reduce(self: Any, protocol: object) -> tuple[Any, ...]:
        bare = object.__new__(cls)
        object.__setattr__(bare, "__dict__", vars(self))
        return span, (bare,)

    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__call__": wrap_function(span, cls.__call__), "__reduce_ex__": reduce}
    timed: Any = object.__new__(
        types.new_class(cls.__name__, (cls,), None, lambda ns: ns.update(members))
    )
    object.__setattr__(timed, "__dict__", vars(module))
    return timed


def hide_from_compiler() -> None:
    """Give `torch.compile` a substitute that does nothing for each of kprof's functions.

    A span inside compiled code would split the graph, or be an error under `fullgraph=True`.
    """
    compiler = sys.modules["torch"].compiler
    announce = compiler.assume_constant_result(_announce)

    def annotation(name: Any = None, *args: Any, **kwargs: Any) -> Any:
        announce()
        return contextlib.nullcontext() if name is None or isinstance(name, str) else name

    def nothing(*args: Any, **kwargs: Any) -> None:
        announce()

    substitutes: dict[Callable[..., Any], list[Any]] = {
        annotation: [annotations.region, annotations.kernel, foreign.waiting, foreign.copying],
        nothing: [engine.push_region, engine.pop_region, engine.mark, annotations.fence],
    }
    for substitute, originals in substitutes.items():
        for original in originals:
            compiler.substitute_in_graph(original, skip_signature_check=True)(substitute)
    # torch has no public way to do these four.
    _never_compile_wrappers()
    _trace_bare_functions()
    _trace_bare_objects()
    _treat_annotations_as_null_contexts()


def _never_compile_wrappers() -> None:
    """When ordinary Python calls a wrapper, run it as it is, and compile only what it calls."""
    from torch._dynamo import trace_rules

    check = trace_rules.check
    core_folder = os.path.dirname(annotations.__file__) + os.sep

    def is_skipped(code: Any, *args: Any, **kwargs: Any) -> Any:
        is_kprof = inspect.iscode(code) and (
            is_wrapper_code(code) or code.co_filename.startswith(core_folder)
        )
        return is_kprof or check(code, *args, **kwargs)

    trace_rules.check = is_skipped


def _trace_bare_functions() -> None:
    """Have the compiler trace and guard the function inside a wrapper, and not the wrapper."""
    from torch._dynamo.source import AttrSource, GetItemSource
    from torch._dynamo.variables import UserFunctionVariable

    initialize, bind_args = UserFunctionVariable.__init__, UserFunctionVariable.bind_args

    def initialize_bare(variable: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        wrappers = 0
        if inspect.isfunction(fn):
            fn = _BARE_DESCRIPTOR_METHODS.get(fn, fn)
        while inspect.isfunction(fn) and is_wrapper_code(fn.__code__):
            fn, wrappers = span_and_function(fn)[1], wrappers + 1
        initialize(variable, fn, *args, **kwargs)
        if wrappers:
            _announce()
            variable.kprof_wrappers = wrappers

    def bind_bare_args(variable: Any, *args: Any, **kwargs: Any) -> Any:
        # This guards the defaults and the closure, by their path from the wrapper.
        if (wrappers := getattr(variable, "kprof_wrappers", 0)) and (path := variable.get_source()):
            for _ in range(wrappers):  # as in `span_and_function`
                cell = GetItemSource(AttrSource(path, "__closure__"), 0)
                path = GetItemSource(AttrSource(cell, "cell_contents"), 1)
            variable = UserFunctionVariable(variable.fn, source=path)
        return bind_args(variable, *args, **kwargs)

    UserFunctionVariable.__init__ = initialize_bare
    UserFunctionVariable.bind_args = bind_bare_args


def _trace_bare_objects() -> None:
    """Have the compiler take the object inside a proxy, and not the proxy."""
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder

    build = VariableBuilder._wrap

    def build_bare(builder: Any, value: Any) -> Any:
        if not issubclass(type(value), ObjectProxy):
            return build(builder, value)
        _announce()
        inner = VariableBuilder(builder.tx, AttrSource(builder.source, "__wrapped__"))
        return inner(value.__wrapped__)

    VariableBuilder._wrap = build_bare


def _treat_annotations_as_null_contexts() -> None:
    """Let compiled code enter an annotation that was made outside it."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.ctx_manager import NullContextVariable

    class AnnotationVariable(NullContextVariable):  # type: ignore[misc]
        def call_function(self, tracer: Any, args: list[Any], kwargs: Any) -> Any:
            return args[0]  # as a decorator

    def build(builder: Any, annotation: Annotation) -> Any:
        _announce()
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return AnnotationVariable(source=builder.source)

    for cls in (Annotation, *Annotation.__subclasses__()):
        VariableBuilder._type_dispatch()[cls] = build


def _announce() -> None:
    """Say that an annotation is being left out. The compiler calls this as it traces."""
    if engine.live_epoch():
        notify_once(
            "annotations inside code that torch.compile compiles are not recorded, since they "
            "would split its graph. To time a compiled function, put the annotation above "
            "torch.compile."
        )
