"""Turning the uses of kprof in a function's IR into calls of sites."""

import inspect
from typing import Any

from numba.core import errors, ir, ir_utils
from numba.core.registry import cpu_target

from kprof.core import annotations, foreign
from kprof.core.backend import engine
from kprof.core.notices import notify
from kprof.core.sections import Section
from kprof.core.wrapping import annotated_parts
from kprof.integrations.numba.jit.sites import Action, Site
from kprof.integrations.numba.jit.values import definition_of, erase_unused, is_call, value_of
from kprof.tracefile import layout as fmt

_STATEMENTS: list[tuple[object, Action, int]] = [
    (annotations.push_region, "push", fmt.REGION),
    (annotations.pop_region, "pop", fmt.REGION),
    (annotations.mark, "mark", fmt.INSTANT),
]

_told_of_python_engine = False


def enter(manager: object, handler: int | None) -> None:
    """Stands in the IR for entering a block. `handler` labels the `except` round it, if any."""
    raise AssertionError("a block was left unrewritten")


class Rewriter:
    def __init__(self, func_ir: Any, enabled: bool) -> None:
        self._ir, self._enabled = func_ir, enabled
        self._lookups: list[Any] = []  # of kprof's objects, for which numba has no type
        self._exits: dict[int, Site] = {}  # by the id of the expression that enters the block
        self._handlers: list[tuple[int, Site]] = []

    def is_ours(self, manager: Any) -> bool:
        """Whether a `with` block's manager is a region or a kernel."""
        if is_call(definition := definition_of(self._ir, manager)):
            function = value_of(self._ir, definition.func)
            if function is foreign.waiting or function is foreign.copying:
                advice = "cannot be compiled: put it round the call, in Python"
                raise _error(f"kprof.{function.__name__} {advice}", definition.loc)
            return function is annotations.region or function is annotations.kernel
        return issubclass(type(value_of(self._ir, manager)), annotations.Annotation)

    def is_section(self, manager: Any) -> bool:
        definition = definition_of(self._ir, manager)
        value = value_of(self._ir, definition.func if is_call(definition) else manager)
        return value is Section or type(value) is Section

    def run(self) -> None:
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
        for label, site in self._handlers:  # inner blocks come later, so they end up first
            if block := self._ir.blocks.get(label):
                block.body[:0] = self._emit(block.scope, site, [], block.loc)
        erase_unused(self._ir, filter(None, self._lookups))
        self._ir._definitions = ir_utils.build_definitions(self._ir.blocks)

    def _expand_use(self, scope: Any, statement: Any) -> list[Any] | None:
        call, loc = statement.value, statement.loc
        function = value_of(self._ir, call.func)
        if function is enter:
            site, arguments = self._block_site(call.args[0], loc)
            self._exits[id(call)] = site.end()
            self._handlers.append((value_of(self._ir, call.args[1]), site.end()))
            self._note_lookup(call.func)
            return self._emit(scope, site, arguments, loc, statement.target)
        for known, action, category in _STATEMENTS:
            if function is known:
                name, runtime = self._name(self._bind(known, call).get("name"))
                site = Site(action, category, name, loc.filename, loc.line)
                self._note_lookup(call.func)
                return self._emit(scope, site, [runtime], loc, statement.target)
        if (parts := annotated_parts(function)) and _numba_knows(parts[1]):
            return self._expand_annotated_call(scope, statement, *parts)
        return None

    def _expand_exit(self, scope: Any, statement: Any) -> list[Any] | None:
        began = statement.value.func
        site = self._exits.get(id(definition_of(self._ir, began)))
        return self._emit(scope, site, [began], statement.loc, statement.target) if site else None

    def _expand_annotated_call(
        self, scope: Any, statement: Any, span: Any, target: Any
    ) -> list[Any]:
        """Call the function under the decorator, with the span round the call."""
        call, loc = statement.value, statement.loc
        site = Site("begin", span._category, span._name, span._file, span._line)
        site.dev_id = span._dev_id
        self._note_lookup(call.func)
        inner, began = scope.make_temp(loc), scope.make_temp(loc)
        direct = ir.Expr.call(inner, call.args, call.kws, loc, call.vararg, call.varkwarg)
        # numba sees recursion only through a global, but object mode would look that up by name.
        recursive = getattr(target, "is_compiling", False)
        value = ir.Global(target.__name__, target, loc) if recursive else ir.Const(target, loc)
        return [
            ir.Assign(value, inner, loc),
            *self._emit(scope, site, [None, span._bytes, span._flops], loc, began),
            ir.Assign(direct, statement.target, loc),
            *self._emit(scope, site.end(), [began], loc),
        ]

    def _block_site(self, manager: Any, loc: Any) -> tuple[Site, list[Any]]:
        self._note_lookup(manager)
        if is_call(definition := definition_of(self._ir, manager)):
            function = value_of(self._ir, definition.func)
            given = self._bind(function, definition)
            category = fmt.REGION if function is annotations.region else self._kind(given, loc)
            name, runtime = self._name(given.get("name"))
            arguments = [runtime, given.get("bytes"), given.get("flops")]
            unnamed = "name" not in given
            self._note_lookup(definition.func)
        else:
            made = value_of(self._ir, manager)
            category, name, arguments = made._category, made._name, [None, made._bytes, made._flops]
            unnamed = type(made) is not annotations.Annotation
        if unnamed:
            raise _error('a with block needs a name: write `with kprof.region("name"):`', loc)
        return Site("begin", category, name, loc.filename, loc.line), arguments

    def _kind(self, given: dict[str, Any], loc: Any) -> int:
        kind = value_of(self._ir, given["kind"]) if "kind" in given else "for"
        if not isinstance(kind, str) or kind not in annotations.KERNEL_CATEGORIES:
            raise _error(
                "in compiled code, write kind as a constant: 'for', 'reduce' or 'scan'", loc
            )
        return annotations.KERNEL_CATEGORIES[kind]

    def _name(self, variable: Any) -> tuple[str, Any]:
        """Return a name that is a constant, or else the variable that will hold it."""
        value = "" if variable is None else value_of(self._ir, variable)
        return (value, None) if isinstance(value, str) else ("", variable)

    def _bind(self, function: Any, call: Any) -> dict[str, Any]:
        try:
            if call.vararg or call.varkwarg:
                raise TypeError("write its arguments out, with no * or **")
            return inspect.signature(function).bind(*call.args, **dict(call.kws)).arguments
        except TypeError as error:
            raise _error(f"kprof.{function.__name__}(): {error}", call.loc) from None

    def _emit(
        self, scope: Any, site: Site, arguments: list[Any], loc: Any, result: Any = None
    ) -> list[Any]:
        """Return statements that call a site. An argument is a variable, or a constant."""
        statements = []

        def assign(value: Any, target: Any = None) -> Any:
            statements.append(ir.Assign(value, target or scope.make_temp(loc), loc))
            return statements[-1].target

        if not self._enabled:
            assign(ir.Const(None, loc), result)
            return statements
        _mention_python_engine()
        function = assign(ir.Const(site, loc))
        values = [a if isinstance(a, ir.Var) else assign(ir.Const(a, loc)) for a in arguments]
        assign(ir.Expr.call(function, values, (), loc), result)
        return statements

    def _note_lookup(self, variable: Any) -> None:
        self._lookups.append(definition_of(self._ir, variable))


def _numba_knows(function: Any) -> bool:
    """A plain function that numba does not know may have an `overload` of its decorated form."""
    if not inspect.isfunction(function):
        return True
    return cpu_target.typing_context._lookup_global(function) is not None


def _error(message: str, loc: Any) -> Exception:
    error: Exception = errors.TypingError(message, loc=loc)
    return error


def _mention_python_engine() -> None:
    global _told_of_python_engine
    if engine.NAME == "python" and not _told_of_python_engine:
        _told_of_python_engine = True
        notify("annotations inside compiled code do nothing on the Python engine")
