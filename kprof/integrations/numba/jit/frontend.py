"""Hooks the step in which numba turns bytecode into IR, and rejects what cannot be compiled."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import errors, ir
from numba.core.byteflow import TraceRunner
from numba.core.interpreter import Interpreter
from numba.core.typing.typeof import typeof_impl
from numba.extending import type_callable

from kprof.core import annotations, foreign
from kprof.core.sections import Section
from kprof.core.sinks import pause, resume
from kprof.integrations.numba.jit import (
    cfuncs,
    decorators,
    loop_lifting,
    lowering,
    tolerating_numba_mismatch,
    with_blocks,
    without_kprof,
)
from kprof.integrations.numba.jit.rewrite import Rewriter, enter
from kprof.integrations.patches import Patches

_IN_A_BLOCK = 'use it only as `with kprof.{}("name"):`, or as a decorator'
_BY_NAME = "call it by its name, and do not pass it or choose it at run time"
_IN_OBJMODE = "call it from Python, or in a `with numba.objmode():` block"
_AROUND_THE_CALL = "put it around the call, in Python"
_INSTEAD_OF_SECTION = 'write `with kprof.region("name"):`, or start the Section from Python'
# If one of these is still in the IR after rewriting, the error gives this advice.
_ADVICE: list[tuple[Any, str]] = [
    (annotations.region, _IN_A_BLOCK.format("region")),
    (annotations.kernel, _IN_A_BLOCK.format("kernel")),
    (annotations.push_region, _BY_NAME),
    (annotations.pop_region, _BY_NAME),
    (annotations.mark, _BY_NAME),
    (annotations.fence, _IN_OBJMODE),
    (pause, _IN_OBJMODE),
    (resume, _IN_OBJMODE),
    (foreign.waiting, _AROUND_THE_CALL),
    (foreign.copying, _AROUND_THE_CALL),
    (Section, _INSTEAD_OF_SECTION),
]
_SECTION_ERROR = f"a kprof.Section cannot be used in compiled code: {_INSTEAD_OF_SECTION}"


def install(enabled: bool) -> None:
    """Hook numba's front end. Unless `enabled`, annotations are accepted but compile to nothing."""
    lowering.install()
    cfuncs.install()
    decorators.install()
    loop_lifting.install()
    without_kprof.install()
    setattr(TraceRunner, f"op_{with_blocks.OPNAME}", with_blocks.trace_entry)
    setattr(Interpreter, f"op_{with_blocks.OPNAME}", _interpret_entry)
    Patches().wrap(Interpreter, "interpret", lambda original: _rewriting(original, enabled))
    for function, advice in _ADVICE:
        message = f"kprof.{function.__name__} cannot be compiled here: {advice}"
        type_callable(function)(functools.partial(_failing_typer, message))
    typeof_impl.register(Section)(functools.partial(_raise_typing_error, _SECTION_ERROR))


def _rewriting(interpret: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """Wrap `Interpreter.interpret`, so that the IR that it returns has kprof's calls rewritten."""

    @functools.wraps(interpret)
    def interpret_and_rewrite(interpreter: Any, bytecode: Any, *args: Any, **kwargs: Any) -> Any:
        spans: list[annotations.Annotation] = []
        with tolerating_numba_mismatch():
            bytecode, spans = decorators.unwrap(bytecode)
            if blocks := _find_kprof_blocks(interpret, bytecode):
                bytecode = with_blocks.without_blocks(bytecode, blocks)
                interpreter.kprof_is_section = blocks
        func_ir = interpret(interpreter, bytecode, *args, **kwargs)
        with tolerating_numba_mismatch():
            Rewriter(func_ir, enabled).run(spans)
        return func_ir

    return interpret_and_rewrite


def _find_kprof_blocks(interpret: Callable[[Any, Any], Any], bytecode: Any) -> dict[int, bool]:
    """Return the bytecode offset of each of kprof's `with` blocks, and whether it is a Section's.

    Only the IR shows what a block's context manager is. So this builds a trial IR, in which every
    block is treated as kprof's.
    """
    all_blocks = with_blocks.find_blocks(bytecode)
    if not all_blocks:
        return {}
    trial = Interpreter(bytecode.func_id)
    managers: dict[int, Any] = {}
    trial.kprof_managers = managers
    try:
        func_ir = interpret(trial, with_blocks.without_blocks(bytecode, all_blocks))
    except Exception:  # numba will report the same error when it interprets the function again
        return {}
    rewriter = Rewriter(func_ir, enabled=False)
    return {
        offset: rewriter.is_section(manager)
        for offset, manager in managers.items()
        if rewriter.is_annotation(manager) or rewriter.needs_python(manager)
    }


def _interpret_entry(
    self: Any, instruction: Any, manager: str, exit_function: str, result: str
) -> None:
    """Emit the IR for kprof's instruction: a call of `rewrite.enter`.

    This becomes a method of numba's Interpreter. The strings are the names of IR variables, as
    chosen by `with_blocks.trace_entry`.
    """
    variable = self.get(manager)
    if hasattr(self, "kprof_managers"):  # the trial run in `_find_kprof_blocks`
        self.kprof_managers[instruction.offset] = variable
    function, handler = f"{exit_function}.enter", f"{exit_function}.handler"
    outer = self.bytecode.find_exception_entry(instruction.offset)
    self.store(ir.Const(outer.target if outer else None, self.loc), handler)
    self.store(ir.Global("enter", enter, self.loc), function)
    self.store(
        ir.Expr.call(self.get(function), [variable, self.get(handler)], (), self.loc), exit_function
    )
    # Of kprof's context managers, only a Section gives a value to `with ... as name`: itself.
    is_section = getattr(self, "kprof_is_section", {}).get(instruction.offset)
    self.store(variable if is_section else ir.Const(None, self.loc), result)


def _failing_typer(message: str, context: Any) -> Callable[..., None]:
    """Return a typing function for numba that always fails with `message`."""

    def typer(*args: Any, **kwargs: Any) -> None:
        _raise_typing_error(message)

    return typer


def _raise_typing_error(message: str, *ignored: Any) -> None:
    raise errors.TypingError(message)
