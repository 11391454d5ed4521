"""Hides kprof's `with` blocks from numba, by editing numba's copy of the bytecode.

numba moves a `with` block into a separate function, which fails for `raise`, for blocks with
several exits, and when inlining. Python's bytecode already calls `__exit__` on every path out of a
block. So the instruction that enters the block is replaced by a custom one, `OPNAME`, and the
block's exception handler is dropped. What is left is plain calls.
"""

import copy
import dis
from collections.abc import Collection
from typing import Any

from numba.core.bytecode import ByteCodeInst

OPNAME = "KPROF_ENTER"
# Python 3.14 enters a block with several instructions, where earlier versions use one.
_HAS_LONG_ENTRY = "BEFORE_WITH" not in dis.opmap
_ENTRY_OPNAMES = (
    ["COPY", "LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL"]
    if _HAS_LONG_ENTRY
    else ["BEFORE_WITH"]
)


def find_blocks(bytecode: Any) -> dict[int, list[Any]]:
    """Return the instructions that enter each `with` block, by the offset of the last of them."""
    instructions = list(bytecode.table.values())
    names = [instruction.opname for instruction in instructions]
    blocks = {}
    for start in range(len(instructions)):
        end = start + len(_ENTRY_OPNAMES)
        if names[start:end] == _ENTRY_OPNAMES:
            blocks[instructions[end - 1].offset] = instructions[start:end]
    return blocks


def without_blocks(bytecode: Any, offsets: Collection[int]) -> Any:
    """Return a copy in which the blocks at `offsets` are entered by kprof's instruction."""
    changed = copy.copy(bytecode)
    changed.table = copy.copy(bytecode.table)
    for offset, entry in find_blocks(bytecode).items():
        if offset not in offsets:
            continue
        for old in entry:
            new = ByteCodeInst(old.offset, dis.opmap["NOP"], None, old.next)
            new.lineno = old.lineno
            changed.table[old.offset] = new
        new.opname = OPNAME
        # Code that the block's handler covered goes to the enclosing handler, if there is one.
        handler = changed.find_exception_entry(entry[-1].next).target
        outer = changed.find_exception_entry(entry[0].offset)
        entries = []
        for covered in changed.exception_entries:
            if covered.target != handler:
                entries.append(covered)
            elif outer:
                entries.append(outer._replace(start=covered.start, end=covered.end))
        changed.exception_entries = tuple(entries)
    return changed


def trace_entry(runner: Any, state: Any, instruction: Any) -> None:
    """Model the instruction's effect on the stack, for numba's data flow analysis.

    It pops the context manager, and pushes the exit function and the result of `__enter__`.
    """
    manager, exit_function, result = state.pop(), state.make_temp(), state.make_temp()
    state.append(instruction, manager=manager, exit_function=exit_function, result=result)
    state.push(exit_function)
    if _HAS_LONG_ENTRY:
        state.push(state.make_null())
    state.push(result)
