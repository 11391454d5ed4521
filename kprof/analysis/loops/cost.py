"""Estimating how much of a scalar loop's time vector instructions would save."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping

from kprof.analysis.loops.control_flow import Block, MachineLoop
from kprof.analysis.loops.data_flow import Iteration, Varies
from kprof.analysis.loops.instructions import Instruction
from kprof.analysis.loops.obstacles import carried_chain

# Round figures for x86-64 cores of the last ten years.
_SCALAR_INSTRUCTIONS_PER_CYCLE = 4
_VECTOR_INSTRUCTIONS_PER_CYCLE = 3
_LATENCY_CYCLES = 3  # of a floating-point addition or multiplication
# The cycles for which an element occupies the divider, in a scalar instruction and in a vector.
# The keys are the operation, and "d" or "s" for double or single precision.
_DIVIDER_CYCLES = {
    ("div", "d"): (4, 2),
    ("div", "s"): (3, 0.65),
    ("sqrt", "d"): (5, 2.5),
    ("sqrt", "s"): (3, 0.75),
}
_MAX_GAIN = 0.8  # loads from the cache limit the simplest vector loops
_MIN_BRANCH_SHARE = 0.2  # of a loop's samples, for its conditional code to count as often run

# A loop whose data is in the cache can have this share of its samples just after its loads.
_CACHED_LOAD_SHARE = 0.12
# Much of the time that memory needs is hidden behind the scalar arithmetic, and shows only once
# that is faster. These are the measured ratios of that time to the stalls that are visible.
_MEMORY_PER_LOAD_STALL = 3.0
_MEMORY_PER_UNEVEN_STALL = 1.8


class SampledIteration:
    """An innermost loop, with the number of `samples` at the offset of each instruction."""

    def __init__(self, loop: MachineLoop, iteration: Iteration, samples: Mapping[int, int]) -> None:
        self._loop, self._iteration = loop, iteration
        self._instructions = loop.instructions
        # A sample has the address of the next instruction, so the time belongs to the one before.
        self._samples: Counter[Instruction] = Counter()
        for block in loop.blocks:
            for index, instruction in enumerate(block.instructions):
                previous = block.instructions[max(index - 1, 0)]
                self._samples[previous] += samples.get(instruction.offset, 0)
        self._total = max(self._samples.total(), 1)
        chains = (carried_chain(location, iteration) for location in iteration.final)
        #: The longest sequence of floating-point operations that the next iteration waits for.
        self._chain = max(
            (
                [i for value in chain if (i := value.instruction) and i.is_scalar_arithmetic]
                for chain in chains
            ),
            key=len,
            default=[],
        )

    def vector_gain(self) -> float:
        """Return the share of the time that vector code would save, if memory kept up with it."""
        vector_cycles = max(
            len(self._instructions) / _VECTOR_INSTRUCTIONS_PER_CYCLE / self._lanes(),
            sum(_divider_cycles(each)[1] for each in self._instructions),
        )
        return min(max(1 - vector_cycles / self._scalar_cycles(), 0), _MAX_GAIN)

    def load_share(self) -> float:
        """Return the share of the samples that were waiting for a load."""
        return self._share(self._plain_loads())

    def memory_share(self) -> float:
        """Return the share of the time that the loop would still need for its memory traffic."""
        # Even from the cache, a load has its part of the cycles in which instructions are issued.
        load_cycles = len(self._plain_loads()) / _SCALAR_INSTRUCTIONS_PER_CYCLE
        cached_share = max(load_cycles / self._scalar_cycles(), _CACHED_LOAD_SHARE)
        by_loads = _MEMORY_PER_LOAD_STALL * (self.load_share() - cached_share)
        return min(max(by_loads, _MEMORY_PER_UNEVEN_STALL * self._unevenness(), 0), 1)

    def bytes_per_cycle(self) -> float:
        """Return the rate at which the loop would go through its arrays, if memory kept up."""
        sizes = {
            frozenset(each.address.items()): each.size
            for each in self._iteration.accesses
            if each.change.step or Varies.BY_VARIABLE_STEP in each.change.varies
        }
        return sum(sizes.values()) / self._scalar_cycles()

    def _scalar_cycles(self) -> float:
        """Estimate the cycles of an iteration whose data is in the cache."""
        # Scalar code skips a branch that is not taken, whereas vector code computes both sides.
        runs = {each: share for block, share in self._runs.items() for each in block.instructions}
        cycles = max(
            sum(runs.values()) / _SCALAR_INSTRUCTIONS_PER_CYCLE,
            sum(runs[each] for each in self._chain) * _LATENCY_CYCLES,
            sum(share * _divider_cycles(each)[0] for each, share in runs.items()),
        )
        # LLVM declines a loop that has several divisions under a condition, whatever branches cost.
        skipped = sum(any(_divider_cycles(each)) for each, share in runs.items() if share < 1)
        if skipped > len(self._conditions):
            return cycles
        targets = {successor for block in self._conditions for successor in block.successors}
        mispredicted = self._share([each for block in targets for each in block.instructions[:2]])
        return cycles / (1 - min(mispredicted, _MAX_GAIN))

    def _branches_on_data(self, block: Block) -> bool:
        """Whether the data decides between two paths through the loop at the end of a block."""
        is_fork = sum(each.loop is self._loop for each in block.successors) == 2
        return is_fork and Varies.WITH_DATA in self._iteration.conditions[block].change.varies

    @functools.cached_property
    def _conditions(self) -> list[Block]:
        """The blocks that end in a condition on the data, other than a zero check."""
        # A zero check is two jumps, of which the second leaves the loop.
        checks = {block for block in self._loop.exits if len(block.instructions) == 1}
        forks = filter(self._branches_on_data, self._loop.blocks)
        return [block for block in forks if checks.isdisjoint(block.successors)]

    @functools.cached_property
    def _runs(self) -> dict[Block, float]:
        """The share of the iterations in which each block runs, as far as it can be guessed."""
        runs = dict.fromkeys(self._loop.blocks, 0.0) | {self._loop.blocks[0]: 1.0}
        for block in self._loop.blocks:
            runs[block] = min(runs[block], 1)
            for successor in block.successors:
                if successor in runs and successor.order > block.order:
                    runs[successor] += runs[block] / (2 if self._branches_on_data(block) else 1)
        conditional = [each for each in runs if runs[each] < 1 and len(each.instructions) > 1]
        if (
            self._share([i for block in conditional for i in block.instructions])
            < _MIN_BRANCH_SHARE
        ):
            runs |= dict.fromkeys(conditional, 0.0)
        return runs

    def _plain_loads(self) -> set[Instruction]:
        """Return the loads, apart from those that are slow wherever their data comes from."""
        accesses = self._iteration.accesses
        loads = {each.instruction for each in accesses if each.change and not each.is_store}
        return {each for each in loads.difference(self._chain) if not any(_divider_cycles(each))}

    def _unevenness(self) -> float:
        """Return the share of an unrolled sum's samples that some of its steps have in excess.

        The steps take equally long, unless one has to wait for a new cache line.
        """
        steps = len(self._chain)
        loads = {each.instruction for each in self._iteration.accesses}
        if steps < 2 or not loads.issuperset(self._chain):
            return 0
        excess = sum(max(self._share([each]) - 1 / steps, 0) for each in self._chain)
        by_chance = math.sqrt((steps - 1) / (2 * math.pi * self._total))
        return math.sqrt(max(excess**2 - by_chance**2, 0))

    def _share(self, instructions: Collection[Instruction]) -> float:
        return sum(self._samples[each] for each in instructions) / self._total

    def _lanes(self) -> int:
        """Return the number of elements that a vector would hold."""
        arithmetic = [each.mnemonic for each in self._instructions if each.is_scalar_arithmetic]
        is_single = arithmetic and all(mnemonic.endswith("s") for mnemonic in arithmetic)
        is_sse = any(not mnemonic.startswith("v") for mnemonic in arithmetic)
        # LLVM prefers vectors of 32 bytes, even on most processors that have AVX-512.
        return (16 if is_sse else 32) // (4 if is_single else 8)


def _divider_cycles(instruction: Instruction) -> tuple[float, float]:
    key = instruction.float_operation or "", instruction.mnemonic[-1]
    return _DIVIDER_CYCLES.get(key, (0, 0))
