"""The parts of a host kernel that are written in LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

from kprof.spaces.atomics import DTYPES

_INT = ir.IntType(32)
_SIZE = cgutils.intp_t
_BYTES = cgutils.voidptr_t
_SIZES = _SIZE.as_pointer()
# numba's thread pool: the work, and the launcher that shares it out.
_WORK = ir.FunctionType(ir.VoidType(), [_BYTES.as_pointer(), _SIZES, _SIZES, _BYTES])
_LAUNCHER = ir.FunctionType(ir.VoidType(), [_BYTES, *_WORK.args, _SIZE, _SIZE, _INT])

_intrinsic: Any = intrinsic


def _field(builder: Any, team: Any, place: int) -> Any:
    """Read a field of a `Team`, given its address."""
    return builder.load(builder.gep(builder.inttoptr(team, _SIZES), [_SIZE(place)]))


def _team_size(typing: Any, team: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = cgutils.alloca_once_value(builder, _field(builder, args[0], 1))
        with builder.if_then(cgutils.is_null(builder, builder.load(size))):
            ask = builder.inttoptr(
                _field(builder, args[0], 2), ir.FunctionType(_INT, []).as_pointer()
            )
            builder.store(builder.sext(builder.call(ask, []), _SIZE), size)
        return builder.load(size)

    return types.int64(types.int64), generate


def _assume(typing: Any, fact: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.assume(args[0])

    return types.none(types.boolean), generate


def _run_parts(typing: Any, function: Any, team: Any, parts: Any, values: Any) -> Any:
    """Call `function(number, *values)` for each part. Raise the first exception here, after all.

    A prange loop would lose that exception, and takes several times as long to compile.
    """
    called = typing.resolve_function_type(function, (types.int64, *values), {})
    compiled = function.dispatcher.overloads[called.args]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, team, parts, values = args
        # Its library is already loaded. Linking that in would optimise it all a second time.
        compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        thrown = context.call_conv._get_excinfo_argument(builder.function).type.pointee
        shared = cgutils.alloca_once(builder, ir.LiteralStructType([values.type, _INT, thrown]))
        builder.store(builder.insert_value(shared.type.pointee(None), values, 0), shared)

        work = ir.Function(builder.module, _WORK, builder.module.get_unique_name("kprof_part"))
        work.linkage = "internal"
        inner = ir.IRBuilder(work.append_basic_block())
        data = inner.bitcast(work.args[3], shared.type)
        first = inner.ptrtoint(inner.load(work.args[0]), _SIZE)
        with cgutils.for_range(inner, inner.load(work.args[1])) as loop:
            given = cgutils.unpack_tuple(inner, inner.load(cgutils.gep(inner, data, 0, 0)))
            status, _ = context.call_internal_no_propagate(
                inner, compiled.fndesc, compiled.signature, [inner.add(first, loop.index), *given]
            )
            with inner.if_then(status.is_error, likely=False):
                code = cgutils.gep(inner, data, 0, 1)
                won = inner.cmpxchg(code, _INT(0), status.code, "monotonic")
                with inner.if_then(inner.extract_value(won, 1)):
                    inner.store(status.excinfoptr, cgutils.gep(inner, data, 0, 2))
        inner.ret_void()

        # The pool shares out a pretended array of bytes at address 0: an address is a number.
        arguments = [cgutils.alloca_once_value(builder, v) for v in (_BYTES(None), parts, _SIZE(1))]
        arguments.append(builder.bitcast(shared, _BYTES))
        launcher = _field(builder, team, 0)
        several = builder.icmp_signed(">", parts, _SIZE(1))
        with builder.if_else(builder.and_(several, cgutils.is_not_null(builder, launcher))) as ways:
            with ways[0]:
                sizes = [_SIZE(0), _SIZE(1), builder.trunc(parts, _INT)]
                launch = builder.inttoptr(launcher, _LAUNCHER.as_pointer())
                builder.call(launch, [builder.bitcast(work, _BYTES), *arguments, *sizes])
            with ways[1]:
                builder.call(work, arguments)
        code, raised = (builder.load(cgutils.gep(builder, shared, 0, k)) for k in (1, 2))
        status = context.call_conv._get_return_status(builder, code, raised)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(function, types.int64, types.int64, values), generate


def _share(typing: Any, lo: Any, hi: Any, parts: Any, number: Any) -> Any:
    """Return where part `number` begins, if `lo` to `hi` is cut into equal parts."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lo, hi, parts, number = args
        size, spare = (
            divide(builder.sub(hi, lo), parts) for divide in (builder.udiv, builder.urem)
        )
        longer = builder.select(builder.icmp_signed("<", number, spare), number, spare)
        return builder.add(builder.add(lo, builder.mul(size, number)), longer)

    return types.int64(*[types.int64] * 4), generate


def _on_stack(typing: Any, example: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.alloca(context.get_data_type(example), args[1])

    return types.CPointer(example)(example, types.int64), generate


def _borrowed(typing: Any, array: Any) -> Any:
    """Return an array with no owner, so that threads do not contend for its reference count."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, args[0])
        view.meminfo = view.meminfo.type(None)
        return impl_ret_borrowed(context, builder, array, view._getvalue())

    return array(array), generate


def _atomic_add(typing: Any, array: Any, index: Any, value: Any) -> Any:
    if not isinstance(array, types.Array) or str(array.dtype) not in DTYPES or not array.mutable:
        raise errors.TypingError(
            f"atomic_add needs a writable array of {', '.join(DTYPES)}, not {array}"
        )
    several = isinstance(index, types.BaseTuple)
    indices = list(index) if several else [index]
    if len(indices) != array.ndim or not all(isinstance(each, types.Integer) for each in indices):
        raise errors.TypingError(
            f"atomic_add needs an integer for each axis of {array}, not {index}"
        )

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = cgutils.unpack_tuple(builder, args[1]) if several else [args[1]]
        at = [context.cast(builder, *pair, types.intp) for pair in zip(given, indices, strict=True)]
        view = context.make_array(array)(context, builder, args[0])
        pointer = cgutils.get_item_pointer(
            context,
            builder,
            array,
            view,
            at,
            wraparound=True,
            boundscheck=context.enable_boundscheck,
        )
        operation = "fadd" if isinstance(array.dtype, types.Float) else "add"
        return builder.atomic_rmw(operation, pointer, args[2], "monotonic")

    return array.dtype(array, index, array.dtype), generate


assume = _intrinsic(_assume)
team_size = _intrinsic(_team_size)
run_parts = _intrinsic(_run_parts)
share = _intrinsic(_share)
on_stack = _intrinsic(_on_stack)
borrowed = _intrinsic(_borrowed)
_atomic_add.__name__ = "atomic_add"
atomic_add = _intrinsic(_atomic_add)
