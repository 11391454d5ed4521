"""Wrapper functions that look like the functions that they time.

`functools.wraps` leaves a wrapper with its own `__code__` and `__globals__`. Tools read those
directly: joblib to see whether the source has changed, `inspect.getfullargspec` for the parameters,
and `torch.compile` as the key of its cache. So each wrapper is compiled from a template, with the
function's own parameters, name, file, first line and globals.
"""

import ast
import builtins
import functools
import inspect
import keyword
import sys
import types
from collections.abc import AsyncGenerator, Callable
from typing import Any

from kprof.core.annotations import Annotation

# In a template, a name that starts with `$` gets a prefix, so that no parameter can hide it.
_PREFIX = "_kprof_"
# The first statement of each wrapper. Its globals are the user's, so even built-in names come from
# the closure. That holds a tuple, since dill recurses endlessly through cycles of bare functions.
_UNPACK = "$span, $function, $helper, $builtins = $parts"

# A wrapper can be pickled and sent to a release whose spans have no `_check_result`.
FUNCTION = """
def wrapper({parameters}):
    with $span:
        $result = $function({arguments})
        if $builtins.getattr($span, "_check_result", None):
            $span._check_result($result)
        return $result
"""

# `$helper` makes the call, and times it.
DELEGATING = """
def wrapper({parameters}):
    return $helper($span, $function, {arguments})
"""

# It times nothing itself: `$helper` returns a coroutine that is timed already.
AWAITING = """
async def wrapper({parameters}):
    return await $helper({arguments})
"""

# The span covers the whole coroutine, including its awaits.
COROUTINE = """
async def wrapper({parameters}):
    $coroutine = $function({arguments})
    del [{names}]
    with $span:
        return await $coroutine
"""

# Each resumption is a span, so the consumer's time is left out. Values pass through lists that are
# emptied at once, so that this frame does not keep a large array alive while it is suspended. The
# errors that are passed on include the GeneratorExit from `close()`.
GENERATOR = """
def wrapper({parameters}):
    $generator = $function({arguments})
    del [{names}]
    $resume, $inputs = $generator.send, [None]
    while True:
        try:
            with $span:
                $items = [$resume($inputs.pop())]
        except $builtins.StopIteration as $stop:
            return $stop.value
        try:
            $resume, $inputs = $generator.send, [(yield $items.pop())]
        except $builtins.BaseException as $error:
            $resume, $inputs = $generator.throw, [$error]
"""

# Each step is a span. `$helper` is `first_step`.
ASYNC_GENERATOR = """
async def wrapper({parameters}):
    $generator = $function({arguments})
    del [{names}]
    $step = $helper($generator)
    while True:
        try:
            with $span:
                $items = [await $step]
        except $builtins.StopAsyncIteration:
            return
        try:
            $sent = yield $items.pop()
        except $builtins.BaseException as $error:
            $step = $generator.athrow($error)
        else:
            $step = $generator.asend($sent)
"""

_TEMPLATES_BY_FLAG = {
    inspect.CO_GENERATOR: GENERATOR,
    inspect.CO_COROUTINE: COROUTINE,
    inspect.CO_ASYNC_GENERATOR: ASYNC_GENERATOR,
}
# The `parameters`, `arguments` and `names` of a template that accepts any call.
_ANY_CALL = ("*args, **kwargs", "*args, **kwargs", "args, kwargs")


def template_for(code: types.CodeType) -> str:
    """Return the template for a function with this code: FUNCTION, unless the code can suspend."""
    return next((t for flag, t in _TEMPLATES_BY_FLAG.items() if code.co_flags & flag), FUNCTION)


def wrap_function(
    template: str, span: Annotation | None, function: types.FunctionType, helper: Any = None
) -> types.FunctionType:
    """Return a wrapper for a Python function, with the same parameters and attributes."""
    code = function.__code__
    wrapper_code = _code_like(template, code, code.co_filename, code.co_qualname, True)
    wrapper = _instantiate(wrapper_code, function.__globals__, span, function, helper)
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(wrapper, function)
    return wrapper


def wrap_callable(
    template: str,
    span: Annotation,
    function: Callable[..., Any],
    like: types.CodeType | None = None,
    helper: Any = None,
) -> types.FunctionType:
    """Return a wrapper that passes on any arguments. It takes its name and file from `like`."""
    if like is None:
        code = _compile(template, *_ANY_CALL)
    else:
        code = _code_like(template, like, like.co_filename, like.co_qualname, False)
    return _instantiate(code, globals(), span, function, helper)


def is_wrapper_code(code: types.CodeType) -> bool:
    """Whether `code` was compiled from one of the templates."""
    return code.co_freevars == (f"{_PREFIX}parts",)


def span_and_function(wrapper: types.FunctionType) -> tuple[Annotation, Any]:
    """Return the span of a wrapper, and the function that it times."""
    (cell,) = wrapper.__closure__ or ()
    span, function, *_ = cell.cell_contents
    return span, function


def first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Return an async generator's first step, without registering it with the event loop.

    The loop must close only the wrapper, which closes this generator in turn.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _instantiate(
    code: types.CodeType, namespace: dict[str, Any], span: Any, function: Any, helper: Any
) -> types.FunctionType:
    # Other wrappers must not hold `first_step`: they may be pickled for a process that lacks it.
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        helper = first_step
    parts = (span, function, helper, builtins)
    return types.FunctionType(code, namespace, closure=(types.CellType(parts),))


@functools.lru_cache(maxsize=4096)
def _code_like(
    template: str, code: types.CodeType, file: str, qualified_name: str, same_parameters: bool
) -> types.CodeType:
    """Return a template's code, with the name and location of `code`.

    `file` and `qualified_name` are arguments because code objects that differ in them are equal.
    """
    compiled = _compile(template, *(_parameters_of(code) if same_parameters else _ANY_CALL))
    return compiled.replace(
        co_name=code.co_name,
        co_qualname=qualified_name,
        co_filename=file,
        co_firstlineno=code.co_firstlineno,
        co_flags=compiled.co_flags | code.co_flags & inspect.CO_ITERABLE_COROUTINE,
        # With the function's code as a constant, a hash of the wrapper's changes when that does.
        co_consts=(*compiled.co_consts, code),
    )


def _parameters_of(code: types.CodeType) -> tuple[str, str, str]:
    """Return the source of a function's parameters, of a call that passes them on, and their names.

    Defaults are left out, since they belong to the function and not to its code.
    """
    names, var_positional, var_keyword = inspect.getargs(code)
    positional, keyword_only = names[: code.co_argcount], names[code.co_argcount :]
    names += filter(None, (var_positional, var_keyword))
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return _ANY_CALL  # the code was not compiled from source
    star = [f"*{var_positional}"] if var_positional else []
    double_star = [f"**{var_keyword}"] if var_keyword else []
    arguments = [*positional, *star, *(f"{name}={name}" for name in keyword_only), *double_star]
    if code.co_posonlyargcount:
        positional.insert(code.co_posonlyargcount, "/")
    if keyword_only and not star:
        star = ["*"]
    parameters = [*positional, *star, *keyword_only, *double_star]
    return ", ".join(parameters), ", ".join(arguments), ", ".join(names)


@functools.lru_cache(maxsize=1024)
def _compile(template: str, parameters: str, arguments: str, names: str) -> types.CodeType:
    """Compile a template. All of its code is on its first line, since it has no source to show."""
    filled = template.format(parameters=parameters, arguments=arguments, names=names)
    header, *body = filled.strip().splitlines()
    source = "\n ".join(["def enclosing($parts):", header, f"    {_UNPACK}", *body])
    tree = ast.parse(source.replace("$", _PREFIX))
    for node in ast.walk(tree):
        vars(node).update(lineno=1, end_lineno=1, col_offset=-1, end_col_offset=-1)
    code: types.CodeType = compile(tree, __file__, "exec")
    for _ in ("enclosing", "wrapper"):
        (code,) = (value for value in code.co_consts if isinstance(value, types.CodeType))
    return code
