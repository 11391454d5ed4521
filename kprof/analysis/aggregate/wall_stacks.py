"""The wall time of each Python stack in one file, from the line sampler's samples.

This is what `--sample` reports. A thread is either running or blocked, so the weights of its CPU
samples and its waiting samples add up to its wall time, less any time that it waited for a core.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, valid_samples

_MAX_FRAMES = 4096  # more than the sampler records, so only a damaged file reaches this
_MAX_BRANCHES = 2000  # a branch with less than 1/2000 of the time is merged into its caller

#: The FUNCTION labels of a Python stack, outermost first.
FunctionStack: TypeAlias = tuple[Label, ...]


class WallStack(NamedTuple):
    """The time that one Python stack took in one span."""

    functions: FunctionStack
    span: Label | None  # the innermost span that was open
    is_main_thread: bool
    wall_ns: int


class CallStacks(NamedTuple):
    """The whole Python stacks of a process, with the wall time of each."""

    #: Nanoseconds, by whether the stack is the main thread's and by the stack.
    wall_ns: dict[tuple[bool, FunctionStack], int]
    sample_count: int
    cpu_ns: int


class WallStacks:
    """Adds up the samples of one file. `labels` is its reader's growing dictionary."""

    def __init__(self, labels: Mapping[int, Label]) -> None:
        self._labels = labels
        # By the labels of the Python stack and of the call path, and whether on the main thread.
        self._wall_ns: Counter[tuple[int, int, bool]] = Counter()
        self._sample_count = 0
        self._cpu_ns = 0

    def add(self, samples: Batch) -> None:
        """Add STACK_SAMPLE records."""
        # A pool's worker only repeats the stack of the thread that launched its loop.
        samples, weights, counts = valid_samples(samples[samples.flags & fmt.SAMPLE_BORROWED == 0])
        columns = (samples.label, samples.field(PARENT), samples.flags, weights)
        for stack, path, flags, weight_ns in zip(*(each.tolist() for each in columns), strict=True):
            self._wall_ns[stack, path, bool(flags & fmt.SAMPLE_MAIN_THREAD)] += weight_ns
            if not flags & fmt.SAMPLE_WAITING:
                self._cpu_ns += weight_ns
        self._sample_count += int(counts.sum())

    def __iter__(self) -> Iterator[WallStack]:
        """Yield the sums so far, except those of threads that run no Python."""
        for (stack, path, is_main_thread), wall_ns in self._wall_ns.items():
            if functions := self._functions_of(stack):
                span = (
                    self._labels.get(self._labels[path].last_label)
                    if path in self._labels
                    else None
                )
                yield WallStack(functions, span, is_main_thread, wall_ns)

    def call_stacks(self) -> CallStacks:
        """Return the stacks without their spans, with each tiny branch merged into its caller.

        That keeps a pyinstrument session small, although it lists every frame of every stack.
        """
        by_depth: defaultdict[int, Counter[tuple[bool, FunctionStack]]] = defaultdict(Counter)
        for stack in self:
            by_depth[len(stack.functions)][stack.is_main_thread, stack.functions] += stack.wall_ns
        min_ns = sum(level.total() for level in by_depth.values()) / _MAX_BRANCHES
        kept: dict[tuple[bool, FunctionStack], int] = {}
        has_kept_callee: set[tuple[bool, FunctionStack]] = set()
        for depth in range(max(by_depth, default=0), 0, -1):
            level = by_depth.pop(depth, Counter())
            for key, wall_ns in level.items():
                is_main_thread, functions = key
                if wall_ns >= min_ns or key in has_kept_callee or depth == 1:
                    kept[key] = wall_ns
                else:
                    by_depth[depth - 1][is_main_thread, functions[:-1]] += wall_ns
            has_kept_callee = {
                (is_main_thread, functions[:-1])
                for is_main_thread, functions in has_kept_callee | (level.keys() & kept.keys())
            }
        return CallStacks(kept, self._sample_count, self._cpu_ns)

    def _functions_of(self, stack: int) -> FunctionStack:
        functions = []
        for frame in _frames_of(stack, self._labels):
            function = self._labels.get(frame.parent)
            if (
                frame.category == fmt.PYTHON_FRAME
                and function
                and function.category == fmt.FUNCTION
            ):
                functions.append(function)
        return tuple(reversed(functions))


def _frames_of(stack: int, labels: Mapping[int, Label]) -> Iterator[Label]:
    """Yield the labels of the frames of the STACK label `stack`, innermost first."""
    for _ in range(_MAX_FRAMES):
        link = labels.get(stack)
        if link is None or link.category != fmt.STACK:
            return
        if frame := labels.get(link.last_label):
            yield frame
        stack = link.parent
