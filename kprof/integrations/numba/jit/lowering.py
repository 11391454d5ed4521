"""Generates the machine code for a call of a `Site`: a test of one flag, then a call into libkprof.

A token is the number that libkprof returns for a begin or a push, and needs back to end that span.
0 means that no span is open.
"""

import struct
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.datamodel import models, register_default
from numba.core.imputils import lower_builtin, lower_constant

from kprof.common.console import notify_once
from kprof.common.devices import SERIAL, THREADS
from kprof.core.backend import engine
from kprof.integrations.numba.jit.sites import Site, SiteType
from kprof.integrations.numba.jit.without_kprof import SYMBOL_BINDER
from kprof.tracefile import layout as fmt
from kprof.tracefile.packing import encode_text

_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()
# A numba function returns 0 or -2 for success, and -3 if it is an exhausted generator.
_SUCCESS_CODES = (0, -2, -3)


def install() -> None:
    """Tell numba how to represent a `Site`, and how to compile a call of one."""
    register_default(SiteType)(models.OpaqueModel)
    lower_constant(SiteType)(lambda context, builder, numba_type, site: context.get_dummy_value())
    lower_builtin(Site, SiteType, types.VarArg(types.Any))(_lower)


def _lower(context: Any, builder: Any, sig: Any, args: list[Any]) -> Any:
    """Emit the LLVM IR for one call of a site. `args` are the site, then its arguments."""
    site: Site = sig.args[0].site
    if context.aot_mode:  # a module from numba.pycc must load without kprof
        return context.get_dummy_value()
    if engine.NAME == "python":
        warn_of_python_engine()
    # numba pickles these constants into its cache, and unpickles them before it loads the code.
    constants = context.environment.consts
    if not any(constant is SYMBOL_BINDER for constant in constants):
        constants.append(SYMBOL_BINDER)
    tokens = _TokenSlots.for_builder(builder)
    if site.begin is not None:
        builder.call(_closing_function(builder.module, "end"), [tokens.slot(site.begin.serial)])
        return context.get_dummy_value()

    typed_args = list(zip(sig.args[1:], args[1:], strict=True))
    # Pushes and pops are counted even while nothing is recording or listening, so that they still
    # pair up if a recording starts between them.
    flag = "enabled" if site.action in ("push", "pop") else "watchers"
    with builder.if_then(_is_set(builder, flag), likely=False):
        values = [
            _site_data(context, builder, site),
            *_runtime_name(context, builder, *typed_args[0]),
        ]
        if site.action == "begin":
            slot = tokens.slot(site.serial)
            for numba_type, value in typed_args[1:3]:  # bytes and flops
                if numba_type == types.none:
                    values.append(_I64(-1))  # not declared
                else:
                    values.append(context.cast(builder, value, numba_type, types.int64))
            builder.store(_call_libkprof(builder, "begin", _I64, values), slot)
        elif site.action == "push":
            token = _call_libkprof(builder, "push", _I64, values)
            # Keep only the first token: unwinding to it also ends every later push.
            slot = tokens.slot(None)
            first_token = builder.load(slot)
            is_first = cgutils.is_null(builder, first_token)
            builder.store(builder.select(is_first, token, first_token), slot)
        else:
            _call_libkprof(builder, site.action, _VOID, values)
    return context.get_dummy_value()


def emit_begin(context: Any, builder: Any, site: Site, bytes: int, flops: int) -> None:
    """Emit the begin of a span that lasts until the function returns."""
    with builder.if_then(_is_set(builder, "watchers"), likely=False):
        values = [
            _site_data(context, builder, site),
            *_runtime_name(context, builder, types.none, None),
            *(_I64(bytes), _I64(flops)),
        ]
        slot = _TokenSlots.for_builder(builder).slot(site.serial)
        builder.store(_call_libkprof(builder, "begin", _I64, values), slot)


def warn_of_python_engine() -> None:
    """Tell the user, once, that compiled annotations cannot work on this engine."""
    notify_once("annotations inside compiled code do nothing on the Python engine")


class _TokenSlots:
    """The stack slots in which one compiled function keeps the tokens of its open spans.

    Compiled code has no `finally`: an exception is a return with an error code. So this replaces
    the IR builder's `ret`, to make every return end the function's open blocks. A return with an
    error also ends the regions that the function pushed.
    """

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        # Keyed by the serial number of a block's begin. The key None holds the token of the
        # function's first push.
        self._slots: dict[int | None, Any] = {}
        self._plain_return = builder.ret
        builder.ret = self._return

    @classmethod
    def for_builder(cls, builder: Any) -> "_TokenSlots":
        """Return the slots of the function that `builder` is emitting."""
        if not hasattr(builder, "kprof_tokens"):
            builder.kprof_tokens = cls(builder)
        tokens: _TokenSlots = builder.kprof_tokens
        return tokens

    def slot(self, key: int | None) -> Any:
        """Return the slot for `key`, allocating it at its first use."""
        builder = self._builder
        if key not in self._slots:
            with builder.goto_entry_block():
                self._slots[key] = builder.alloca(_I64)
                builder.store(_I64(0), self._slots[key])
            for block in builder.function.blocks:  # patch the returns that were emitted earlier
                if isinstance(block.terminator, ir.Ret):
                    with builder.goto_block(block):
                        self._close(key, block.terminator.return_value)
        return self._slots[key]

    def _return(self, status: Any) -> Any:
        """Emit the code that ends open spans, and then the return itself."""
        # End pushed regions first, then blocks from the innermost outwards. Any other order would
        # be reported as unbalanced.
        if None in self._slots:
            self._close(None, status)
        for key in reversed(self._slots):
            if key is not None:
                self._close(key, status)
        return self._plain_return(status)

    def _close(self, key: int | None, status: Any) -> None:
        """Emit the code that ends one slot's span, before a return with the code `status`."""
        if key is not None or getattr(status, "constant", None) not in _SUCCESS_CODES:
            closer = _closing_function(self._builder.module, "end" if key is not None else "unwind")
            self._builder.call(closer, [self._slots[key]])


def _closing_function(module: Any, action: str) -> Any:
    """Return an LLVM function that passes a slot's token, if any, to libkprof and clears it."""
    name = f"kprof.{action}"
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(_VOID, [_I64.as_pointer()]), name)
        function.linkage = "internal"
        function.attributes.add("alwaysinline")
        builder = ir.IRBuilder(function.append_basic_block())
        token = builder.load(function.args[0])
        with builder.if_then(cgutils.is_not_null(builder, token), likely=False):
            builder.store(_I64(0), function.args[0])
            _call_libkprof(builder, action, _VOID, [token])
        builder.ret_void()
    return module.globals[name]


def _call_libkprof(builder: Any, action: str, result: Any, values: list[Any]) -> Any:
    """Emit a call of `kprof_v1_<action>`, whose return type is `result`."""
    function_type = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"kprof_v1_{action}")
    function.attributes.add("nounwind")
    return builder.call(function, values)


def _is_set(builder: Any, flag: str) -> Any:
    """Emit a test of whether libkprof's variable `kprof_v1_<flag>` is nonzero."""
    name = f"kprof_v1_{flag}"
    variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _I32, name)
    return cgutils.is_not_null(builder, builder.load_atomic(variable, "monotonic", 4))


def _site_data(context: Any, builder: Any, site: Site) -> Any:
    """Emit a `kp_site` structure, and return a pointer to it.

    It holds the text of the name and the file. A label's id would be wrong in another process that
    loads this code from the cache.
    """
    name, file = (
        encode_text(site.name, fmt.MAX_NAME_BYTES),
        encode_text(site.file, fmt.MAX_FILE_BYTES),
    )
    parallel = getattr(getattr(context, "auto_parallel", None), "enabled", False)
    if site.dev_id is not None:
        dev_id = site.dev_id
    elif fmt.is_numbered(site.category):
        dev_id = THREADS if parallel else SERIAL
    else:
        dev_id = 0
    header = struct.pack("=6I", 0, site.category, dev_id, site.line, len(name), len(file))
    value = cgutils.make_bytearray(header + name + file)
    data = cgutils.add_global_variable(builder.module, value.type, "kprof.site")
    data.initializer, data.linkage, data.align = value, "internal", 4
    return builder.bitcast(data, cgutils.voidptr_t)


def _runtime_name(context: Any, builder: Any, numba_type: Any, value: Any) -> list[Any]:
    """Return the data, length and character width of a name that is known only at run time."""
    if numba_type == types.none:
        return [cgutils.voidptr_t(None), _I64(0), _I32(0)]
    text = cgutils.create_struct_proxy(numba_type)(context, builder, value=value)
    return [text.data, context.cast(builder, text.length, types.intp, types.int64), text.kind]
