"""The machine code for a site: a test of one flag, then a call into libkprof."""

import struct
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models, register_default
from numba.core.imputils import lower_builtin, lower_constant

from kprof.common.devices import SERIAL, THREADS
from kprof.integrations.numba import jit
from kprof.integrations.numba.jit.sites import Site, SiteType
from kprof.tracefile import layout as fmt
from kprof.tracefile.packing import encode

_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()


def install() -> None:
    register_default(SiteType)(models.OpaqueModel)
    lower_constant(SiteType)(lambda context, builder, kind, site: context.get_dummy_value())
    lower_builtin(Site, SiteType, types.VarArg(types.Any))(_lower)


def _lower(context: Any, builder: Any, sig: Any, args: list[Any]) -> Any:
    site: Site = sig.args[0].site
    if context.aot_mode:  # a module from numba.pycc must load without kprof
        return context.get_dummy_value()
    # This is cached with the code, so that without kprof it gives an ImportError, and no crash.
    constants = context.environment.consts
    if not any(constant is jit.init for constant in constants):
        constants.append(jit.init)
    tokens = _Tokens.of(builder)
    if site.begin is not None:
        builder.call(_closer(builder.module, "end"), [tokens.slot(site.begin.serial)])
        return context.get_dummy_value()

    given = list(zip(sig.args[1:], args[1:], strict=True))
    # Pushes and pops are counted even while nothing watches, in case a recording starts between.
    flag = "enabled" if site.action in ("push", "pop") else "watchers"
    with builder.if_then(_is_set(builder, flag), likely=False):
        values = [_site_data(context, builder, site), *_name(context, builder, *given[0])]
        if site.action == "begin":
            slot = tokens.slot(site.serial)
            values += [
                _I64(-1) if kind == types.none else context.cast(builder, value, kind, types.int64)
                for kind, value in given[1:]
            ]
            builder.store(_call(builder, "begin", _I64, values), slot)
        elif site.action == "push":
            token, slot = _call(builder, "push", _I64, values), tokens.slot(None)
            first = builder.load(slot)
            builder.store(builder.select(cgutils.is_null(builder, first), token, first), slot)
        else:
            _call(builder, site.action, _VOID, values)
    return context.get_dummy_value()


class _Tokens:
    """The stack slots in which one function keeps its open spans.

    Compiled code has no `finally`: an exception is a return with an error code. So every return
    ends the function's open blocks, and an error also ends the regions that it pushed.
    """

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._slots: dict[int | None, Any] = {}  # by the begin's serial; None for all pushes
        self._plain_return, builder.ret = builder.ret, self._return

    @classmethod
    def of(cls, builder: Any) -> "_Tokens":
        if not hasattr(builder, "kprof_tokens"):
            builder.kprof_tokens = cls(builder)
        tokens: _Tokens = builder.kprof_tokens
        return tokens

    def slot(self, key: int | None) -> Any:
        builder = self._builder
        if key not in self._slots:
            with builder.goto_entry_block():
                self._slots[key] = builder.alloca(_I64)
                builder.store(_I64(0), self._slots[key])
            for block in builder.function.blocks:  # returns that have been written already
                if isinstance(block.terminator, ir.Ret):
                    with builder.goto_block(block):
                        self._close(key, block.terminator.return_value)
        return self._slots[key]

    def _return(self, status: Any) -> Any:
        # Pushes, then the innermost block first: else they would be reported as unbalanced.
        blocks = [key for key in reversed(self._slots) if key is not None]
        for key in [None, *blocks] if None in self._slots else blocks:
            self._close(key, status)
        return self._plain_return(status)

    def _close(self, key: int | None, status: Any) -> None:
        # numba returns 0 or -2 for success, and -3 from a generator that has run out.
        if key is not None or getattr(status, "constant", None) not in (0, -2, -3):
            closer = _closer(self._builder.module, "end" if key is not None else "unwind")
            self._builder.call(closer, [self._slots[key]])


def _closer(module: Any, action: str) -> Any:
    """Return a function that hands a slot's token to libkprof, if it has one, and clears it."""
    name = f"kprof.{action}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(_VOID, [_I64.as_pointer()]), name)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        token = builder.load(function.args[0])
        with builder.if_then(cgutils.is_not_null(builder, token), likely=False):
            builder.store(_I64(0), function.args[0])
            _call(builder, action, _VOID, [token])
        builder.ret_void()
    return module.globals[name]


def _call(builder: Any, action: str, result: Any, values: list[Any]) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"kprof_v1_{action}")
    function.attributes.add("nounwind")
    return builder.call(function, values)


def _is_set(builder: Any, flag: str) -> Any:
    name = f"kprof_v1_{flag}"
    word = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _I32, name)
    return cgutils.is_not_null(builder, builder.load_atomic(word, "monotonic", 4))


def _site_data(context: Any, builder: Any, site: Site) -> Any:
    """Return a `kp_site`. It holds the name's bytes: an id would be wrong in the next process."""
    name, file = encode(site.name, fmt.MAX_NAME_BYTES), encode(site.file, fmt.MAX_FILE_BYTES)
    parallel = getattr(getattr(context, "auto_parallel", None), "enabled", False)
    dev_id = (THREADS if parallel else SERIAL) if fmt.is_numbered(site.category) else 0
    dev_id = dev_id if site.dev_id is None else site.dev_id
    sizes = struct.pack("=6I", 0, site.category, dev_id, site.line, len(name), len(file))
    value = cgutils.make_bytearray(sizes + name + file)
    data = cgutils.add_global_variable(builder.module, value.type, "kprof.site")
    data.initializer, data.linkage, data.align = value, "internal", 4
    return builder.bitcast(data, cgutils.voidptr_t)


def _name(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    """Return the characters, length and width of a name that is known only at run time."""
    if kind == types.none:
        return [cgutils.voidptr_t(None), _I64(0), _I32(0)]
    text = cgutils.create_struct_proxy(kind)(context, builder, value=value)
    return [text.data, context.cast(builder, text.length, types.intp, types.int64), text.kind]
