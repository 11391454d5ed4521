"""Hiding kprof's `with` blocks from numba, in its copy of the bytecode.

numba lifts a `with` block out of its function, which fails for `raise`, for several exits, and
when inlining. Python already calls `__exit__` on every path out of a block. So the instruction
that enters the block becomes one of kprof's, its exception handler is dropped, and what is left is
plain calls.
"""

import copy
import dis
from collections.abc import Collection
from typing import Any

from numba.core.bytecode import ByteCodeInst

OPNAME = "KPROF_ENTER"
# Python 3.14 spells out what earlier versions do in one instruction.
_SPELLED_OUT = "BEFORE_WITH" not in dis.opmap
_ENTRY = (
    ["COPY", "LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL"]
    if _SPELLED_OUT
    else ["BEFORE_WITH"]
)


def find_blocks(bytecode: Any) -> dict[int, list[Any]]:
    """Return the instructions that enter each `with` block, by the offset of the last of them."""
    instructions = list(bytecode.table.values())
    names = [instruction.opname for instruction in instructions]
    return {
        instructions[at + len(_ENTRY) - 1].offset: instructions[at : at + len(_ENTRY)]
        for at, name in enumerate(names)
        if name == _ENTRY[0] and names[at : at + len(_ENTRY)] == _ENTRY
    }


def without_blocks(bytecode: Any, offsets: Collection[int]) -> Any:
    """Return a copy in which the blocks at `offsets` are entered by kprof's instruction."""
    changed = copy.copy(bytecode)
    changed.table = copy.copy(bytecode.table)
    for offset, entry in find_blocks(bytecode).items():
        if offset not in offsets:
            continue
        for old in entry:
            new = ByteCodeInst(old.offset, dis.opmap["NOP"], None, old.next)
            new.lineno, changed.table[old.offset] = old.lineno, new
        new.opname = OPNAME
        handler = changed.find_exception_entry(entry[-1].next).target
        outer = changed.find_exception_entry(entry[0].offset)
        changed.exception_entries = tuple(
            each if each.target != handler else outer._replace(start=each.start, end=each.end)
            for each in changed.exception_entries
            if each.target != handler or outer
        )
    return changed


def trace_entry(runner: Any, state: Any, instruction: Any) -> None:
    """The instruction's effect on the stack: the manager becomes an exit function and a result."""
    manager, leave, result = state.pop(), state.make_temp(), state.make_temp()
    state.append(instruction, manager=manager, leave=leave, result=result)
    state.push(leave)
    if _SPELLED_OUT:
        state.push(state.make_null())
    state.push(result)
