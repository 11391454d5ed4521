"""Bytecode as a list that can be edited, and back."""

import copy
import dis
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
}
_ENDS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_SUBSCRIPT = 26  # BINARY_OP's argument, from Python 3.14
_FLAGGED_ATTRIBUTES = sys.version_info >= (3, 12)
#: Whether the empty slot of a call's `self` is pushed before the function, or after it.
NULL_COMES_FIRST = sys.version_info < (3, 13)


@dataclass(eq=False)
class Op:
    """An instruction. `value` is its variable, name or constant."""

    name: str
    arg: int = 0
    value: Any = None
    line: int = 0
    target: "Op | None" = None
    is_target: bool = False

    @property
    def falls_through(self) -> bool:
        return not self.name.startswith(_ENDS)

    @property
    def is_subscript(self) -> bool:
        return self.name == "BINARY_SUBSCR" or (self.name, self.arg) == ("BINARY_OP", _SUBSCRIPT)

    @property
    def pushes_self(self) -> bool:
        """Whether this load also fills the slot that a call has for `self`."""
        flagged = self.name == "LOAD_GLOBAL" or (self.name == "LOAD_ATTR" and _FLAGGED_ATTRIBUTES)
        return self.name == "LOAD_METHOD" or bool(flagged and self.arg & 1)

    def stack_effect(self, jump: bool) -> int:
        code = dis.opmap[self.name]
        return dis.stack_effect(code, self.arg if code >= dis.HAVE_ARGUMENT else None, jump=jump)


class Listing:
    """Jumps and handlers refer to instructions, so edit those in place and never remove one."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.ops: list[Op] = []
        at: dict[int, Op] = {}
        offsets, jumps, line = [], [], code.co_firstlineno
        bytecode: Any = dis.Bytecode(code)
        for each in bytecode:
            offsets.append(each.offset)
            line = each.positions.lineno or line
            if each.opname == "EXTENDED_ARG":
                continue
            if each.opname in _PAIRS:  # these have room only for small indices
                pair = zip(_PAIRS[each.opname], each.argval, strict=True)
                new = [Op(name, 0, value, line) for name, value in pair]
            else:
                new = [Op(each.opname, each.arg or 0, each.argval, line)]
            if each.opcode in dis.hasjrel:
                jumps.append(new[0])
            at.update(dict.fromkeys(offsets, new[0]))
            offsets.clear()
            self.ops += new
        for op in jumps:
            op.target = at[op.value]
            op.target.is_target = True
        self._handlers = [
            (at[entry.start], at.get(entry.end), at[entry.target], entry.depth << 1 | entry.lasti)
            for entry in bytecode.exception_entries
        ]

    def copy(self) -> "Listing":
        twins: dict[Any, Any] = {None: None} | {op: replace(op) for op in self.ops}
        other = copy.copy(self)
        other.ops = [twins[op] for op in self.ops]
        other._handlers = [(twins[a], twins[b], twins[c], d) for a, b, c, d in self._handlers]
        for op in other.ops:
            op.target = twins[op.target]
        return other

    def assemble(self, ops: Sequence[Op], **changes: Any) -> CodeType:
        """Return the code, with `ops` for its instructions and `changes` to its attributes."""
        code = self.code.replace(**changes)
        slots = list(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))
        names = list(code.co_names)
        args = {}
        for op in ops:
            args[op] = slots.index(op.value) if dis.opmap[op.name] in _VARIABLES else op.arg
            if op.name == "LOAD_GLOBAL":
                names += [op.value] * (op.value not in names)
                args[op] = names.index(op.value) << 1 | op.arg & 1

        sizes = None
        while sizes != (sizes := [len(_encoded(op, args[op])) // 2 for op in ops]):
            starts = dict(zip([*ops, None], itertools.accumulate(sizes, initial=0), strict=True))
            for op, size in zip(ops, sizes, strict=True):  # a longer jump can move other targets
                if op.target:
                    args[op] = abs(starts[op.target] - starts[op] - size)
        table = bytearray()
        for first, after, handler, depth in self._handlers:
            mark = len(table)
            for number in (starts[first], starts[after] - starts[first], starts[handler], depth):
                groups = _six_bits(number)[::-1]
                table += bytes([*(group | 64 for group in groups[:-1]), groups[-1]])
            table[mark] |= 128
        return code.replace(
            co_code=b"".join(_encoded(op, args[op]) for op in ops),
            co_names=tuple(names),
            co_linetable=bytes(_line_table(ops, sizes or [], code.co_firstlineno)),
            co_exceptiontable=bytes(table),
        )


def _encoded(op: Op, arg: int) -> bytes:
    code = dis.opmap[op.name]
    caches: Any = vars(dis)["_inline_cache_entries"]
    *high, low = arg.to_bytes(max(1, (arg.bit_length() + 7) // 8), "big")
    prefix = [byte for part in high for byte in (dis.EXTENDED_ARG, part)]
    padding = caches.get(op.name, 0) if isinstance(caches, dict) else caches[code]
    return bytes([*prefix, code, low]) + bytes(2 * padding)


def _six_bits(number: int) -> list[int]:
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _line_table(ops: Sequence[Op], sizes: Sequence[int], line: int) -> Iterator[int]:
    """Yield entries of the kind that has a line and no columns. Each covers up to eight words."""
    for op, size in zip(ops, sizes, strict=True):
        for left in range(size, 0, -8):
            change, line = op.line - line, op.line
            groups = _six_bits(abs(change) << 1 | (change < 0))
            yield 128 | 13 << 3 | min(left, 8) - 1
            yield from (group | 64 for group in groups[:-1])
            yield groups[-1]


def calls_of(ops: Sequence[Op], index: int) -> list[Op]:
    """Return the instructions that call what `ops[index]` loads, or none if it has another use.

    There can be several: the compiler copies a short last block into each branch.
    """
    places = {op: place for place, op in enumerate(ops)}
    start = index + 1 + (not NULL_COMES_FIRST and ops[index + 1].name == "PUSH_NULL")
    following = ops[index + 1]
    if following.is_target or following.target or following.name in ("LOAD_ATTR", "LOAD_METHOD"):
        return []
    found, seen, pending = [], set(), [(start, 0)]
    while pending:
        place, depth = pending.pop()  # how many values are above the function
        if place in seen:
            continue
        seen.add(place)
        op = ops[place]
        if op.name == "PRECALL" and depth == op.arg:
            found += [op, ops[place + 1]]
        elif (
            op.name in ("CALL", "CALL_KW")
            and "PRECALL" not in dis.opmap
            and (depth == op.arg + (op.name == "CALL_KW"))
        ):
            found.append(op)
        elif depth + op.stack_effect(False) < 0 or not (op.falls_through or op.target):
            return []
        else:
            if op.target:
                pending.append((places[op.target], depth + op.stack_effect(True)))
            if op.falls_through:
                pending.append((place + 1, depth + op.stack_effect(False)))
    return found


def keywords_of(listing: Listing, call: Op) -> tuple[str, ...]:
    """Return the names of a call's keyword arguments."""
    before = listing.ops[listing.ops.index(call) - 1]
    named = before.name == "KW_NAMES" or call.name == "CALL_KW"
    return tuple(listing.code.co_consts[before.arg]) if named else ()
