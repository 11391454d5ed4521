"""The sampled time of each loop in compiled code, and whether it ran vector instructions.

A sample counts for the innermost loop on its stack. The loops that LLVM made of one loop in the
source are then put together again, by the line of the branch that ends them.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kprof.analysis.lines.frames import Frame
from kprof.analysis.lines.hot_loops import MIN_SHARE, Diagnosis, HotLoop, HotLoops, LoopKey
from kprof.analysis.lines.profile import Attribution
from kprof.analysis.lines.resolver import frames_in_object
from kprof.analysis.loops import obstacles
from kprof.analysis.loops.control_flow import ControlFlow, MachineLoop
from kprof.analysis.loops.cost import SampledIteration
from kprof.analysis.loops.data_flow import Iteration
from kprof.analysis.loops.instructions import Instruction, disassemble
from kprof.analysis.loops.obstacles import Found
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.symbols.compiled import CompiledObject, MachineCode
from kprof.common.numba_names import USER, array_layouts

_MAX_FUNCTION_BYTES = 256 << 10  # a larger function is not disassembled
_MAX_FILE_BYTES = 2 << 20  # of all the functions that are disassembled for one trace file
_MAX_LOOP_INSTRUCTIONS = 1000  # a longer loop gets a verdict, but no reasons
_MAX_DETAILED_LOOPS = 100  # likewise, only a file's hottest loops get reasons
# A loop is short if this share of its time goes to entering it and to its last few iterations.
_SHORT_LOOP_OVERHEAD = 0.15
# LLVM can overcome these, as with `fastmath`. If the loop has a vector version, it did.
_VECTORISABLE = (Obstacle.SUM, Obstacle.SUM_IN_ARRAY, Obstacle.MIN_MAX)
# A vector loop does these for one element at a time.
_ELEMENTWISE = (Obstacle.CALL, Obstacle.INTEGER_DIVISION)
_VECTOR_MATH_PREFIX = "__svml_"  # Intel's library, which numba uses if it is installed

_Address = tuple[CompiledObject, int]


class _Stack(NamedTuple):
    addresses: tuple[_Address, ...]  # of its compiled frames, innermost first
    frame: Frame  # its innermost frame of the program


class _Totals:
    """The samples of one loop in machine code."""

    def __init__(self) -> None:
        self.cpu_ns = 0
        self.samples: Counter[int] = Counter()  # by the offset of the instruction
        self.frames: Counter[Frame] = Counter()  # the time, by the program's innermost frame


class LoopSamples:
    """The samples that one trace file has in compiled code."""

    def __init__(self) -> None:
        self._cpu_ns: Counter[_Stack] = Counter()
        self._samples: Counter[_Stack] = Counter()
        self._functions: dict[tuple[CompiledObject, int], _Function | None] = {}
        self._bytes_left = _MAX_FILE_BYTES

    def add(self, addresses: Sequence[_Address], to: Attribution, cpu_ns: int, count: int) -> None:
        """Add `count` samples of one stack, given its compiled frames, innermost first."""
        # Time in BLAS, `memset` or the allocator says nothing about the loop that calls them.
        is_loops_work = not to.library_function or to.library_function.library == "libm"
        if addresses and to.function and is_loops_work:
            stack = _Stack(
                tuple(addresses), to.function._replace(line=to.line[1] if to.line else 0)
            )
            self._cpu_ns[stack] += cpu_ns
            self._samples[stack] += count

    def hot_loops(self, total_cpu_ns: int) -> HotLoops:
        """Return the loops of the functions that have a notable part of `total_cpu_ns`."""
        by_function: Counter[Frame] = Counter()
        for stack, cpu_ns in self._cpu_ns.items():
            by_function[stack.frame._replace(line=0)] += cpu_ns
        totals: defaultdict[_Function, defaultdict[MachineLoop, _Totals]]
        totals = defaultdict(lambda: defaultdict(_Totals))
        for stack, cpu_ns in self._cpu_ns.most_common():
            if by_function[stack.frame._replace(line=0)] < MIN_SHARE * total_cpu_ns:
                continue
            for compiled, offset in stack.addresses:
                if not (function := self._function_at(compiled, offset)):
                    break
                instruction = function.flow.instruction_at(offset)
                if loop := function.flow.block_of(instruction).loop:
                    sums = totals[function][loop]
                    sums.cpu_ns += cpu_ns
                    sums.samples[instruction.offset] += self._samples[stack]
                    sums.frames[stack.frame] += cpu_ns
                    break
        times = sorted(sums.cpu_ns for loops in totals.values() for sums in loops.values())
        min_detailed_ns = (
            times[-_MAX_DETAILED_LOOPS - 1] + 1 if len(times) > _MAX_DETAILED_LOOPS else 0
        )
        result = HotLoops()
        for function, loops in totals.items():
            for key, hot_loop in function.source_loops(dict(loops), min_detailed_ns):
                result.add(key, hot_loop)
        return result

    def _function_at(self, compiled: CompiledObject, offset: int) -> "_Function | None":
        """Return the function at `offset`, or None if it cannot be disassembled."""
        if not (code := compiled.machine_code_at(offset)):
            return None
        if (compiled, code.offset) not in self._functions:
            function = None
            if len(code.code) <= min(_MAX_FUNCTION_BYTES, self._bytes_left):
                self._bytes_left -= len(code.code)
                if instructions := disassemble(code.code, code.offset):
                    function = _Function(compiled, code, instructions)
            self._functions[compiled, code.offset] = function
        return self._functions[compiled, code.offset]


class _Function:
    """A disassembled function."""

    def __init__(
        self, compiled: CompiledObject, code: MachineCode, instructions: list[Instruction]
    ) -> None:
        self._compiled, self._symbol = compiled, code.symbol
        self.flow = ControlFlow(instructions)
        has_frame_pointer = any(each[2:] == ("mov", "rbp, rsp") for each in instructions[:2])
        self._stack_registers = ("rsp", "rbp") if has_frame_pointer else ("rsp",)
        # The live viewer asks again at each refresh.
        self._iteration = functools.cache(self._follow_iteration)
        self._place = functools.cache(self._find_place)
        self._vector_bytes = functools.cache(self._find_vector_bytes)

    def source_loops(
        self, totals: dict[MachineLoop, _Totals], min_detailed_ns: int
    ) -> Iterator[tuple[LoopKey, HotLoop]]:
        """Yield the samples of each loop in machine code, with the key of its source loop."""
        keys = {loop: self._key(loop, sums) for loop, sums in totals.items()}
        longest_ns = {
            (keys[loop], bool(self._vector_bytes(loop))): totals[loop].cpu_ns
            for loop in sorted(totals, key=lambda loop: totals[loop].cpu_ns)
        }
        for loop, sums in totals.items():
            key = keys[loop]
            inner_ns = sum(totals[each].cpu_ns for each in loop.children if each in totals)
            if inner_ns > sums.cpu_ns:
                continue  # its time is mostly the cost of entering the inner loops
            is_main = sums.cpu_ns == longest_ns[key, bool(self._vector_bytes(loop))]
            diagnosis = self._diagnose(
                loop, totals, in_detail=is_main and sums.cpu_ns >= min_detailed_ns
            )
            lines = {each.line for each in sums.frames if each.file == key.file and each.line}
            vector_ns = sums.cpu_ns if diagnosis.vector_bytes else 0
            samples = sums.samples.total()
            yield (
                key,
                HotLoop(sums.cpu_ns, vector_ns, samples, frozenset(lines), diagnosis, sums.cpu_ns),
            )

    def _key(self, loop: MachineLoop, sums: _Totals) -> LoopKey:
        # A loop in numba's own code, such as a sort, goes by the line that called it.
        place = self._place(loop)
        frame = place[-1] if place else max(sorted(sums.frames), key=sums.frames.__getitem__)
        number = 0 if frame.line else loop.blocks[0].order
        return LoopKey(frame.file, frame.line, frame.function, frame.first_line, number)

    def _find_place(self, loop: MachineLoop) -> list[Frame]:
        """Return the frames of a loop's `for` or `while` line, which has the branch that ends it.

        They are outermost first. There are none if no line of the program is in the loop.
        """
        ends = (block.instructions[-1] for block in (*loop.exits, *loop.latches))
        for instructions in (ends, loop.instructions):
            stacks = (frames_in_object(self._compiled, each.offset) for each in instructions)
            if places := [frames for frames in stacks if frames and frames[-1].line]:
                return min(places, key=lambda frames: (len(frames), frames[-1].line))
        return []

    def _frame_at(self, instruction: Instruction) -> Frame | None:
        frames = frames_in_object(self._compiled, instruction.offset)
        return frames[-1] if frames else None

    def _follow_iteration(self, loop: MachineLoop) -> Iteration:
        return Iteration(loop, self._stack_registers)

    def _calls(self, loop: MachineLoop) -> dict[Instruction, str | None]:
        """Return a loop's calls of scalar functions, with the names of those that are known."""
        calls = (each for each in loop.instructions if each.mnemonic == "call")
        names = {each: self._compiled.callee_at(each.offset + each.size - 1) for each in calls}
        return {c: n for c, n in names.items() if not (n and n.startswith(_VECTOR_MATH_PREFIX))}

    def _find_vector_bytes(self, loop: MachineLoop) -> int:
        return 0 if self._calls(loop) else obstacles.vector_bytes(loop)

    def _diagnose(
        self, loop: MachineLoop, totals: Mapping[MachineLoop, _Totals], in_detail: bool
    ) -> Diagnosis:
        """Diagnose a loop. Only `in_detail` is its data flow followed, which takes longer."""
        instructions, calls = loop.instructions, self._calls(loop)
        end = loop.latches[0].instructions[-1]
        end_frames = self._compiled.frames_at(end.offset)
        found = [Found(Obstacle.CALL, call) for call in calls]
        found += [Found(Obstacle.INNER_LOOP, end)] if loop.children else []
        diagnosis = Diagnosis(
            vector_bytes=self._vector_bytes(loop),
            obstacles={},
            callee=next(filter(None, calls.values()), None),
            is_numbas=not end_frames or end_frames[0].role != USER,
            layouts=array_layouts(self._symbol),
        )
        if in_detail and self._compiled.bitcode and self._was_left_scalar(loop):
            frames = filter(None, map(self._frame_at, instructions))
            places = tuple(sorted({(each.file, each.line) for each in frames if each.line}))
            diagnosis = diagnosis._replace(bitcode=self._compiled.bitcode, places=places)
        if loop.children or not in_detail or len(instructions) > _MAX_LOOP_INSTRUCTIONS:
            return diagnosis._replace(obstacles=self._locate(found))
        iteration = self._iteration(loop)
        sampled = SampledIteration(loop, iteration, totals[loop].samples)
        overhead_share = self._overhead_share(loop, totals)
        if not diagnosis.vector_bytes:
            found += obstacles.find_obstacles(loop, iteration)
            if overhead_share >= _SHORT_LOOP_OVERHEAD and not calls:
                found.append(Found(Obstacle.SHORT_LOOP, end))
            if obstacles.is_partly_vector(loop):
                found = [each for each in found if each.obstacle in _ELEMENTWISE] or found
            elif any(map(self._vector_bytes, self._other_versions(loop))):
                # LLVM did vectorise it. Its checks at run time then chose the scalar version.
                found = [each for each in found if each.obstacle not in _VECTORISABLE]
                has_stores = any(access.is_store for access in iteration.accesses)
                found = found or [
                    Found(Obstacle.OVERLAP if has_stores else Obstacle.SHORT_LOOP, end)
                ]
        return diagnosis._replace(
            obstacles=self._locate(found),
            is_strided=bool(obstacles.strided_accesses(iteration)),
            has_fastmath=any(each.mnemonic.startswith(("vfm", "vfnm")) for each in instructions),
            vector_gain=0 if diagnosis.vector_bytes else sampled.vector_gain(),
            load_share=sampled.load_share(),
            memory_share=sampled.memory_share(),
            overhead_share=overhead_share,
            bytes_per_cycle=sampled.bytes_per_cycle(),
        )

    def _was_left_scalar(self, loop: MachineLoop) -> bool:
        """Whether this is an innermost loop, with a line, of which LLVM made no vector version."""
        if loop.children or not self._place(loop) or obstacles.is_partly_vector(loop):
            return False
        return not any(map(self._vector_bytes, (loop, *self._other_versions(loop))))

    def _other_versions(self, loop: MachineLoop) -> list[MachineLoop]:
        """Return the other loops that come from the same source loop, sampled or not."""
        others = [each for each in self.flow.loops if each is not loop and not each.children]
        if not self._place(loop):
            others = [each for each in others if each.parent is loop.parent]
        # One line can have several loops, as in `np.sum(a * b)`, so compare what they compute too.
        others = [each for each in others if _operations_of(each) == _operations_of(loop)]
        return [each for each in others if self._place(each) == self._place(loop)]

    def _overhead_share(self, loop: MachineLoop, totals: Mapping[MachineLoop, _Totals]) -> float:
        """Return the share of a loop's time that goes to entering it and to its remainder."""
        versions = [each for each in self._other_versions(loop) if each.runs_with(loop)]
        own = totals[loop]
        unrolled = [each for each in versions if _work_of(each) >= 2 * _work_of(loop) > 0]
        if any(self._vector_bytes(each) == self._vector_bytes(loop) for each in unrolled):
            return 1  # this is the remainder, so there were too few iterations for the main part
        remainders = (each for each in versions if _work_of(each) < _work_of(loop))
        overhead_ns = sum(totals[each].cpu_ns for each in remainders if each in totals)
        if loop.parent and loop.parent in totals:
            # The outer loop's other lines do work of their own.
            places = (self._place(each)[-1:] for each in (loop, loop.parent))
            lines = {0, *(frame.line for frames in (own.frames, *places) for frame in frames)}
            outer_ns = sum(ns for at, ns in totals[loop.parent].frames.items() if at.line in lines)
            inner_ns = sum(totals[each].cpu_ns for each in loop.parent.children if each in totals)
            overhead_ns += outer_ns * own.cpu_ns // inner_ns
        return overhead_ns / (own.cpu_ns + overhead_ns)

    def _locate(self, found: Iterable[Found]) -> dict[Obstacle, list[Frame]]:
        """Return the distinct frames of each kind of obstacle, as far as they are known."""
        frames: dict[Obstacle, list[Frame]] = {}
        for obstacle, instruction, divisions in found:
            frame = self._frame_at(instruction)
            lines = {each.line if each else 0 for each in map(self._frame_at, divisions)}
            if frame and frame.line and lines and lines.isdisjoint((0, frame.line)):
                obstacle = Obstacle.EARLY_EXIT  # the program's own test, on a line of its own
            known = frames.setdefault(obstacle, [])
            if frame and frame not in known:
                known.append(frame)
        return frames


def _work_of(loop: MachineLoop) -> int:
    """Count a loop's arithmetic and memory instructions, which unrolling repeats."""
    return sum(bool(each.float_operation) or " ptr " in each.operands for each in loop.instructions)


def _operations_of(loop: MachineLoop) -> set[str | None]:
    return {each.float_operation for each in loop.instructions}
