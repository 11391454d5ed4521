"""The hook between numba's bytecode and its IR, and the errors for what cannot be compiled."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import errors, ir
from numba.core.byteflow import TraceRunner
from numba.core.interpreter import Interpreter
from numba.core.typing.typeof import typeof_impl
from numba.extending import type_callable

from kprof.core import annotations, wrapping
from kprof.core.sections import Section
from kprof.core.sinks import pause, resume
from kprof.integrations.numba.jit import blocks, lowering
from kprof.integrations.numba.jit.rewrite import Rewriter, enter
from kprof.integrations.patches import Patches

_IN_A_BLOCK = 'use it only as `with kprof.{}("name"):`, or as a decorator above @njit'
_BY_NAME = "call it by its name, and do not pass it or choose it at run time"
_IN_OBJMODE = "call it from Python, or in a `with numba.objmode():` block"
_ADVICE: list[tuple[Any, str]] = [
    (annotations.region, _IN_A_BLOCK.format("region")),
    (annotations.kernel, _IN_A_BLOCK.format("kernel")),
    (annotations.push_region, _BY_NAME),
    (annotations.pop_region, _BY_NAME),
    (annotations.mark, _BY_NAME),
    (annotations.fence, _IN_OBJMODE),
    (pause, _IN_OBJMODE),
    (resume, _IN_OBJMODE),
    (Section, 'write `with kprof.region("name"):`, or start the Section from Python'),
]
_NO_SECTIONS = f"a kprof.Section cannot be used in compiled code: {_ADVICE[-1][1]}"


def install(enabled: bool) -> None:
    lowering.install()
    setattr(TraceRunner, f"op_{blocks.OPNAME}", blocks.trace_entry)
    setattr(Interpreter, f"op_{blocks.OPNAME}", _interpret_entry)
    Patches().wrap(Interpreter, "interpret", lambda original: _rewriting(original, enabled))
    for function, advice in _ADVICE:
        message = f"kprof.{function.__name__} cannot be compiled here: {advice}"
        type_callable(function)(functools.partial(_refuser, message))
    typeof_impl.register(Section)(functools.partial(_refuse, _NO_SECTIONS))


def _rewriting(interpret: Callable[[Any, Any], Any], enabled: bool) -> Callable[[Any, Any], Any]:
    @functools.wraps(interpret)
    def interpret_and_rewrite(interpreter: Any, bytecode: Any) -> Any:
        code = bytecode.func_id.code
        if (code.co_filename, code.co_name) == (wrapping.__file__, "annotated"):
            raise errors.TypingError(
                f"{bytecode.func_id.func_qualname} has a kprof decorator below numba's. Swap them: "
                "put @kprof.region or @kprof.kernel first, above @njit. If that cannot be done, "
                'as in a jitclass, write `with kprof.region("name"):` in its body'
            )
        if ours := _our_blocks(interpret, bytecode):
            bytecode = blocks.without_blocks(bytecode, ours)
        func_ir = interpret(interpreter, bytecode)
        Rewriter(func_ir, enabled).run()
        return func_ir

    return interpret_and_rewrite


def _our_blocks(interpret: Callable[[Any, Any], Any], bytecode: Any) -> list[int]:
    """Return the offsets of kprof's `with` blocks. Only the IR tells, so this is a trial run."""
    found = blocks.find_blocks(bytecode)
    if not found:
        return []
    trial = Interpreter(bytecode.func_id)
    managers: dict[int, Any] = {}
    trial.kprof_managers = managers
    try:
        func_ir = interpret(trial, blocks.without_blocks(bytecode, found))
    except Exception:  # the real run will say what is wrong with the function
        return []
    rewriter = Rewriter(func_ir, enabled=False)
    for manager in managers.values():
        if rewriter.is_section(manager):
            raise errors.TypingError(_NO_SECTIONS, loc=manager.loc)
    return [offset for offset, manager in managers.items() if rewriter.is_ours(manager)]


def _interpret_entry(self: Any, instruction: Any, manager: str, leave: str, result: str) -> None:
    getattr(self, "kprof_managers", {})[instruction.offset] = variable = self.get(manager)
    function, handler = f"{leave}.enter", f"{leave}.handler"
    outer = self.bytecode.find_exception_entry(instruction.offset)
    self.store(ir.Const(outer and outer.target, self.loc), handler)
    self.store(ir.Global("enter", enter, self.loc), function)
    self.store(ir.Expr.call(self.get(function), [variable, self.get(handler)], (), self.loc), leave)
    self.store(ir.Const(None, self.loc), result)


def _refuser(message: str, context: Any) -> Callable[..., None]:
    def typer(name: Any = None, kind: Any = None, bytes: Any = None, flops: Any = None) -> None:
        _refuse(message)

    return typer


def _refuse(message: str, *ignored: Any) -> None:
    raise errors.TypingError(message)
