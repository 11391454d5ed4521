"""Disassembles bytecode into a list of instructions that can be edited, and assembles it again."""

import copy
import dis
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

_VARIABLE_OPCODES = frozenset(dis.haslocal + dis.hasfree)
# Instructions that do the work of two, from Python 3.13.
_SUPERINSTRUCTIONS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
}
# Prefixes of the instructions after which control never reaches the next one.
_NO_FALL_THROUGH = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_SUBSCRIPT = 26  # the argument of BINARY_OP that means `a[b]`, from Python 3.14
# Whether the lowest bit of LOAD_ATTR's argument says that it loads a method.
_LOAD_ATTR_HAS_FLAG = sys.version_info >= (3, 12)
#: Whether the empty slot of a call's `self` is pushed before the function, or after it.
NULL_COMES_FIRST = sys.version_info < (3, 13)

# The line table and the exception table store numbers in groups of six bits, with these flags.
_CONTINUES = 64
_STARTS_ENTRY = 128
_NO_COLUMNS = 13  # the kind of line table entry that has only a line number


@dataclass(eq=False)
class Instruction:
    """One instruction.

    `value` is its variable, name or constant. `target` is the instruction that it jumps to, and
    `is_target` says that some instruction jumps to this one.
    """

    name: str
    arg: int = 0
    value: Any = None
    line: int = 0
    target: "Instruction | None" = None
    is_target: bool = False

    @property
    def falls_through(self) -> bool:
        return not self.name.startswith(_NO_FALL_THROUGH)

    @property
    def is_subscript(self) -> bool:
        return self.name == "BINARY_SUBSCR" or (self.name, self.arg) == ("BINARY_OP", _SUBSCRIPT)

    @property
    def pushes_self(self) -> bool:
        """Whether this load also fills the slot that a call has for `self`."""
        flagged = self.name == "LOAD_GLOBAL" or (self.name == "LOAD_ATTR" and _LOAD_ATTR_HAS_FLAG)
        return self.name == "LOAD_METHOD" or bool(flagged and self.arg & 1)

    def stack_effect(self, jump: bool) -> int:
        code = dis.opmap[self.name]
        return dis.stack_effect(code, self.arg if code >= dis.HAVE_ARGUMENT else None, jump=jump)


class Listing:
    """The instructions of a code object.

    Jumps and exception handlers refer to instructions, so edit those in place and never remove one.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.ops: list[Instruction] = []
        by_offset: dict[int, Instruction] = {}
        offsets = []  # of the current instruction and its EXTENDED_ARG prefixes
        jumps = []
        line = code.co_firstlineno
        bytecode: Any = dis.Bytecode(code)
        for instruction in bytecode:
            offsets.append(instruction.offset)
            line = instruction.positions.lineno or line
            if instruction.opname == "EXTENDED_ARG":
                continue
            # Split a superinstruction, since it has room only for small variable indices.
            if instruction.opname in _SUPERINSTRUCTIONS:
                pair = zip(_SUPERINSTRUCTIONS[instruction.opname], instruction.argval, strict=True)
                new = [Instruction(name, 0, value, line) for name, value in pair]
            else:
                new = [
                    Instruction(instruction.opname, instruction.arg or 0, instruction.argval, line)
                ]
            if instruction.opcode in dis.hasjrel:
                jumps.append(new[0])
            by_offset.update(dict.fromkeys(offsets, new[0]))
            offsets.clear()
            self.ops += new
        for op in jumps:
            op.target = by_offset[op.value]
            op.target.is_target = True
        self._handlers = [
            (
                by_offset[entry.start],
                by_offset.get(entry.end),
                by_offset[entry.target],
                entry.depth << 1 | entry.lasti,
            )
            for entry in bytecode.exception_entries
        ]

    def copy(self) -> "Listing":
        """Return a copy whose instructions can be edited without affecting this listing."""
        copies: dict[Any, Any] = {None: None} | {op: replace(op) for op in self.ops}
        other = copy.copy(self)
        other.ops = [copies[op] for op in self.ops]
        other._handlers = [(copies[a], copies[b], copies[c], d) for a, b, c, d in self._handlers]
        for op in other.ops:
            op.target = copies[op.target]
        return other

    def assemble(self, ops: Sequence[Instruction], **changes: Any) -> CodeType:
        """Return the code, with `ops` for its instructions and `changes` to its attributes."""
        code = self.code.replace(**changes)
        slots = list(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))
        names = list(code.co_names)
        args = {}
        for op in ops:
            args[op] = slots.index(op.value) if dis.opmap[op.name] in _VARIABLE_OPCODES else op.arg
            if op.name == "LOAD_GLOBAL":
                if op.value not in names:
                    names.append(op.value)
                args[op] = names.index(op.value) << 1 | op.arg & 1

        # A longer jump needs more bytes, which can move other targets. Repeat until none moves.
        sizes = [_size(op, args[op]) for op in ops]
        while True:
            starts = dict(zip([*ops, None], itertools.accumulate(sizes, initial=0), strict=True))
            for op, size in zip(ops, sizes, strict=True):
                if op.target:
                    args[op] = abs(starts[op.target] - starts[op] - size)
            previous_sizes, sizes = sizes, [_size(op, args[op]) for op in ops]
            if sizes == previous_sizes:
                break

        table = bytearray()
        for first, after, handler, depth in self._handlers:
            entry_start = len(table)
            for number in (starts[first], starts[after] - starts[first], starts[handler], depth):
                groups = _six_bit_groups(number)[::-1]
                table += bytes([*(group | _CONTINUES for group in groups[:-1]), groups[-1]])
            table[entry_start] |= _STARTS_ENTRY
        return code.replace(
            co_code=b"".join(_encoded(op, args[op]) for op in ops),
            co_names=tuple(names),
            co_linetable=bytes(_line_table(ops, sizes, code.co_firstlineno)),
            co_exceptiontable=bytes(table),
        )


def _size(op: Instruction, arg: int) -> int:
    """Return an instruction's length in code units, which are two bytes each."""
    return len(_encoded(op, arg)) // 2


def _encoded(op: Instruction, arg: int) -> bytes:
    """Return an instruction's bytes, with any EXTENDED_ARG prefixes and its inline cache."""
    code = dis.opmap[op.name]
    caches: Any = vars(dis)["_inline_cache_entries"]
    *high, low = arg.to_bytes(max(1, (arg.bit_length() + 7) // 8), "big")
    prefix = [byte for high_byte in high for byte in (dis.EXTENDED_ARG, high_byte)]
    padding = caches.get(op.name, 0) if isinstance(caches, Mapping) else caches[code]
    return bytes([*prefix, code, low]) + bytes(2 * padding)


def _six_bit_groups(number: int) -> list[int]:
    """Split a number into groups of six bits, the least significant first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _line_table(ops: Sequence[Instruction], sizes: Sequence[int], line: int) -> Iterator[int]:
    """Yield the bytes of a `co_linetable`. Each entry covers up to eight code units."""
    for op, size in zip(ops, sizes, strict=True):
        for left in range(size, 0, -8):
            change = op.line - line
            line = op.line
            groups = _six_bit_groups(abs(change) << 1 | (change < 0))
            yield _STARTS_ENTRY | (_NO_COLUMNS << 3) | (min(left, 8) - 1)
            yield from (group | _CONTINUES for group in groups[:-1])
            yield groups[-1]


def calls_of(ops: Sequence[Instruction], index: int) -> list[Instruction]:
    """Return the instructions that call the value loaded by `ops[index]`.

    The list is empty if the value has any other use. There can be several calls, because the
    compiler copies a short last block into each branch.
    """
    positions = {op: position for position, op in enumerate(ops)}
    following = ops[index + 1]
    start = index + 1
    if not NULL_COMES_FIRST and following.name == "PUSH_NULL":
        start += 1
    if following.is_target or following.target or following.name in ("LOAD_ATTR", "LOAD_METHOD"):
        return []
    # Follow every path from here. `depth` is the number of values on the stack above the function.
    calls = []
    seen = set()
    pending = [(start, 0)]
    while pending:
        position, depth = pending.pop()
        if position in seen:
            continue
        seen.add(position)
        op = ops[position]
        operands = op.arg + 1 if op.name == "CALL_KW" else op.arg  # with the tuple of keywords
        if op.name == "PRECALL" and depth == operands:
            calls += [op, ops[position + 1]]
        elif op.name in ("CALL", "CALL_KW") and "PRECALL" not in dis.opmap and depth == operands:
            calls.append(op)
        elif depth + op.stack_effect(False) < 0 or not (op.falls_through or op.target):
            return []
        else:
            if op.target:
                pending.append((positions[op.target], depth + op.stack_effect(True)))
            if op.falls_through:
                pending.append((position + 1, depth + op.stack_effect(False)))
    return calls


def keywords_of(listing: Listing, call: Instruction) -> tuple[str, ...]:
    """Return the names of a call's keyword arguments."""
    before = listing.ops[listing.ops.index(call) - 1]
    named = before.name == "KW_NAMES" or call.name == "CALL_KW"
    return tuple(listing.code.co_consts[before.arg]) if named else ()
