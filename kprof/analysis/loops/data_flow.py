"""Following the values through one iteration of a loop that has no loops inside it.

This finds what each iteration passes to the next, and how each address changes between them.
"""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from kprof.analysis.loops.control_flow import Block, MachineLoop
from kprof.analysis.loops.instructions import FLAGS, Instruction, Memory, Operand

_PASSES = 4  # to spread the changes between values that the loop carries
_COPIES = ("mov", "movsxd", "movaps", "movapd", "vmovaps", "vmovapd")
_SCALAR_MOVES = ("movsd", "movss", "movq", "vmovsd", "vmovss", "vmovq")
_CALLER_SAVED = (
    *("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11"),
    *(f"v{number}" for number in range(32)),
)

#: A linear combination of values: the factor of each, and under None the constant.
Linear: TypeAlias = dict["Value | None", int]
#: A register, or a slot on the stack.
Location: TypeAlias = str | tuple[tuple[str, int], ...]


class Varies(enum.Flag):
    """The ways in which a value changes between iterations, other than by a constant step."""

    BY_VARIABLE_STEP = enum.auto()  # by a step that is known only at run time, such as a stride
    BY_WRAPAROUND = enum.auto()  # it passes through numba's check for a negative index
    WITH_DATA = enum.auto()  # it depends on an array element that the iteration loads
    IRREGULARLY = enum.auto()


class Change(NamedTuple):
    """How a value changes from one iteration to the next."""

    step: int = 0
    varies: Varies = Varies(0)

    def __bool__(self) -> bool:
        return bool(self.step or self.varies)


class Value:
    """The result of an instruction, or what a location holds when the iteration starts.

    One with inputs and no instruction is the choice between them, where branches join.
    """

    def __init__(self, instruction: Instruction | None, inputs: Sequence["Value"] = ()) -> None:
        self.instruction = instruction
        self.inputs = inputs
        self.linear: Linear = {self: 1}
        self.address: Linear | None = None  # if it is loaded from memory other than the stack
        self.change = Change()
        #: The locations from whose values at the start of the iteration it is computed.
        self.origins: frozenset[Location] = frozenset().union(*(each.origins for each in inputs))


class Access(NamedTuple):
    """A load or a store, other than of the stack."""

    instruction: Instruction
    address: Linear
    size: int  # in bytes
    value: Value
    is_store: bool

    @property
    def change(self) -> Change:
        """How the address changes, in bytes."""
        return change_of(self.address)


def change_of(linear: Linear) -> Change:
    step, varies = 0, Varies(0)
    for value, factor in linear.items():
        if value:
            step += factor * value.change.step
            varies |= value.change.varies
    return Change(step, varies)


def combine(*terms: tuple[Linear, int]) -> Linear:
    """Return the sum of some linear combinations, each multiplied by its factor."""
    total: Counter[Value | None] = Counter()
    for linear, factor in terms:
        for value, own_factor in linear.items():
            total[value] += factor * own_factor
    return {value: factor for value, factor in total.items() if factor}


def ancestors(value: Value) -> set[Value]:
    """Return `value`, and all that it is computed from in the same iteration."""
    found, pending = set(), [value]
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += each.inputs
    return found


class Iteration:
    """The values of one iteration of `loop`. `stack_registers` are those that address the stack."""

    def __init__(self, loop: MachineLoop, stack_registers: Sequence[str]) -> None:
        self._stack_registers = stack_registers
        self.values: list[Value] = []  # each after its inputs
        self.accesses: list[Access] = []
        self.initial: dict[Location, Value] = {}
        #: For each block, the value that last set the flags, on which its jump depends.
        self.conditions: dict[Block, Value] = {}
        states: dict[Block, dict[Location, Value]] = {}
        for block in loop.blocks:
            self._state = self._join(
                [states[each] for each in block.predecessors if each in states]
            )
            for instruction in block.instructions:
                self._execute(instruction)
            states[block] = self._state
            self.conditions[block] = self._read(FLAGS)
        final = self._join([states[latch] for latch in loop.latches])
        #: What the iteration leaves in each location that it both reads and changes.
        self.final = {
            location: final[location]
            for location, value in self.initial.items()
            if final.get(location, value) is not value
        }
        for _ in range(_PASSES):
            self._find_changes()

    def is_counter(self, location: Location) -> bool:
        """Whether each iteration adds the same amount to a location in `final`."""
        step = combine((self.final[location].linear, 1), ({self.initial[location]: 1}, -1))
        return self.initial[location] not in step and not change_of(step)

    def is_carried(self, location: Location) -> bool:
        """Whether a location's final value depends on its value in an earlier iteration."""
        found, pending = set[Location](), [location]
        while pending:
            origins = self.final[pending.pop()].origins & self.final.keys()
            pending += origins - found
            found |= origins
        return location in found

    def _add(self, instruction: Instruction | None, inputs: Sequence[Value] = ()) -> Value:
        self.values.append(Value(instruction, inputs))
        return self.values[-1]

    def _initial(self, location: Location) -> Value:
        if location not in self.initial:
            self.initial[location] = self._add(None)
            self.initial[location].origins = frozenset([location])
        return self.initial[location]

    def _join(self, states: list[dict[Location, Value]]) -> dict[Location, Value]:
        if len(states) == 1:
            return dict(states[0])
        joined = {}
        for location in dict.fromkeys(location for state in states for location in state):
            first, *others = (state.get(location) or self._initial(location) for state in states)
            is_same = all(each.linear == first.linear for each in others)
            joined[location] = first if is_same else self._add(None, [first, *others])
        return joined

    def _read(self, location: Location) -> Value:
        return self._state.get(location) or self._initial(location)

    def _is_on_stack(self, memory: Memory) -> bool:
        registers = [name for name, _ in memory.terms if name]
        return len(registers) == 1 and registers[0] in self._stack_registers

    def _address(self, memory: Memory) -> tuple[Linear, list[Value]]:
        """Return the address of a memory operand, and the values of its registers."""
        registers = {name: self._read(name) for name, _ in memory.terms if name}
        one: Linear = {None: 1}
        terms = ((registers[name].linear if name else one, n) for name, n in memory.terms)
        return combine(*terms), list(registers.values())

    def _evaluate(self, operand: Operand, instruction: Instruction) -> Value:
        if isinstance(operand, str):
            return self._read(operand)
        if isinstance(operand, int):
            value = self._add(None)
            value.linear = {None: operand}
            return value
        if instruction.mnemonic != "lea" and self._is_on_stack(operand):
            return self._read(operand.terms)
        address, registers = self._address(operand)
        value = self._add(instruction, registers)
        if instruction.mnemonic == "lea":
            value.linear = address
        else:
            value.address = address
            self.accesses.append(Access(instruction, address, operand.size, value, False))
        return value

    def _execute(self, instruction: Instruction) -> None:
        reads, writes = instruction.effects
        if instruction.mnemonic == "call":
            result = self._add(instruction)
            self._state.update(dict.fromkeys(_CALLER_SAVED, result))
        if not writes:
            return
        inputs = [self._evaluate(operand, instruction) for operand in reads]
        if len(inputs) == 1 and instruction.mnemonic in (*_COPIES, *_SCALAR_MOVES, "lea"):
            result = inputs[0]
        else:
            result = self._add(instruction, inputs)
            linear = _linear_result(instruction.mnemonic, [each.linear for each in inputs])
            result.linear = result.linear if linear is None else linear
        for operand in writes:
            if isinstance(operand, str):
                self._state[operand] = result
            elif isinstance(operand, Memory) and self._is_on_stack(operand):
                self._state[operand.terms] = result
            elif isinstance(operand, Memory):
                address, _ = self._address(operand)
                self.accesses.append(Access(instruction, address, operand.size, result, True))

    def _find_changes(self) -> None:
        """Update each value's `change`, from what the previous pass found for the final values."""
        for location, final in self.final.items():
            initial = self.initial[location]
            if self.is_counter(location):
                step = combine((final.linear, 1), ({initial: 1}, -1))
                varies = Varies.BY_VARIABLE_STEP if any(step) else Varies(0)
                initial.change = Change(step.get(None, 0), varies)
            elif self.is_carried(location):
                initial.change = Change(0, final.change.varies | Varies.IRREGULARLY)
            else:
                initial.change = final.change
        for value in self.values:
            if value not in value.linear:
                value.change = change_of(value.linear)
            elif value.inputs or value.instruction:
                value.change = _nonlinear_change(value)


def _linear_result(mnemonic: str, inputs: list[Linear]) -> Linear | None:
    """Return the result of an integer instruction, or None if it is not linear in its inputs."""
    constant = inputs[-1].get(None, 0) if inputs and not any(inputs[-1]) else None
    match mnemonic, inputs:
        case "add" | "sub", [left, right]:
            return combine((left, 1), (right, 1 if mnemonic == "add" else -1))
        case "inc" | "dec", [only]:
            return combine((only, 1), ({None: 1}, 1 if mnemonic == "inc" else -1))
        case "neg", [only]:
            return combine((only, -1))
        case "shl", [left, _] if constant is not None and 0 <= constant < 32:
            return combine((left, 1 << constant))
        case "imul", [left, _] if constant is not None and abs(constant) < 1 << 32:
            return combine((left, constant))
        case "or", [left, _] if constant is not None and 0 <= constant < 64:
            return combine((left, 1), (inputs[1], 1))  # LLVM's addition to an unrolled counter
        case "xor" | "sub", [only]:
            return only  # zero
    return None


def _nonlinear_change(value: Value) -> Change:
    mnemonic = value.instruction.mnemonic if value.instruction else ""
    changes = [each.change for each in value.inputs if each.change]
    varies = _union(change.varies for change in changes)
    if mnemonic == "call" or (value.address is not None and change_of(value.address)):
        return Change(0, Varies.WITH_DATA)
    if value.address is not None or not changes:
        is_choice = not value.instruction
        return Change(0, Varies.IRREGULARLY if is_choice else Varies(0))
    if mnemonic == "imul" and len(changes) == 1:
        return Change(0, varies | Varies.BY_VARIABLE_STEP)
    if mnemonic in ("cmp", "test"):  # the flags change as regularly as what is compared
        return Change(changes[0].step, varies)
    # To wrap an index around, numba adds the array's length if the index is negative. LLVM does
    # that by masking the length with the sign bit, or with a conditional move.
    if mnemonic == "sar" and value.inputs[-1].linear == {None: 63}:
        return Change(0, varies & ~Varies.BY_VARIABLE_STEP | Varies.BY_WRAPAROUND)
    if mnemonic == "and" and varies == Varies.BY_WRAPAROUND:
        return Change(0, varies)
    if mnemonic.startswith("cmov") and len(value.inputs) == 3:
        first, second, _ = value.inputs
        if not change_of(combine((first.linear, 1), (second.linear, -1))):
            return Change(first.change.step, varies | Varies.BY_WRAPAROUND)
    return Change(0, varies | Varies.IRREGULARLY)


def _union(flags: Iterable[Varies]) -> Varies:
    union = Varies(0)
    for flag in flags:
        union |= flag
    return union
