"""The parts of a host kernel that are written in LLVM IR, as numba intrinsics.

Each function takes a typing context and the types of its arguments. It returns a signature, and a
function that generates the code.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from kprof.spaces.atomics import DTYPES

_INT = ir.IntType(32)
_SIZE = cgutils.intp_t
_BYTES = cgutils.voidptr_t
_SIZES = _SIZE.as_pointer()
# The types of a function that numba's thread pool runs, and of the pool's `parallel_for`.
_TASK = ir.FunctionType(ir.VoidType(), [_BYTES.as_pointer(), _SIZES, _SIZES, _BYTES])
_PARALLEL_FOR = ir.FunctionType(ir.VoidType(), [_BYTES, *_TASK.args, _SIZE, _SIZE, _INT])

# The indices of the fields of `teams.Team`.
_PARALLEL_FOR_FIELD, _SIZE_FIELD, _GET_SIZE_FIELD = range(3)

_intrinsic: Any = intrinsic


def _team_field(builder: Any, team: Any, index: int) -> Any:
    """Read a field of a `Team`, given its address."""
    return builder.load(builder.gep(builder.inttoptr(team, _SIZES), [_SIZE(index)]))


def _team_size(typing: Any, team: Any) -> Any:
    """Return the number of threads in the team at the address `team`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = cgutils.alloca_once_value(builder, _team_field(builder, args[0], _SIZE_FIELD))
        with builder.if_then(cgutils.is_null(builder, builder.load(size))):
            get_size = builder.inttoptr(
                _team_field(builder, args[0], _GET_SIZE_FIELD),
                ir.FunctionType(_INT, []).as_pointer(),
            )
            builder.store(builder.sext(builder.call(get_size, []), _SIZE), size)
        return builder.load(size)

    return types.int64(types.int64), generate


def _assume(typing: Any, condition: Any) -> Any:
    """Tell LLVM that `condition` is true."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.assume(args[0])

    return types.none(types.boolean), generate


def _unlikely(typing: Any, condition: Any) -> Any:
    """Return `condition`, and tell LLVM that it is rarely true."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bit = args[0].type
        expect = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(bit, [bit, bit]), "llvm.expect.i1"
        )
        return builder.call(expect, [args[0], bit(0)])

    return types.boolean(types.boolean), generate


def _select(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false`, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args)

    return if_false(types.boolean, if_false, if_false), generate


def _take_next(typing: Any, counter: Any) -> Any:
    """Atomically add 1 to the integer that `counter` points to, and return its old value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], args[0].type.pointee(1), "monotonic")

    return types.int64(counter), generate


def _row_as_array(typing: Any, rows: Any, number: Any, shape: Any) -> Any:
    """Return the start of `rows[number]` as a contiguous array of this shape, with no owner."""
    array = types.Array(rows.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = context.make_array(rows)(context, builder, args[0])
        data = cgutils.get_item_pointer(context, builder, rows, source, [args[1], _SIZE(0)])
        sizes = cgutils.unpack_tuple(builder, args[2])
        strides = [_SIZE(context.get_abi_sizeof(context.get_data_type(rows.dtype)))]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        view = context.make_array(array)(context, builder)
        populate_array(view, data, sizes, strides, itemsize=strides[-1], meminfo=None)
        return view._getvalue()

    return array(rows, types.int64, shape), generate


def _run_partitions(typing: Any, function: Any, team: Any, partitions: Any, values: Any) -> Any:
    """Call `function(number, *values)` for each partition's number, on the team's threads.

    When all have finished, raise the first exception, if any. A prange loop would lose that
    exception, and takes several times as long to compile.
    """
    called = typing.resolve_function_type(function, (types.int64, *values), {})
    compiled = function.dispatcher.overloads[called.args]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, team, partitions, values = args
        # Load the function's library, and call it there. Linking it in would optimise it again.
        compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        exception_type = context.call_conv._get_excinfo_argument(builder.function).type.pointee
        # What the threads share: the values, and the status code and details of an exception.
        shared = cgutils.alloca_once(
            builder, ir.LiteralStructType([values.type, _INT, exception_type])
        )
        builder.store(builder.insert_value(shared.type.pointee(None), values, 0), shared)

        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("kprof_part"))
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        data = inner.bitcast(task.args[3], shared.type)
        first = inner.ptrtoint(inner.load(task.args[0]), _SIZE)
        with cgutils.for_range(inner, inner.load(task.args[1])) as loop:
            unpacked = cgutils.unpack_tuple(inner, inner.load(cgutils.gep(inner, data, 0, 0)))
            status, _ = context.call_internal_no_propagate(
                inner,
                compiled.fndesc,
                compiled.signature,
                [inner.add(first, loop.index), *unpacked],
            )
            with inner.if_then(status.is_error, likely=False):
                code = cgutils.gep(inner, data, 0, 1)
                # Only the first thread to fail stores its exception.
                exchange = inner.cmpxchg(code, _INT(0), status.code, "monotonic")
                with inner.if_then(inner.extract_value(exchange, 1)):
                    inner.store(status.excinfoptr, cgutils.gep(inner, data, 0, 2))
        inner.ret_void()

        # The pool divides an array among its threads. Give it an imaginary array of bytes at
        # address 0, with one byte for each partition, so that an address is a partition's number.
        arguments = [
            cgutils.alloca_once_value(builder, v) for v in (_BYTES(None), partitions, _SIZE(1))
        ]
        arguments.append(builder.bitcast(shared, _BYTES))
        parallel_for = _team_field(builder, team, _PARALLEL_FOR_FIELD)
        several = builder.icmp_signed(">", partitions, _SIZE(1))
        use_pool = builder.and_(several, cgutils.is_not_null(builder, parallel_for))
        with builder.if_else(use_pool) as (pooled, serial):
            with pooled:
                sizes = [_SIZE(0), _SIZE(1), builder.trunc(partitions, _INT)]
                launch = builder.inttoptr(parallel_for, _PARALLEL_FOR.as_pointer())
                builder.call(launch, [builder.bitcast(task, _BYTES), *arguments, *sizes])
            with serial:
                builder.call(task, arguments)
        code, raised = (builder.load(cgutils.gep(builder, shared, 0, k)) for k in (1, 2))
        status = context.call_conv._get_return_status(builder, code, raised)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(function, types.int64, types.int64, values), generate


def _partition_start(typing: Any, lo: Any, hi: Any, partitions: Any, number: Any) -> Any:
    """Return where partition `number` begins, if the range from `lo` to `hi` is divided equally."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lo, hi, partitions, number = args
        size = builder.udiv(builder.sub(hi, lo), partitions)
        remainder = builder.urem(builder.sub(hi, lo), partitions)
        # The first `remainder` partitions each have one more position.
        longer = builder.select(builder.icmp_signed("<", number, remainder), number, remainder)
        return builder.add(builder.add(lo, builder.mul(size, number)), longer)

    return types.int64(*[types.int64] * 4), generate


def _on_stack(typing: Any, example: Any, count: Any) -> Any:
    """Return a pointer to stack space for `count` values of the same type as `example`."""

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
    """The host's implementation of `kprof.atomic_add`."""
    if not isinstance(array, types.Array) or str(array.dtype) not in DTYPES or not array.mutable:
        raise errors.TypingError(
            f"atomic_add needs a writable array of {', '.join(DTYPES)}, not {array}"
        )
    several = isinstance(index, types.BaseTuple)
    indices = list(index) if several else [index]
    if len(indices) != array.ndim or not all(
        isinstance(index_type, types.Integer) for index_type in indices
    ):
        raise errors.TypingError(
            f"atomic_add needs an integer for each axis of {array}, not {index}"
        )

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        index_values = cgutils.unpack_tuple(builder, args[1]) if several else [args[1]]
        position = [
            context.cast(builder, *pair, types.intp)
            for pair in zip(index_values, indices, strict=True)
        ]
        view = context.make_array(array)(context, builder, args[0])
        pointer = cgutils.get_item_pointer(
            context,
            builder,
            array,
            view,
            position,
            wraparound=True,
            boundscheck=context.enable_boundscheck,
        )
        operation = "fadd" if isinstance(array.dtype, types.Float) else "add"
        return builder.atomic_rmw(operation, pointer, args[2], "monotonic")

    return array.dtype(array, index, array.dtype), generate


assume = _intrinsic(_assume)
unlikely = _intrinsic(_unlikely)
select = _intrinsic(_select)
take_next = _intrinsic(_take_next)
row_as_array = _intrinsic(_row_as_array)
team_size = _intrinsic(_team_size)
run_partitions = _intrinsic(_run_partitions)
partition_start = _intrinsic(_partition_start)
on_stack = _intrinsic(_on_stack)
borrowed = _intrinsic(_borrowed)
_atomic_add.__name__ = "atomic_add"  # numba's errors show this name
atomic_add = _intrinsic(_atomic_add)
