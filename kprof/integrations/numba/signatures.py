"""Numbers the signatures of numba's functions, so that a call's end can say which one ran.

Signatures are numbered from 0 for each name in each process. numba's dispatcher chooses one as it
always does. For any but number 0, the entry point that it then calls is a stand-in, which notes the
number and calls the real one. So a function with one signature is left exactly as it is.
"""

import functools
import inspect
import json
import operator
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from numba.core import types
from numba.core.registry import CPUDispatcher

from kprof.common.compilations import SignatureRecord
from kprof.core.backend import engine
from kprof.core.naming import default_name
from kprof.integrations import has_gil
from kprof.integrations.numba.identity import Identity, identify, jitted_functions
from kprof.tracefile import layout as fmt

_MAX_TYPE_LENGTH = 200
_ADDRESS = re.compile(r"#[0-9a-f]{6,}| at 0x[0-9a-f]+")  # which would differ between processes
_STAND_INS = "_kprof_entry_points"  # a dispatcher's attribute: it does not own its entry points

# For each name, the number of each signature by its types.
_numbers: dict[str, dict[str, int]] = {}
#: For the library of machine code of each signature, its number and its function's name.
by_library: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()


def type_texts(argument_types: Iterable[Any], function: Any = None) -> list[str]:
    """Return the names of a signature's types, with those of `function`'s `*args` one by one."""
    each_type = list(argument_types)
    is_variadic = function is not None and function.__code__.co_flags & inspect.CO_VARARGS
    if is_variadic and each_type and isinstance(each_type[-1], types.BaseTuple):
        each_type[-1:] = each_type[-1]
    return list(map(_type_text, each_type))


def _type_text(numba_type: Any) -> str:
    """Return numba's name for a type, in a form that is the same in every process."""
    if isinstance(numba_type, types.Dispatcher):
        return f"function {default_name(numba_type.dispatcher.py_func)}"
    text = _ADDRESS.sub("", str(numba_type))
    return text if len(text) <= _MAX_TYPE_LENGTH else f"{text[:_MAX_TYPE_LENGTH]}...{len(text)}"


def add(identity: Identity, texts: Iterable[str], owner: Any = None, result: Any = None) -> int:
    """Write a signature to the trace, and return its number.

    `owner` is numba's object, and `result` its CompileResult for the signature, if there is one.
    """
    text = ", ".join(texts)
    numbers = _numbers.setdefault(identity.name, {})
    number = numbers.setdefault(text, len(numbers))
    is_numbered = result is not None and _can_number_calls(owner, identity)
    if is_numbered and number:
        stand_ins = vars(owner).setdefault(_STAND_INS, {})
        if result.entry_point not in stand_ins:
            capped = min(number, fmt.MAX_SIGNATURE)
            if stand_in := engine.numbered_entry_point(result.entry_point, id(owner), capped):
                stand_ins[result.entry_point] = stand_in
        is_numbered = result.entry_point in stand_ins
    if result is not None:
        by_library[result.library] = number, identity.name
    record = SignatureRecord(identity.file, identity.line, text, is_numbered)
    key = f"{fmt.SIGNATURE_KEY_PREFIX}{number}:{identity.name}"
    engine.write_meta(key, json.dumps(record._asdict()))
    return number


def _can_number_calls(owner: Any, identity: Identity) -> bool:
    """Whether each span of the function is a call through its dispatcher."""
    return (
        engine.NAME == "c"
        and isinstance(owner, CPUDispatcher)
        and not identity.annotated
        and not inspect.isgeneratorfunction(owner.py_func)
    )


def entry_point_to_call(dispatcher: Any, entry_point: Any) -> Any:
    """Return the stand-in for one of a dispatcher's entry points, or else the entry point."""
    return vars(dispatcher).get(_STAND_INS, {}).get(entry_point, entry_point)


def inserting_stand_ins(insert: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a dispatcher's `_insert`, which adds an entry point to those that it chooses from."""

    @functools.wraps(insert)
    def insert_stand_in(dispatcher: Any, codes: Any, entry_point: Any, *rest: Any) -> Any:
        return insert(dispatcher, codes, entry_point_to_call(dispatcher, entry_point), *rest)

    return insert_stand_in


def write_existing() -> None:
    """Write the signatures that were compiled before a recording began, and number their calls."""
    for dispatcher in jitted_functions():
        results = list(dispatcher.overloads.values())
        if not results or (identity := identify(dispatcher)).internal:
            continue
        stand_in_count = len(vars(dispatcher).get(_STAND_INS, ()))
        for result in results:
            texts = type_texts(result.signature.args, dispatcher.py_func)
            # Entry points can be replaced only while no other thread is able to call the function.
            add(identity, texts, dispatcher if has_gil() else None, result)
        if len(vars(dispatcher).get(_STAND_INS, ())) > stand_in_count:
            _insert_again(dispatcher)


def _insert_again(dispatcher: Any) -> None:
    """Replace the entry points that a dispatcher chooses from, keeping their order."""
    # If numba has no `_clear`, `object` gives an AttributeError, which is reported as a mismatch.
    base = next((cls for cls in type(dispatcher).__mro__ if "_clear" in vars(cls)), object)
    steps = [functools.partial(base._clear, dispatcher)]  # type: ignore[attr-defined]
    results = list(dispatcher.overloads.values())
    for result in results:
        codes = [each._code for each in result.signature.args]
        entry_point = entry_point_to_call(dispatcher, result.entry_point)
        insert = base._insert  # type: ignore[attr-defined]
        steps.append(functools.partial(insert, dispatcher, codes, entry_point, result.objectmode))
    list(map(operator.call, steps))  # this runs no bytecode, so no other thread runs in between
