"""Computes the key of a kernel on disk: a hash of everything that went into its machine code.

The hash is of the bytecode and constants that this process would compile, and not of source files,
so it changes with any helper in any module. Captured numbers and arrays are arguments of the
kernel, so only their types count. What cannot be described exactly is not cached.
"""

import enum
import functools
import hashlib
import inspect
import operator
import os
import pathlib
import random
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target

from kprof.common.compilations import Miss
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.integrations.numba.lines.caches import is_recompiling
from kprof.spaces.bodies import values
from kprof.spaces.bodies.bytecode import Instruction
from kprof.spaces.bodies.captures import Captures, FunctionInfo, Use
from kprof.spaces.codegen import KernelSignature

# numba's settings that change the code that it generates.
_SETTINGS = (
    *("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "DEBUG_NRT", "DISABLE_INTEL_SVML", "ENABLE_AVX"),
    *("EXTEND_VARIABLE_LIFETIMES", "LLVM_REFPRUNE_FLAGS", "LLVM_REFPRUNE_PASS", "LOOP_VECTORIZE"),
    *("OPT", "SLP_VECTORIZE", "USING_SVML"),
)
# The folders of kprof whose code generates a part of a kernel.
_GENERATORS = ("spaces", "integrations/numba/jit")
_SIMPLE_TYPES = (
    *(types.Number, types.Boolean, types.NoneType, types.UnicodeType, types.Record),
    *(types.NPDatetime, types.NPTimedelta, types.CharSeq, types.UnicodeCharSeq),
)


class Uncacheable(Exception):
    """A kernel cannot be cached. The message is a clause that says why, and follows "because"."""

    def __init__(self, reason: Miss, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def key_of(signature: KernelSignature, captures: Captures, value_types: Sequence[Any]) -> str:
    """Return a kernel's key in hexadecimal, or raise Uncacheable."""
    description = (_environment(), *describe_kernel(signature, captures, value_types))
    return hashlib.sha256(ascii(description).encode()).hexdigest()


def describe_kernel(
    signature: KernelSignature, captures: Captures, value_types: Sequence[Any]
) -> tuple[Any, ...]:
    """Return the part of a key that depends on the kernel, or raise Uncacheable."""
    fastmath = signature.options.fastmath
    options = signature.options._replace(fastmath=False)  # the order of a set differs between runs
    return (
        signature._replace(options=options, row_start=0),
        _constant(fastmath, "fastmath"),
        [_type(value_type) for value_type in value_types],
        list(captures.data),
        _function(captures.root, {}, _names_with_overloads()),
    )


def _environment() -> tuple[Any, ...]:
    """Describe the compiler, its settings and the CPU."""
    return (
        (sys.version, numba.__version__, llvmlite.__version__, np.__version__, _own_source()),
        cpu_target.target_context.codegen().magic_tuple(),
        [repr(getattr(numba.config, name, None)) for name in _SETTINGS],
        os.environ.get("KPROF_JIT"),
        is_recompiling(),
    )


@functools.cache
def _own_source() -> str:
    digest = hashlib.sha256()
    for folder in _GENERATORS:
        for path in sorted(pathlib.Path(PACKAGE_DIRECTORY, folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _function(info: FunctionInfo, seen: dict[FunctionInfo, int], overloaded: set[str]) -> Any:
    """Describe a function, with its helpers and constants.

    `seen` numbers the functions described so far. `overloaded` is from `_names_with_overloads`.
    """
    if info in seen:
        return seen[info]
    seen[info] = len(seen)
    names = {op.value for op in info.listing.ops if op.name in ("LOAD_ATTR", "LOAD_METHOD")}
    names |= {getattr(use.constant, "__name__", None) for use in info.uses}
    if used := names & overloaded:
        raise _untracked(f"an @overload of {min(used)}")
    uses = []
    for use in info.uses:
        start = info.listing.ops.index(use.ops[0])
        if use.helper:
            value = _function(use.helper, seen, overloaded)
        elif values.is_library(use.constant):
            following = info.listing.ops[start + len(use.ops) :]
            value = use.constant.__name__, _library_setting(use, following)
        else:
            value = use.data or _constant(use.constant, use.text)
        uses.append((start, len(use.ops), value))
    span = info.annotation
    return (
        _code(info.listing.code),
        info.parameters,
        _constant(info.defaults, "a default"),
        _constant(info.options, "an option"),
        span and (span._category, span._name, span._bytes, span._flops),
        uses,
        [_function(inner, seen, overloaded) for inner in info.inner.values()],
    )


def _library_setting(use: Use, following: Sequence[Instruction]) -> Any:
    """Describe the number or string, if any, that `following` look up in a library's module.

    numba compiles it in, and one such as `numba.config.NUMBA_NUM_THREADS` differs between runs.
    """
    value = use.constant
    for op in following:
        if op.name != "LOAD_ATTR" or not isinstance(value, ModuleType):
            break
        value = vars(value).get(op.value)
    return _constant(value, use.text) if isinstance(value, int | float | str) else None


def _code(code: CodeType) -> tuple[Any, ...]:
    # The file and lines are compiled into annotations, error messages and line tables.
    return (
        (code.co_filename, code.co_qualname, code.co_firstlineno, code.co_linetable),
        (code.co_code, code.co_exceptiontable, code.co_flags),
        (code.co_argcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars),
        _constant(code.co_consts, "a constant"),
    )


def _constant(value: Any, text: str) -> Any:
    """Describe a value that is compiled in. `text` is what the user's code calls it."""
    kind = type(value)
    if value is None or value is Ellipsis or kind in (bool, int, str, bytes, range):
        return kind.__name__, repr(value)
    if kind in (float, complex) or isinstance(value, np.generic):
        return kind.__name__, repr(np.array(value).dtype), np.array(value).tobytes()
    if isinstance(value, enum.Enum):
        return _constant(kind, text), value.name
    if isinstance(value, tuple):
        return getattr(value, "_fields", None), [_constant(item, text) for item in value]
    if kind in (set, frozenset):
        return "set", sorted(ascii(_constant(item, text)) for item in value)
    if kind is dict:
        return "dict", _constant(tuple(value.items()), text)
    if kind is slice:
        return "slice", _constant((value.start, value.stop, value.step), text)
    if kind is CodeType:
        return _code(value)
    if isinstance(value, np.dtype):
        return "dtype", repr(value)
    if isinstance(value, types.Type):
        return "type", _type(value)
    if isinstance(value, enum.EnumType):
        members: Any = value.__members__
        return "enum", _constant({name: member.value for name, member in members.items()}, text)
    if isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", _constant((value._fields, value.__new__.__defaults__), text)
    if values.is_library(value):
        return "module", value.__name__
    if values.is_jitted(value) and not getattr(value, "_can_compile", True):
        if value.targetoptions.get("inline", "never") != "never":
            # numba then reads its bytecode and globals again, and ignores the compiled code.
            raise _untracked(f"{text}, which has both a signature and `inline`")
        # Its globals were frozen when it was compiled, so only that code tells what it does.
        return [(str(each.signature), _llvm_ir(each.library)) for each in value.overloads.values()]
    if name := _library_name(value):
        return "library", name
    raise _untracked(text)


def _llvm_ir(library: Any) -> str:
    """Return a library's IR. numba names its pickles after addresses, so number those instead."""
    numbers: dict[str, int] = {}
    return re.sub(
        r"(?<=\.const\.pickle)(data|buf)\.\d+",
        lambda name: str(numbers.setdefault(name[0], len(numbers))),
        str(library._get_module_for_linking()),
    )


def _library_name(value: Any) -> str | None:
    """Return the full name of a function or class of a library, or None if it is not one."""
    name = getattr(value, "__name__", None)
    home = sys.modules.get(str(getattr(value, "__module__", None)))
    # NumPy's ufuncs and the functions that draw random numbers may not name their module.
    modules: list[ModuleType | None] = [home if values.is_library(home) else None]
    for module in [*modules, np, np.random, random]:
        if module and vars(module).get(str(name)) is value:
            return f"{module.__name__}.{name}"
    return None


def _type(numba_type: Any) -> Any:
    """Describe an argument's type. Other types than these bring their own methods."""
    if type(numba_type).__module__.startswith("numba."):
        if isinstance(numba_type, _SIMPLE_TYPES):
            return str(numba_type)
        if isinstance(numba_type, types.BaseTuple):
            return getattr(numba_type, "fields", None), [_type(item) for item in numba_type]
        if isinstance(numba_type, types.Array | types.ListType):
            return str(numba_type), _type(numba_type.dtype)
        if isinstance(numba_type, types.DictType):
            return "dict", _type(numba_type.key_type), _type(numba_type.value_type)
    raise _untracked(f"a value of type {str(numba_type).partition('#')[0]}")


def _names_with_overloads() -> set[str]:
    """Return the names of the functions and attributes that code outside numba has implemented.

    A body reaches these through a module or an array, as in `np.name(x)`, so it captures nothing.
    """
    return {name for name, template in _templates() if _is_foreign(template)}


def check_operators() -> None:
    """After compiling, raise Uncacheable if the kernel may use an operator with an `@overload`.

    Bytecode does not name its operators. Overloads for a library's own types do no harm, since a
    kernel that has such a type is not cached.
    """
    for name, template in _templates():
        if _is_foreign(template) and getattr(operator, name, None) is template.key:
            for (_, operands, *_), (found, _) in getattr(template, "_impl_cache", {}).items():
                if found and all(type(each).__module__.startswith("numba.") for each in operands):
                    raise _untracked(f"an @overload of operator.{name}")


def _is_foreign(template: Any) -> bool:
    """Whether a typing template comes from code outside numba and kprof."""
    definition = getattr(template, "_overload_func", template)
    if template.__name__.endswith("_CallableTemplate"):  # from `type_callable`
        definition = inspect.getclosurevars(template.generic).nonlocals.get("typing_func", template)
    definition = definition.func if isinstance(definition, functools.partial) else definition
    # The classes that numba generates are in "abc", and its generated functions in no module.
    return str(definition.__module__).partition(".")[0] not in ("numba", "kprof", "abc", "None")


def _templates() -> Iterator[tuple[str, Any]]:
    """Yield each of numba's typing templates that has a name, with that name."""
    context = cpu_target.typing_context
    for numba_type in list(context._globals.values()):
        for template in getattr(numba_type, "templates", ()):
            if name := getattr(getattr(template, "key", None), "__name__", None):
                yield name, template
    for templates in list(context._attributes.values()):
        for template in templates:
            if name := getattr(template, "_attr", None):
                yield name, type(template)


def _untracked(what: str) -> Uncacheable:
    message = f"it uses {what}, and kprof could not tell if that changed"
    return Uncacheable(Miss.UNTRACKED_CODE, message)
