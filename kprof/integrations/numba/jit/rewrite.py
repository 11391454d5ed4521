"""Replaces each use of kprof in a function's IR by a call of a `Site`."""

import inspect
from typing import Any

from numba.core import errors, ir, ir_utils
from numba.core.registry import cpu_target

from kprof.common.console import notify
from kprof.core import annotations, foreign
from kprof.core.backend import engine
from kprof.core.sections import Section
from kprof.core.wrapping import annotated_parts
from kprof.integrations.numba.jit.ir_values import definition_of, erase_unused, is_call, value_of
from kprof.integrations.numba.jit.sites import Action, Site
from kprof.tracefile import layout as fmt

_CALL_ANNOTATIONS: list[tuple[object, Action, int]] = [
    (annotations.push_region, "push", fmt.REGION),
    (annotations.pop_region, "pop", fmt.REGION),
    (annotations.mark, "mark", fmt.INSTANT),
]

_warned_of_python_engine = False


def enter(manager: object, handler: int | None) -> None:
    """The placeholder in the IR for entering a `with` block, until `Rewriter` replaces it.

    `handler` is the label of the `except` block around the `with` block, or None.
    """
    raise AssertionError("a block was left unrewritten")


class Rewriter:
    """Rewrites one function's IR in place. Unless `enabled`, it only removes the annotations."""

    def __init__(self, func_ir: Any, enabled: bool) -> None:
        self._ir, self._enabled = func_ir, enabled
        # The expressions that load kprof's objects. numba has no type for those, so they are erased
        # once nothing uses them.
        self._lookups: list[Any] = []
        # The site that ends each block, by the id of the expression that enters the block.
        self._exits: dict[int, Site] = {}
        # The label of the `except` block around each `with` block, and the site that ends it.
        self._handlers: list[tuple[int, Site]] = []

    def is_annotation(self, manager: Any) -> bool:
        """Whether the IR variable `manager` holds a `kprof.region` or a `kprof.kernel`."""
        if is_call(definition := definition_of(self._ir, manager)):
            function = value_of(self._ir, definition.func)
            if function is foreign.waiting or function is foreign.copying:
                advice = "cannot be compiled: put it around the call, in Python"
                raise _error(f"kprof.{function.__name__} {advice}", definition.loc)
            return function is annotations.region or function is annotations.kernel
        return issubclass(type(value_of(self._ir, manager)), annotations.Annotation)

    def is_section(self, manager: Any) -> bool:
        """Whether the IR variable `manager` holds a `kprof.Section`."""
        definition = definition_of(self._ir, manager)
        value = value_of(self._ir, definition.func if is_call(definition) else manager)
        return value is Section or type(value) is Section

    def run(self) -> None:
        """Rewrite the function. IR that does not use kprof is left untouched."""
        blocks = [block for _, block in sorted(self._ir.blocks.items())]
        replaced: dict[int, list[Any]] = {}
        for expand in (self._expand_use, self._expand_exit):
            for block in blocks:
                for statement in block.find_insts(ir.Assign):
                    if is_call(statement.value) and (new := expand(block.scope, statement)):
                        replaced[id(statement)] = new
        if not replaced:
            return
        for block in blocks:
            block.body = [new for old in block.body for new in replaced.get(id(old), [old])]
        # An exception skips a block's exit, so its handler ends the span. Inner blocks are later in
        # this list, so their ends are inserted ahead of the outer ones.
        for label, site in self._handlers:
            if block := self._ir.blocks.get(label):
                block.body[:0] = self._emit(block.scope, site, [], block.loc)
        erase_unused(self._ir, filter(None, self._lookups))
        self._ir._definitions = ir_utils.build_definitions(self._ir.blocks)

    def _expand_use(self, scope: Any, statement: Any) -> list[Any] | None:
        """Return the statements that replace a call, or None if the call does not involve kprof."""
        call, loc = statement.value, statement.loc
        function = value_of(self._ir, call.func)
        if function is enter:
            site, arguments = self._block_site(call.args[0], loc)
            self._exits[id(call)] = site.end()
            self._handlers.append((value_of(self._ir, call.args[1]), site.end()))
            self._erase_later(call.func)
            return self._emit(scope, site, arguments, loc, statement.target)
        for annotation_function, action, category in _CALL_ANNOTATIONS:
            if function is annotation_function:
                name, name_variable = self._name(self._bind(annotation_function, call).get("name"))
                site = Site(action, category, name, loc.filename, loc.line)
                self._erase_later(call.func)
                return self._emit(scope, site, [name_variable], loc, statement.target)
        if (span_and_target := annotated_parts(function)) and _numba_can_call(span_and_target[1]):
            return self._expand_annotated_call(scope, statement, *span_and_target)
        return None

    def _expand_exit(self, scope: Any, statement: Any) -> list[Any] | None:
        """Return the statements that replace the `__exit__` call of a kprof block, or None."""
        begin_result = statement.value.func
        site = self._exits.get(id(definition_of(self._ir, begin_result)))
        return (
            self._emit(scope, site, [begin_result], statement.loc, statement.target)
            if site
            else None
        )

    def _expand_annotated_call(
        self, scope: Any, statement: Any, span: Any, target: Any
    ) -> list[Any]:
        """Return statements that call `target`, a decorated function, inside its `span`."""
        call, loc = statement.value, statement.loc
        site = Site("begin", span._category, span._name, span._file, span._line)
        site.dev_id = span._dev_id
        self._erase_later(call.func)
        inner, begin_result = scope.make_temp(loc), scope.make_temp(loc)
        direct = ir.Expr.call(inner, call.args, call.kws, loc, call.vararg, call.varkwarg)
        # numba detects recursion only through a global. Other calls use a constant, because object
        # mode would look a global up by name, and get the decorated function.
        recursive = getattr(target, "is_compiling", False)
        value = ir.Global(target.__name__, target, loc) if recursive else ir.Const(target, loc)
        return [
            ir.Assign(value, inner, loc),
            *self._emit(scope, site, [None, span._bytes, span._flops], loc, begin_result),
            ir.Assign(direct, statement.target, loc),
            *self._emit(scope, site.end(), [begin_result], loc),
        ]

    def _block_site(self, manager: Any, loc: Any) -> tuple[Site, list[Any]]:
        """Return the site that begins a `with` block, and its name, bytes and flops arguments."""
        self._erase_later(manager)
        if is_call(definition := definition_of(self._ir, manager)):
            function = value_of(self._ir, definition.func)
            bound_args = self._bind(function, definition)
            category = (
                fmt.REGION
                if function is annotations.region
                else self._kernel_category(bound_args, loc)
            )
            name, name_variable = self._name(bound_args.get("name"))
            arguments = [name_variable, bound_args.get("bytes"), bound_args.get("flops")]
            unnamed = "name" not in bound_args
            self._erase_later(definition.func)
        else:
            annotation = value_of(self._ir, manager)
            category, name, arguments = (
                annotation._category,
                annotation._name,
                [None, annotation._bytes, annotation._flops],
            )
            unnamed = type(annotation) is not annotations.Annotation
        if unnamed:
            raise _error('a with block needs a name: write `with kprof.region("name"):`', loc)
        return Site("begin", category, name, loc.filename, loc.line), arguments

    def _kernel_category(self, bound_args: dict[str, Any], loc: Any) -> int:
        """Return the category that a kernel's `kind` argument selects."""
        kind = value_of(self._ir, bound_args["kind"]) if "kind" in bound_args else "for"
        if not isinstance(kind, str) or kind not in annotations.KERNEL_CATEGORIES:
            raise _error(
                "in compiled code, write kind as a constant: 'for', 'reduce' or 'scan'", loc
            )
        return annotations.KERNEL_CATEGORIES[kind]

    def _name(self, variable: Any) -> tuple[str, Any]:
        """Return `(name, None)` for a constant name, or `("", variable)` for any other."""
        value = "" if variable is None else value_of(self._ir, variable)
        return (value, None) if isinstance(value, str) else ("", variable)

    def _bind(self, function: Any, call: Any) -> dict[str, Any]:
        """Return the IR variables that `call` passes to `function`, by parameter name."""
        try:
            if call.vararg or call.varkwarg:
                raise TypeError("write its arguments out, with no * or **")
            return inspect.signature(function).bind(*call.args, **dict(call.kws)).arguments
        except TypeError as error:
            raise _error(f"kprof.{function.__name__}(): {error}", call.loc) from None

    def _emit(
        self, scope: Any, site: Site, arguments: list[Any], loc: Any, result: Any = None
    ) -> list[Any]:
        """Return statements that call `site`, and assign its result to the variable `result`.

        Each of `arguments` is an IR variable or a constant.
        """
        statements = []

        def assign(value: Any, target: Any = None) -> Any:
            statements.append(ir.Assign(value, target or scope.make_temp(loc), loc))
            return statements[-1].target

        if not self._enabled:
            assign(ir.Const(None, loc), result)
            return statements
        _warn_if_python_engine()
        function = assign(ir.Const(site, loc))
        values = [a if isinstance(a, ir.Var) else assign(ir.Const(a, loc)) for a in arguments]
        assign(ir.Expr.call(function, values, (), loc), result)
        return statements

    def _erase_later(self, variable: Any) -> None:
        self._lookups.append(definition_of(self._ir, variable))


def _numba_can_call(function: Any) -> bool:
    """Whether numba can compile a call of `function` without its kprof decorator.

    If not, the call is left alone, because the decorated function may have an `overload`.
    """
    if not inspect.isfunction(function):
        return True
    return cpu_target.typing_context._lookup_global(function) is not None


def _error(message: str, loc: Any) -> Exception:
    error: Exception = errors.TypingError(message, loc=loc)
    return error


def _warn_if_python_engine() -> None:
    """Tell the user, once, if compiled annotations cannot work on this engine."""
    global _warned_of_python_engine
    if engine.NAME == "python" and not _warned_of_python_engine:
        _warned_of_python_engine = True
        notify("annotations inside compiled code do nothing on the Python engine")
