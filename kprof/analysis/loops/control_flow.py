"""Finding the loops in a function's machine code."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Sequence

from kprof.analysis.loops.instructions import Instruction

# The search for a function's loops gives up after this many blocks. Real code needs far fewer.
_MAX_STEPS = 500_000


class Block:
    """A basic block: instructions that always run together."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.successors: list[Block] = []
        self.predecessors: list[Block] = []
        self.order = -1  # its position in reverse postorder; -1 if it cannot be reached
        self.loop: MachineLoop | None = None  # the innermost loop that it is in


class MachineLoop:
    """A loop in machine code. LLVM often makes several of one loop in the source.

    There may be a vector version, an unrolled scalar one, and one for the remaining iterations.
    """

    def __init__(self, blocks: list[Block], latches: list[Block]) -> None:
        self.blocks = blocks  # in reverse postorder, so the header is first
        self.latches = latches  # the blocks that go back to the header
        self.parent: MachineLoop | None = None
        self.children: list[MachineLoop] = []

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        """Its instructions, without those of the loops inside it."""
        return [each for block in self.blocks if block.loop is self for each in block.instructions]

    @functools.cached_property
    def exits(self) -> list[Block]:
        """Its blocks that can leave it."""
        inside = set(self.blocks)
        return [block for block in self.blocks if not inside.issuperset(block.successors)]

    def runs_with(self, other: "MachineLoop") -> bool:
        """Whether one of two loops can follow the other, in one iteration of any outer loop."""
        first, second = sorted((self.blocks[0], other.blocks[0]), key=lambda block: block.order)
        seen, pending = {first}, [first]
        while pending:
            block = pending.pop()
            later = {each for each in block.successors if block.order < each.order <= second.order}
            pending += later - seen
            seen |= later
        return second in seen


class ControlFlow:
    """The blocks and the loops of one function, given its instructions in order."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._instructions = instructions
        self._offsets = [each.offset for each in instructions]
        self._block_at = _split_into_blocks(instructions)
        self.loops = _find_loops(_reverse_postorder(self._block_at[self._offsets[0]]))

    def instruction_at(self, offset: int) -> Instruction:
        """Return the instruction that includes `offset`, which must be in the function."""
        return self._instructions[bisect.bisect_right(self._offsets, offset) - 1]

    def block_of(self, instruction: Instruction) -> Block:
        return self._block_at[instruction.offset]


def _split_into_blocks(instructions: Sequence[Instruction]) -> dict[int, Block]:
    """Return the block of each instruction, by its offset."""
    targets = {each.jump_target for each in instructions}
    block_at, blocks = {}, list[Block]()
    previous = None
    for each in instructions:
        if not previous or previous.is_jump or not previous.falls_through or each.offset in targets:
            blocks.append(Block())
        blocks[-1].instructions.append(each)
        block_at[each.offset], previous = blocks[-1], each
    for block in blocks:
        last = block.instructions[-1]
        for offset in (last.jump_target, last.offset + last.size if last.falls_through else None):
            if offset is not None and offset in block_at:
                block.successors.append(block_at[offset])
                block_at[offset].predecessors.append(block)
    return block_at


def _reverse_postorder(entry: Block) -> list[Block]:
    """Return the blocks that can be reached, and set their `order`."""
    finished, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        block, successors = stack[-1]
        if successor := next((each for each in successors if each not in seen), None):
            seen.add(successor)
            stack.append((successor, iter(successor.successors)))
        else:
            finished.append(stack.pop()[0])
    for order, block in enumerate(reversed(finished)):
        block.order = order
    return finished[::-1]


def _find_loops(blocks: list[Block]) -> list[MachineLoop]:
    """Return the loops, outer ones first, and set each block's `loop`.

    In reverse postorder, only the edge that closes a loop goes backwards. The loop is its header,
    and the later blocks that can reach that edge.
    """
    latches = defaultdict(list)
    for block in blocks:
        for successor in block.successors:
            if successor.order <= block.order:
                latches[successor].append(block)
    loops, steps = [], 0
    for header in filter(latches.__contains__, blocks):
        body, pending = {header}, list(latches[header])
        while pending:
            block = pending.pop()
            if block not in body and block.order > header.order:
                body.add(block)
                pending += block.predecessors
        if (steps := steps + len(body)) > _MAX_STEPS:
            for block in blocks:
                block.loop = None
            return []
        loop = MachineLoop(sorted(body, key=lambda block: block.order), latches[header])
        if header.loop:
            loop.parent = header.loop
            header.loop.children.append(loop)
        for block in body:
            block.loop = loop
        loops.append(loop)
    return loops
