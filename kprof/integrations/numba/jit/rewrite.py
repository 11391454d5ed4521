"""Turning the uses of kprof in a function's IR into calls of sites."""

import inspect
from types import ModuleType
from typing import Any

from numba.core import errors, ir, ir_utils

from kprof.core import annotations
from kprof.core.backend import engine
from kprof.core.notices import notify
from kprof.core.sections import Section
from kprof.core.wrapping import annotated_parts
from kprof.integrations.numba.jit.sites import Action, Site
from kprof.tracefile import layout as fmt

_UNKNOWN = object()
_STATEMENTS: list[tuple[object, Action, int]] = [
    (annotations.push_region, "push", fmt.REGION),
    (annotations.pop_region, "pop", fmt.REGION),
    (annotations.mark, "mark", fmt.INSTANT),
]

_told_of_python_engine = False


def enter(manager: object) -> None:
    """Stands in the IR for entering a block, until `Rewriter` replaces it."""
    raise AssertionError("a block was left unrewritten")


class Rewriter:
    def __init__(self, func_ir: Any, enabled: bool) -> None:
        self._ir, self._enabled = func_ir, enabled
        self._erased: list[Any] = []  # expressions that only kprof's statements needed
        self._exits: dict[int, Site] = {}  # by the id of the expression that enters the block

    def is_ours(self, manager: Any) -> bool:
        """Whether a `with` block's manager is a region or a kernel."""
        definition = self._definition(manager)
        if _is_call(definition):
            function = self._value(definition.func)
            return function is annotations.region or function is annotations.kernel
        return isinstance(self._value(manager), annotations.Annotation)

    def is_section(self, manager: Any) -> bool:
        definition = self._definition(manager)
        value = self._value(definition.func if _is_call(definition) else manager)
        return value is Section or isinstance(value, Section)

    def run(self) -> None:
        blocks = list(self._ir.blocks.values())
        replaced: dict[int, list[Any]] = {}
        for expand in (self._expand_use, self._expand_exit):
            for block in blocks:
                for statement in block.body:
                    is_call = isinstance(statement, ir.Assign) and _is_call(statement.value)
                    if is_call and (new := expand(block.scope, statement)) is not None:
                        replaced[id(statement)] = new
        if not replaced:
            return
        erased = set(map(id, self._erased))
        for block in blocks:
            block.body = [new for old in block.body for new in replaced.get(id(old), [old])]
            for statement in block.find_insts(ir.Assign):
                if id(statement.value) in erased:
                    statement.value = ir.Const(None, statement.loc)
        self._ir._definitions = ir_utils.build_definitions(self._ir.blocks)

    def _expand_use(self, scope: Any, statement: Any) -> list[Any] | None:
        call, loc = statement.value, statement.loc
        function = self._value(call.func)
        if function is enter:
            site, arguments = self._block_site(call.args[0], loc)
            self._exits[id(call)] = site.end()
            self._erase(call.func)
            return [*self._emit(scope, site, arguments, loc), _none(statement)]
        for known, action, category in _STATEMENTS:
            if function is known:
                name, runtime = self._name(self._bind(known, call).get("name"))
                site = Site(action, category, name, loc.filename, loc.line)
                self._erase(call.func)
                return [*self._emit(scope, site, [runtime], loc), _none(statement)]
        if parts := annotated_parts(function):
            return self._expand_annotated_call(scope, statement, *parts)
        return None

    def _expand_exit(self, scope: Any, statement: Any) -> list[Any] | None:
        site = self._exits.get(id(self._definition(statement.value.func)))
        return [*self._emit(scope, site, [], statement.loc), _none(statement)] if site else None

    def _expand_annotated_call(
        self, scope: Any, statement: Any, span: Any, target: Any
    ) -> list[Any]:
        """Call the function under the decorator, with the span round the call."""
        call, loc = statement.value, statement.loc
        site = Site("begin", span._category, span._name, span._file, span._line)
        site.dev_id = span._dev_id
        self._erase(call.func)
        inner = scope.make_temp(loc)
        direct = ir.Expr.call(inner, call.args, call.kws, loc, call.vararg, call.varkwarg)
        # numba sees recursion only through a global, but object mode would look that up by name.
        recursive = getattr(target, "is_compiling", False)
        value = ir.Global(target.__name__, target, loc) if recursive else ir.Const(target, loc)
        return [
            ir.Assign(value, inner, loc),
            *self._emit(scope, site, [None, span._bytes, span._flops], loc),
            ir.Assign(direct, statement.target, loc),
            *self._emit(scope, site.end(), [], loc),
        ]

    def _block_site(self, manager: Any, loc: Any) -> tuple[Site, list[Any]]:
        definition = self._definition(manager)
        if _is_call(definition):
            function = self._value(definition.func)
            given = self._bind(function, definition)
            category = fmt.REGION if function is annotations.region else self._kind(given, loc)
            name, runtime = self._name(given.get("name"))
            unnamed, arguments = (
                "name" not in given,
                [runtime, given.get("bytes"), given.get("flops")],
            )
            self._erased.append(definition)
            self._erase(definition.func)
        else:
            made = self._value(manager)
            category, name, arguments = made._category, made._name, [None, made._bytes, made._flops]
            unnamed = type(made) is not annotations.Annotation
            self._erase(manager)
        if unnamed:
            raise _error('a with block needs a name: write `with kprof.region("name"):`', loc)
        return Site("begin", category, name, loc.filename, loc.line), arguments

    def _kind(self, given: dict[str, Any], loc: Any) -> int:
        kind = self._value(given["kind"]) if "kind" in given else "for"
        if not isinstance(kind, str) or kind not in annotations.KERNEL_CATEGORIES:
            raise _error(
                "in compiled code, write kind as a constant: 'for', 'reduce' or 'scan'", loc
            )
        return annotations.KERNEL_CATEGORIES[kind]

    def _name(self, variable: Any) -> tuple[str, Any]:
        """Return a name that is a constant, or else the variable that will hold it."""
        value = "" if variable is None else self._value(variable)
        return (value, None) if isinstance(value, str) else ("", variable)

    def _bind(self, function: Any, call: Any) -> dict[str, Any]:
        try:
            if call.vararg or call.varkwarg:
                raise TypeError("write its arguments out, with no * or **")
            return inspect.signature(function).bind(*call.args, **dict(call.kws)).arguments
        except TypeError as error:
            raise _error(f"kprof.{function.__name__}(): {error}", call.loc) from None

    def _emit(self, scope: Any, site: Site, arguments: list[Any], loc: Any) -> list[Any]:
        """Return statements that call a site. An argument is a variable, or a constant."""
        if not self._enabled:
            return []
        _mention_python_engine()
        statements = []

        def variable(value: Any) -> Any:
            statements.append(ir.Assign(value, scope.make_temp(loc), loc))
            return statements[-1].target

        function = variable(ir.Const(site, loc))
        values = [a if isinstance(a, ir.Var) else variable(ir.Const(a, loc)) for a in arguments]
        variable(ir.Expr.call(function, values, (), loc))
        return statements

    def _erase(self, variable: Any) -> None:
        """Note that a lookup of one of kprof's objects is to go: numba has no type for them."""
        self._erased.append(self._definition(variable))

    def _definition(self, variable: Any) -> Any:
        """Return the one expression that a variable can hold, through any copies, or None."""
        found, names, seen = {}, [variable.name], {variable.name}
        while names:
            for value in self._ir._definitions.get(names.pop(), ()):
                if not isinstance(value, ir.Var):
                    found[id(value)] = value
                elif value.name not in seen:
                    seen.add(value.name)
                    names.append(value.name)
        return found.popitem()[1] if len(found) == 1 else None

    def _value(self, variable: Any, depth: int = 0) -> Any:
        """Return a constant, a global, or a member of a module, without running any code."""
        definition = self._definition(variable)
        if isinstance(definition, ir.Const | ir.Global | ir.FreeVar):
            return definition.value
        if isinstance(definition, ir.Expr) and definition.op == "getattr" and depth < 8:
            owner = self._value(definition.value, depth + 1)
            if type(owner) is ModuleType:
                return vars(owner).get(definition.attr, _UNKNOWN)
        return _UNKNOWN


def _is_call(value: Any) -> bool:
    return isinstance(value, ir.Expr) and value.op == "call"


def _none(statement: Any) -> Any:
    return ir.Assign(ir.Const(None, statement.loc), statement.target, statement.loc)


def _error(message: str, loc: Any) -> Exception:
    error: Exception = errors.TypingError(message, loc=loc)
    return error


def _mention_python_engine() -> None:
    global _told_of_python_engine
    if engine.NAME == "python" and not _told_of_python_engine:
        _told_of_python_engine = True
        notify("annotations inside compiled code do nothing on the Python engine")
