"""Records each call from Python into numba's compiled code as a kernel span.

These are the ways in, and what is patched for each:

- A jitted function, and the functions through which numba reaches a jitclass's constructor, methods
  and setters, a structref's constructor and a typed container: the dispatcher's `__call__`.
- A ufunc, a stencil, and a loop that was lifted out of object mode: `__call__` of their classes.
- A jitclass's property: its getter, which bypasses the dispatcher.
- A generator: `__next__` of numba's generator type.
- A cfunc: `__call__` of its `.ctypes` function.
"""

import ctypes
import functools
import gc
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import numpy.ma  # numba would import it inside the first call that takes an array
from numba import _dynfunc
from numba.core.ccallback import CFunc
from numba.core.dispatcher import LiftedLoop
from numba.core.registry import CPUDispatcher
from numba.experimental.jitclass import boxing
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.parallel import ParallelGUFuncBuilder, ParallelUFuncBuilder
from numba.stencils.stencil import StencilFunc

from kprof.common.devices import SERIAL, THREADS
from kprof.core.backend import engine
from kprof.core.naming import default_name, qualified_name
from kprof.integrations.mismatch import tolerating_mismatch
from kprof.integrations.numba import jit
from kprof.integrations.numba.identity import identify, jitted_functions
from kprof.integrations.numba.startup import start_numba
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

_UFUNC_METHODS = {
    "reduce": fmt.REDUCE,
    "reduceat": fmt.REDUCE,
    "accumulate": fmt.SCAN,
    "outer": fmt.FOR,
    "at": fmt.FOR,
}


_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
# In C's PyTypeObject, 19 pointer-sized members lie between the object's header and `tp_flags`.
_TYPE_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)

SpanMaker = Callable[..., engine.Span | None]


def install(patches: Patches) -> None:
    """Patch every kind of numba callable. `patches.undo()` restores them."""
    for owner in (CPUDispatcher, DUFunc, GUFunc, StencilFunc, LiftedLoop):
        _hook(patches, owner, "__call__", _span_for_call)
        # An annotation calls this before it begins its span, and so before the hook runs.
        patches.put(owner, "_kprof_before_span", staticmethod(start_numba))
    for method, category in _UFUNC_METHODS.items():
        make_span = functools.partial(_span_for_call, category=category, suffix=f".{method}")
        _hook(patches, DUFunc, method, make_span)
    _hook_jitclass_properties(patches)
    _hook_generators(patches)
    _hook_cfuncs(patches)
    _name_in_order_of_creation(patches)
    # target="parallel" gives a plain NumPy ufunc, which has no class of numba's to hook.
    for builder in (ParallelUFuncBuilder, ParallelGUFuncBuilder):
        patches.wrap(builder, "build_ufunc", _intercepting)
    _intercept_existing_ufuncs()
    patches.on_undo(engine.end_intercepts)


def _name_in_order_of_creation(patches: Patches) -> None:
    """Number functions that share a name as they are created, and not as they are first called.

    Workers then agree on the numbers, whichever of the functions each one calls.
    """

    def take_name(dispatcher: Any) -> None:
        if not (dispatcher.py_func.__module__ or "").startswith("numba."):
            default_name(dispatcher.py_func)

    def naming(initialize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialize)
        def initialize_and_name(dispatcher: Any, /, *args: Any, **kwargs: Any) -> None:
            initialize(dispatcher, *args, **kwargs)
            take_name(dispatcher)

        return initialize_and_name

    for dispatcher in jitted_functions():
        take_name(dispatcher)
    patches.wrap(CPUDispatcher, "__init__", naming)


def _hook(patches: Patches, owner: type, method: str, make_span: SpanMaker) -> None:
    """Patch a method so that each call is a span. `make_span` runs once for each instance."""
    spans = _SpanCache(make_span)
    patches.wrap(owner, method, lambda original: engine.hook(original, spans.by_id, spans.create))
    patches.on_undo(spans.close)


class _SpanCache:
    """One reusable span for each object that has been called, until the object is freed.

    The engine's hook looks in `by_id`, which is keyed by `id(function)`, and calls `create` if
    there is no entry.
    """

    def __init__(self, make_span: SpanMaker) -> None:
        self.by_id: dict[int, engine.Span | None] = {}
        self._weak_references: dict[int, weakref.ref[Any]] = {}
        self._make_span = make_span
        self._closed = False

    def create(self, function: Any, *args: Any) -> engine.Span | None:
        """Create and store the span for `function`. Return None to leave the call unrecorded."""
        if self._closed:
            return None
        key = id(function)
        try:
            self._weak_references[key] = weakref.ref(function, functools.partial(self._forget, key))
            span = self._make_span(function, *args)
        except (AttributeError, LookupError, TypeError):  # an unusual subclass: just run it
            return None
        self.by_id[key] = span
        return span

    def close(self) -> None:
        """Stop recording calls, even if another tool's wrapper keeps the hook installed."""
        self._closed = True
        self.by_id.clear()
        self._weak_references.clear()

    def _forget(self, key: int, _: object) -> None:
        self.by_id.pop(key, None)
        self._weak_references.pop(key, None)


def _span_for_call(
    function: Any, *args: Any, category: int = fmt.FOR, suffix: str = ""
) -> engine.Span | None:
    """Return the span for calls of a numba function, or None if its annotation times them."""
    identity = identify(function, args)
    start_numba()  # if numba has not started, this call is about to compile
    if identity.annotated and _annotations_run_in(function):
        return None
    name = identity.name + identity.call_suffix + suffix
    dev_id = THREADS if _is_parallel(function) else SERIAL
    return engine.Span(category, name, dev_id, identity.file, identity.line, -1, -1, id(function))


def _annotations_run_in(function: Any) -> bool:
    """Whether annotations that are compiled into `function` record anything."""
    in_object_mode = getattr(function, "targetoptions", {}).get("forceobj", False)
    return jit.is_enabled() and (engine.NAME == "c" or in_object_mode)


def _hook_jitclass_properties(patches: Patches) -> None:
    """Time the properties of each jitclass. Reading a plain field runs none of the user's code.

    numba makes a jitclass's Python class, its box, when it first returns an instance to Python.
    """
    hooked_boxes = set()

    def hook_box(box: Any) -> None:
        if box not in hooked_boxes:
            hooked_boxes.add(box)
            for name, accessors in box._numba_type_.jit_props.items():
                if "get" in accessors and (span := _span_for_call(accessors["get"])):
                    original = vars(box)[name]
                    getter = engine.hook(original.fget, {}, lambda instance, span=span: span)
                    patches.put(box, name, property(getter, original.fset, doc=original.__doc__))

    def hooking_boxes(make_box: Callable[..., Any]) -> Callable[..., Any]:
        def make_and_hook(instance_type: Any, *args: Any, **kwargs: Any) -> Any:
            # numba calls this again while it compiles the getters of a box that is half made.
            is_new = instance_type not in boxing._cache_specialized_box
            box = make_box(instance_type, *args, **kwargs)
            if is_new and patches:
                with tolerating_mismatch("numba", "the properties of jitclasses are not recorded"):
                    hook_box(box)
            return box

        return make_and_hook

    patches.wrap(boxing, "_specialize_box", hooking_boxes)
    for box in list(boxing._cache_specialized_box.values()):
        hook_box(box)


def _hook_generators(patches: Patches) -> None:
    """Time each resumption of a compiled generator, in the row of the function that made it."""
    spans: weakref.WeakKeyDictionary[Any, engine.Span | None] = weakref.WeakKeyDictionary()

    def span_for_generator(generator: Any) -> engine.Span | None:
        environment = gc.get_referents(generator)[0]  # numba has one for each compiled signature
        if environment not in spans:
            makers = (
                function
                for function in jitted_functions()
                if any(each.environment is environment for each in function.overloads.values())
            )
            spans[environment] = next(map(_span_for_call, makers), None)
        return spans[environment]

    # The type is defined in C, so Python refuses to patch it unless this flag is cleared.
    generator_type = _dynfunc._Generator
    flags = ctypes.c_ulong.from_address(id(generator_type) + _TYPE_FLAGS_OFFSET)
    if flags.value == generator_type.__flags__:
        flags.value &= ~_IMMUTABLE_TYPE
        patches.on_undo(lambda: setattr(flags, "value", flags.value | _IMMUTABLE_TYPE))
        _hook(patches, generator_type, "__next__", span_for_generator)


def _hook_cfuncs(patches: Patches) -> None:
    """Time the calls that Python makes of a cfunc's `.ctypes` function.

    Its address does not change, so compiled code and C libraries still call the cfunc directly.
    """
    get_ctypes_function = vars(CFunc)["ctypes"].__get__
    cfuncs: dict[int, weakref.ref[Any]] = {}  # by the id of the ctypes function
    hooked_prototypes = set()

    def span_for_ctypes_function(function: Any, *args: Any) -> engine.Span | None:
        # A prototype is a class that all ctypes functions with one signature share.
        cfunc = cfuncs[id(function)]() if id(function) in cfuncs else None
        return _span_for_call(cfunc) if cfunc and cfunc.ctypes is function else None

    def get_and_hook(cfunc: Any) -> Any:
        function = get_ctypes_function(cfunc)
        cfuncs[id(function)] = weakref.ref(cfunc)
        if type(function) not in hooked_prototypes:
            hooked_prototypes.add(type(function))
            _hook(patches, type(function), "__call__", span_for_ctypes_function)
        return function

    def set_ctypes_function(cfunc: Any, function: Any) -> None:
        vars(cfunc)["ctypes"] = function

    patches.put(CFunc, "ctypes", property(get_and_hook, set_ctypes_function))


def _is_parallel(function: Any) -> bool:
    option = getattr(function, "targetoptions", {}).get("parallel", False)
    return isinstance(option, dict) or bool(getattr(option, "enabled", option))


def _intercepting(build_ufunc: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a builder's `build_ufunc`, so that calls of each new ufunc are recorded."""

    @functools.wraps(build_ufunc)
    def build_and_intercept(builder: Any, /, *args: Any, **kwargs: Any) -> Any:
        ufunc = build_ufunc(builder, *args, **kwargs)
        with tolerating_mismatch("numba", "parallel ufuncs are not recorded"):
            _intercept(ufunc, *identify(builder)[:3])
        return ufunc

    return build_and_intercept


def _intercept(ufunc: np.ufunc, name: str, file: str, line: int) -> None:
    engine.intercept(ufunc, engine.Span(fmt.FOR, name, THREADS, file, line, -1, -1, id(ufunc)))


def _intercept_existing_ufuncs() -> None:
    """Search modules' globals for parallel ufuncs that were built before recording began."""
    if not sys.modules["numba.np.ufunc.parallel"]._is_initialized:
        return  # building a parallel ufunc starts numba's threads, so there are none
    # sys.modules is in the order in which imports finished, apart from __main__. So the module that
    # defines a ufunc comes before those that import it, and gives it its name.
    for module_name, module in sorted(sys.modules.copy().items(), key=lambda m: m[0] == "__main__"):
        if type(module) is not ModuleType:
            continue
        members = vars(module)
        for value in [value for value in list(members.values()) if type(value) is np.ufunc]:
            # Only ufuncs that numba built refer to one of its _UFuncCleaner objects.
            if any(
                type(referent).__name__ == "_UFuncCleaner" for referent in gc.get_referents(value)
            ):
                file = str(members.get("__file__") or "")
                _intercept(value, qualified_name(module_name, value.__name__), file, 0)
