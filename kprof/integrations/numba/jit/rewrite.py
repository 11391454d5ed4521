"""Replaces each use of kprof in a function's IR by a call of a `Site`."""

import inspect
from typing import Any

from numba.core import errors, ir, ir_utils
from numba.core.registry import cpu_target

from kprof.core import annotations, foreign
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
_NEEDS_PYTHON = "this `with` block of kprof's cannot be compiled: put it around the call, in Python"
_REWRITTEN = "_kprof_rewritten"  # an attribute of a function's IR


def enter(manager: object, handler: int | None) -> None:
    """The placeholder in the IR for entering a `with` block, until `Rewriter` replaces it.

    `handler` is the label of the `except` block around the `with` block, or None.
    """
    raise AssertionError("a block was left unrewritten")


def was_rewritten(func_ir: Any) -> bool:
    """Whether a function's IR had any annotation."""
    return hasattr(func_ir, _REWRITTEN)


def site_for(span: Any) -> Site:
    """Return a site that begins a decorated function's `span`."""
    site = Site("begin", span._category, span._name, span._file, span._line)
    site.dev_id = span._dev_id
    return site


class Rewriter:
    """Rewrites one function's IR in place. Unless `enabled`, it only removes the annotations."""

    def __init__(self, func_ir: Any, enabled: bool) -> None:
        self._ir, self._enabled = func_ir, enabled
        # The expressions that load kprof's objects. numba has no type for those, so they are erased
        # once nothing uses them.
        self._lookups: list[Any] = []
        # The site that ends each block and the variable with its begin's result, by the id of the
        # expression that enters the block.
        self._exits: dict[int, tuple[Site, Any]] = {}
        # The label of the `except` block around each `with` block, and the site that ends it.
        self._handlers: list[tuple[int, Site]] = []

    def is_annotation(self, manager: Any) -> bool:
        """Whether the IR variable `manager` holds a `kprof.region` or a `kprof.kernel`."""
        if is_call(definition := definition_of(self._ir, manager)):
            function = value_of(self._ir, definition.func)
            return function is annotations.region or function is annotations.kernel
        return issubclass(type(value_of(self._ir, manager)), annotations.Annotation)

    def is_section(self, manager: Any) -> bool:
        """Whether the IR variable `manager` holds a `kprof.Section`."""
        definition = definition_of(self._ir, manager)
        value = value_of(self._ir, definition.func if is_call(definition) else manager)
        return value is Section or type(value) is Section

    def needs_python(self, manager: Any) -> bool:
        """Whether `manager` is one of kprof's context managers that only object mode can enter."""
        definition = definition_of(self._ir, manager)
        function = value_of(self._ir, definition.func) if is_call(definition) else None
        is_foreign = function is foreign.waiting or function is foreign.copying
        return is_foreign or self.is_section(manager)

    def run(self, spans: list[Any]) -> None:
        """Rewrite the function. IR that does not use kprof is left untouched.

        `spans` are those of kprof decorators below numba's, to put around the function's body.
        """
        blocks = [block for _, block in sorted(self._ir.blocks.items())]
        replaced: dict[int, list[Any]] = {}
        for expand in (self._expand_use, self._expand_exit):
            for block in blocks:
                for statement in block.find_insts(ir.Assign):
                    if is_call(statement.value) and (new := expand(block.scope, statement)):
                        replaced[id(statement)] = new
        if not replaced and not spans:
            return
        setattr(self._ir, _REWRITTEN, True)
        for block in blocks:
            block.body = [new for old in block.body for new in replaced.get(id(old), [old])]
        for span in reversed(spans):
            self._wrap_body(blocks, span)
        # An exception skips a block's exit, so its handler ends the span. Inner blocks are later in
        # this list, so their ends are inserted ahead of the outer ones.
        for label, site in self._handlers:
            if block := self._ir.blocks.get(label):
                block.body[:0] = self._emit(block.scope, site, [], block.loc)
        erase_unused(self._ir, filter(None, self._lookups))
        self._ir._definitions = ir_utils.build_definitions(self._ir.blocks)

    def _wrap_body(self, blocks: list[Any], span: Any) -> None:
        """Begin `span` after the function has taken its arguments, and end it at each return."""
        first, site = blocks[0], site_for(span)
        site.dev_id = None  # it depends on numba's options, which the decorator did not see
        begin_result = first.scope.make_temp(first.loc)
        start = self._ir.arg_count  # the block starts with an assignment for each argument
        amounts = [None, span._bytes, span._flops]
        first.body[start:start] = self._emit(first.scope, site, amounts, first.loc, begin_result)
        for block in blocks:
            if isinstance(block.terminator, ir.Return):
                # numba expects the statement before a return to be the cast of its value.
                loc = block.terminator.loc
                block.body[-2:-2] = self._emit(block.scope, site.end(), [begin_result], loc)

    def _expand_use(self, scope: Any, statement: Any) -> list[Any] | None:
        """Return the statements that replace a call, or None if the call does not involve kprof."""
        call, loc = statement.value, statement.loc
        function = value_of(self._ir, call.func)
        if function is enter:
            site, arguments = self._block_site(call.args[0], loc)
            # The statement's own target is on Python's stack, which is copied into every loop. In
            # object mode, an open span there would stop numba from compiling the loop.
            begin_result = scope.make_temp(loc)
            self._exits[id(call)] = site.end(), begin_result
            self._handlers.append((value_of(self._ir, call.args[1]), site.end()))
            self._erase_later(call.func)
            begin = self._emit(scope, site, arguments, loc, begin_result)
            return [*begin, ir.Assign(ir.Const(None, loc), statement.target, loc)]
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
        entry = id(definition_of(self._ir, statement.value.func))
        if entry not in self._exits:
            return None
        site, begin_result = self._exits[entry]
        return self._emit(scope, site, [begin_result], statement.loc, statement.target)

    def _expand_annotated_call(
        self, scope: Any, statement: Any, span: Any, target: Any
    ) -> list[Any]:
        """Return statements that call `target`, a decorated function, inside its `span`."""
        call, loc = statement.value, statement.loc
        site = site_for(span)
        self._erase_later(call.func)
        inner, begin_result = scope.make_temp(loc), scope.make_temp(loc)
        direct = ir.Expr.call(inner, call.args, call.kws, loc, call.vararg, call.varkwarg)
        arguments = [None, span._bytes, span._flops]
        if isinstance(lookup := definition_of(self._ir, call.func), ir.Global):
            value, site.wraps_call = ir.Global(lookup.name, target, loc), True
        elif getattr(target, "is_compiling", False):
            value = ir.Global(target.__name__, target, loc)  # numba needs one to detect recursion
        else:
            value = ir.Const(target, loc)
            arguments.append(inner)
        return [
            ir.Assign(value, inner, loc),
            *self._emit(scope, site, arguments, loc, begin_result),
            ir.Assign(direct, statement.target, loc),
            *self._emit(scope, site.end(), [begin_result], loc),
        ]

    def _block_site(self, manager: Any, loc: Any) -> tuple[Site, list[Any]]:
        """Return the site that begins a `with` block, and its name, bytes and flops arguments."""
        if self.needs_python(manager):
            return Site("enter", 0, _NEEDS_PYTHON, loc.filename, loc.line), [manager]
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
            unnamed = isinstance(annotation, annotations._Unnamed)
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
