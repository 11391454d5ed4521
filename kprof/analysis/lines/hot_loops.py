"""The hot loops of compiled code: their time and their diagnosis, summed over processes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kprof.analysis.lines.frames import Frame
from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.schema import CompiledLoop
from kprof.common.text import installed_path

if TYPE_CHECKING:
    from kprof.analysis.loops.remarks import Remarks
    from kprof.analysis.symbols.compiled import Bitcode

MIN_SHARE = 0.01  # of the CPU time, for a loop to be listed
_MIN_SAMPLES = 5


class LoopKey(NamedTuple):
    """A loop in the source."""

    file: str  # "" if unknown
    line: int  # 0 if the function has no line tables
    function: str
    first_line: int  # of the function
    number: int  # tells apart the loops of a function without line tables


class Diagnosis(NamedTuple):
    """What the instructions and LLVM say about the version of a loop that took the most time."""

    vector_bytes: int  # 0 if it is scalar
    #: Each obstacle, with the program's innermost frame at each place where it is.
    obstacles: Mapping[Obstacle, Sequence[Frame]]
    callee: str | None  # the function that it calls, if that is an obstacle and has a name
    is_numbas: bool  # the loop is in numba's implementation of a function such as `np.sum`
    layouts: tuple[tuple[int, str], ...]  # the dimensions and layout of each array argument
    is_strided: bool = False
    has_fastmath: bool = False  # it has instructions that LLVM uses only under `fastmath`
    # These are shares of the loop's time. See `SampledIteration`.
    vector_gain: float = 0
    load_share: float = 0
    memory_share: float = 0
    overhead_share: float = 0  # spent outside the main part of the loop
    bytes_per_cycle: float = 0  # that it loads and stores, if its data is in the cache
    #: The module that has the loop, if it was saved and LLVM left the loop scalar.
    bitcode: "Bitcode | None" = None
    places: tuple[tuple[str, int], ...] = ()  # with `bitcode`, its instructions' files and lines
    remark: str | None = None  # what LLVM said about the loop, in its own words
    remarked_obstacle: Obstacle | None = None  # the one of `obstacles` that the remark names

    @property
    def reasons(self) -> list[str]:
        """The obstacles' names: first the one that LLVM gave, then the others, weightiest first."""
        found = (each for each in Obstacle if each in self.obstacles)
        return [each.value for each in sorted(found, key=lambda x: x != self.remarked_obstacle)]


class HotLoop(NamedTuple):
    """The samples of one loop in the source, without those of the loops inside it."""

    cpu_ns: int
    vector_ns: int
    samples: int
    lines: frozenset[int]  # the sampled lines in its own file
    diagnosis: Diagnosis
    diagnosed_ns: int  # the time of the version that `diagnosis` describes

    @property
    def is_vector(self) -> bool:
        return 2 * self.vector_ns > self.cpu_ns

    def merged(self, other: "HotLoop") -> "HotLoop":
        main = max(self, other, key=lambda each: each.diagnosed_ns)
        if self.diagnosed_ns == other.diagnosed_ns:  # the order of merging must not matter
            main = max(self, other, key=lambda each: repr(each.diagnosis))
        return main._replace(
            cpu_ns=self.cpu_ns + other.cpu_ns,
            vector_ns=self.vector_ns + other.vector_ns,
            samples=self.samples + other.samples,
            lines=self.lines | other.lines,
        )


class HotLoops:
    """The loops of some processes. Merging is exact, and its order does not matter."""

    def __init__(self) -> None:
        # A loop's vector and scalar versions stay apart, so that each keeps its diagnosis.
        self._loops: dict[tuple[LoopKey, bool], HotLoop] = {}

    def add(self, key: LoopKey, loop: HotLoop) -> None:
        earlier = self._loops.get((key, loop.is_vector))
        self._loops[key, loop.is_vector] = earlier.merged(loop) if earlier else loop

    def merge(self, other: "HotLoops") -> None:
        for (key, _), loop in other._loops.items():
            self.add(key, loop)

    def hottest(self, total_cpu_ns: int) -> list[tuple[LoopKey, HotLoop]]:
        """Return the loops that have enough of `total_cpu_ns` to be listed, longest first."""
        loops: dict[LoopKey, HotLoop] = {}
        for (key, _), loop in sorted(self._loops.items(), key=lambda item: item[0]):
            if scalar := loops.get(key):
                both = scalar.merged(loop)
                loop = both._replace(diagnosis=(loop if both.is_vector else scalar).diagnosis)
            loops[key] = loop
        min_ns = MIN_SHARE * total_cpu_ns
        hot = (x for x in loops.items() if x[1].cpu_ns >= min_ns and x[1].samples >= _MIN_SAMPLES)
        return sorted(hot, key=lambda item: (-item[1].cpu_ns, item[0]))


def with_remark(key: LoopKey, loop: HotLoop, remarks: "Remarks") -> HotLoop:
    """Return `loop` with the reason that LLVM gave for leaving it scalar, if there is one."""
    diagnosis = loop.diagnosis
    if not diagnosis.bitcode or diagnosis.bitcode.digest not in remarks:
        return loop
    from kprof.analysis.loops.remarks import explain

    # LLVM may place a loop on a line of its body.
    places, on_module = {(key.file, key.line), *diagnosis.places}, remarks[diagnosis.bitcode.digest]
    on_lines = [each for each in on_module if (each.loop_file, each.loop_line) in places]
    if not (explained := explain(on_lines, diagnosis.obstacles)):
        return loop
    remark, obstacle = explained
    obstacles = dict(diagnosis.obstacles)
    if obstacle and obstacle not in obstacles:
        is_own = not installed_path(remark.file)
        frame = Frame(key.function, remark.file, key.first_line, remark.line, True, is_own, "")
        obstacles[obstacle] = [frame] if remark.line else []
    return loop._replace(
        diagnosis=diagnosis._replace(
            obstacles=obstacles, remark=remark.text, remarked_obstacle=obstacle
        )
    )


def summary_entry(key: LoopKey, loop: HotLoop) -> CompiledLoop:
    return CompiledLoop(
        file=key.file or None,
        line=key.line or None,
        function=key.function,
        vector=loop.is_vector,
        self_ns=loop.cpu_ns,
        vector_ns=loop.vector_ns,
        samples=loop.samples,
        lines=sorted(loop.lines),
        vector_bits=8 * loop.diagnosis.vector_bytes or None,
        reasons=loop.diagnosis.reasons,
        remark=loop.diagnosis.remark,
        callee=loop.diagnosis.callee,
    )
