"""Whether a loop in machine code is vector code, and if it is not, what prevents that.

The conditions are those that LLVM's loop vectoriser checks. Its own remarks (remarks.py) name only
the first that fails, but advice must remove them all. Code from an ordinary cache has no remarks.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kprof.analysis.loops.control_flow import Block, MachineLoop
from kprof.analysis.loops.data_flow import (
    Access,
    Iteration,
    Linear,
    Location,
    Value,
    Varies,
    ancestors,
    combine,
)
from kprof.analysis.loops.instructions import Instruction, Memory
from kprof.analysis.loops.reasons import Obstacle

_CACHE_LINE_BYTES = 64
_MIN_SPARSENESS = 4  # a constant stride is large if the loop skips three quarters of the bytes
_MIN_VECTOR_BYTES = 16
_INTEGER_DIVISIONS = ("div", "idiv")
_EQUALITY_JUMPS = ("je", "jne", "jp", "jnp")
_UNPREDICTABLE = Varies.WITH_DATA | Varies.IRREGULARLY


class Found(NamedTuple):
    """An obstacle, and the instruction that shows it."""

    obstacle: Obstacle
    instruction: Instruction
    divisions: tuple[Instruction, ...] = ()  # those that a zero check guards


def vector_bytes(loop: MachineLoop) -> int:
    """Return the size of the vectors that a loop computes with, or 0 if it is scalar.

    This ignores calls, which LLVM may make once for each element of a vector.
    """
    instructions = loop.instructions
    if loop.children or any(each.mnemonic in _INTEGER_DIVISIONS for each in instructions):
        return 0
    packed = [each for each in instructions if each.is_packed_arithmetic]
    scalar = sum(each.is_scalar_arithmetic for each in instructions)
    if not scalar:  # the loop may only copy, convert, or work on bits
        packed += filter(_moves_vector, instructions)
    return max(each.vector_bytes for each in packed) if len(packed) > scalar else 0


def is_partly_vector(loop: MachineLoop) -> bool:
    """Whether a loop loads or stores whole vectors, even if it computes with single elements."""
    return any(map(_moves_vector, loop.instructions))


def _moves_vector(instruction: Instruction) -> bool:
    """Whether it loads or stores several elements, other than on the stack."""
    if is_gather(instruction):
        return True
    reads, writes = instruction.effects
    return any(
        isinstance(operand, Memory)
        and operand.size >= _MIN_VECTOR_BYTES
        and "rsp" not in dict(operand.terms)
        # Scalar code loads a 16-byte mask for abs and negation, but stores none.
        and (operand in writes or operand.size > _MIN_VECTOR_BYTES)
        for operand in (*reads, *writes)
    )


def is_gather(instruction: Instruction) -> bool:
    """Whether it loads or stores each element of a vector at an address of its own."""
    return "gather" in instruction.mnemonic or "scatter" in instruction.mnemonic


def find_obstacles(loop: MachineLoop, iteration: Iteration) -> Iterator[Found]:
    """Yield what keeps an innermost loop from being vectorised, apart from its calls."""
    for instruction in loop.instructions:
        if instruction.mnemonic in _INTEGER_DIVISIONS:
            yield Found(Obstacle.INTEGER_DIVISION, instruction)
    for block in loop.exits:
        yield from _early_exit(block, iteration)
    for location in iteration.final:
        if iteration.is_carried(location) and not iteration.is_counter(location):
            yield from _carried_in_register(location, iteration)
    yield from _carried_in_memory(iteration)
    for access in iteration.accesses:
        varies = access.change.varies
        if Varies.WITH_DATA in varies:
            yield Found(Obstacle.INDIRECT_INDEX, access.instruction)
        elif Varies.IRREGULARLY in varies:
            yield Found(Obstacle.COMPUTED_INDEX, access.instruction)
        elif Varies.BY_WRAPAROUND in varies:
            yield Found(Obstacle.WRAPAROUND, access.instruction)
    for access in strided_accesses(iteration):
        yield Found(Obstacle.STRIDE, access.instruction)


def strided_accesses(iteration: Iteration) -> list[Access]:
    """Return the loads and stores that step through memory by more than their element."""
    strided = []
    for stream in _streams(iteration.accesses):
        step, varies = stream[0].change
        used_bytes = sum({each.address.get(None): each.size for each in stream}.values())
        if Varies.BY_WRAPAROUND in varies:  # once unrolled, each element's address is computed anew
            alike = (each for each in iteration.accesses if each.change == stream[0].change)
            used_bytes = sum(each.size for each in alike)
        is_sparse = abs(step) >= max(_CACHE_LINE_BYTES, _MIN_SPARSENESS * used_bytes)
        if Varies.WITH_DATA in varies:
            continue
        if is_gather(stream[0].instruction) or Varies.BY_VARIABLE_STEP in varies or is_sparse:
            strided += stream
    return strided


def _streams(accesses: list[Access]) -> list[list[Access]]:
    """Group the accesses whose addresses differ only by a constant. Each group is in order."""
    streams: defaultdict[frozenset[tuple[Value, int]], list[Access]] = defaultdict(list)
    for access in accesses:
        variable_part = frozenset((value, n) for value, n in access.address.items() if value)
        streams[variable_part].append(access)
    return list(streams.values())


def _early_exit(block: Block, iteration: Iteration) -> Iterator[Found]:
    """Yield an obstacle unless the loop's exit in `block` is at a count known in advance."""
    condition, jump = iteration.conditions[block], block.instructions[-1]
    if not condition.change.varies & _UNPREDICTABLE:
        return
    compared = {value for value in condition.inputs if value.change}
    divisions: tuple[Instruction, ...] = ()
    if jump.mnemonic in _EQUALITY_JUMPS and len(compared) == 1:
        divisions = tuple(
            value.instruction
            for value in iteration.values
            if value.instruction and (divisor := _divisor(value)) and compared <= ancestors(divisor)
        )
    yield Found(Obstacle.ZERO_CHECK if divisions else Obstacle.EARLY_EXIT, jump, divisions)


def _divisor(value: Value) -> Value | None:
    if not value.instruction or len(value.inputs) < 2:
        return None
    if value.instruction.mnemonic in _INTEGER_DIVISIONS:
        return value.inputs[0]
    return value.inputs[1] if value.instruction.float_operation == "div" else None


def carried_chain(location: Location, iteration: Iteration) -> list[Value]:
    """Return the values through which a location's initial value becomes its final one."""
    feeds_final = ancestors(iteration.final[location])
    return [each for each in iteration.values if location in each.origins and each in feeds_final]


def _carried_in_register(location: Location, iteration: Iteration) -> Iterator[Found]:
    """Classify a value that each iteration computes from the previous iteration's."""
    chain = carried_chain(location, iteration)
    users = [each for each in iteration.values if location in each.origins]
    stores = [each for each in iteration.accesses if each.is_store and each.value in set(chain)]
    instruction = next((each.instruction for each in reversed(users) if each.instruction), None)
    if instruction is None:
        return  # variables that only swap places
    obstacle = _classify_chain(chain)
    is_observed = len(users) > len(chain) or any(store.change for store in stores)
    if is_observed and obstacle is not Obstacle.MIN_MAX:
        obstacle = Obstacle.RECURRENCE
    if obstacle:
        yield Found(obstacle, instruction)
    if stores and obstacle in (None, Obstacle.SUM):
        yield Found(Obstacle.SUM_IN_ARRAY, stores[0].instruction)


def _classify_chain(chain: list[Value]) -> Obstacle | None:
    """Say what kind of reduction a chain of values is. None means one that LLVM can reorder."""
    members = set(chain)
    operations = {_operation(value, members) for value in chain[1:]} - {"choice"}
    if operations in ({"float add"}, {"float multiply"}):
        return Obstacle.SUM
    if "float compare" in operations and operations <= {"float compare", "compare"}:
        return Obstacle.MIN_MAX
    is_reorderable = chain and len(operations) <= 1 and "other" not in operations
    return None if is_reorderable else Obstacle.RECURRENCE


def _operation(value: Value, chain: set[Value]) -> str:
    """Say what a value in `chain` does with the value that is passed along the chain."""
    if not value.instruction:
        return "choice"
    mnemonic, operation = value.instruction.mnemonic, value.instruction.float_operation
    positions = [index for index, each in enumerate(value.inputs) if each in chain]
    if operation in ("min", "max", "cmp", "comi", "ucomi"):
        return "float compare"
    if mnemonic == "cmp":
        return "compare"
    if any(part in mnemonic for part in ("mov", "blend", "andp", "andnp", "orp")):
        return "other" if value.address else "choice"
    if len(positions) != 1:
        return "other"
    if operation and operation.startswith("f"):
        # In a fused multiply-add such as vfmadd231sd, the last digit is the operand that is added.
        added = {"132": 1, "213": 2, "231": 0}.get(mnemonic[-5:-2])
        return "float add" if positions == [added] and operation.endswith("add") else "other"
    if operation == "add" or (operation == "sub" and positions == [0]):
        return "float add"
    if operation == "mul":
        return "float multiply"
    if mnemonic in ("add", "adc", "sub", "sbb", "inc", "dec", "lea"):
        return "add"
    return mnemonic if mnemonic in ("and", "or", "xor", "imul") else "other"


def _carried_in_memory(iteration: Iteration) -> Iterator[Found]:
    """Yield an obstacle for each store that a later iteration loads."""
    for stream in _streams(iteration.accesses):
        step, varies = stream[0].change
        if varies & ~Varies.BY_WRAPAROUND:
            continue
        loads = [access for access in stream if not access.is_store]
        for store in (access for access in stream if access.is_store):
            distances = [(_distance(store.address, load.address), load) for load in loads]
            if step:
                if any(gap % step == 0 and gap // step > 0 for gap, _ in distances):
                    yield Found(Obstacle.RECURRENCE, store.instruction)
            elif reloads := [load.value for gap, load in distances if not gap]:
                yield from _updated_element(reloads, store, iteration)


def _distance(first: Linear, second: Linear) -> int:
    return combine((first, 1), (second, -1)).get(None, 0)


def _updated_element(loads: list[Value], store: Access, iteration: Iteration) -> Iterator[Found]:
    """Classify an array element that each iteration loads, and then stores."""
    feeds_store, chain = ancestors(store.value), dict[Value, None]()
    for value in iteration.values:
        if value in feeds_store and (value in loads or any(map(chain.__contains__, value.inputs))):
            chain[value] = None
    if chain:
        if obstacle := _classify_chain(list(chain)):
            yield Found(obstacle, store.instruction)
        if obstacle in (None, Obstacle.SUM):
            yield Found(Obstacle.SUM_IN_ARRAY, store.instruction)
