"""The sampled time of each line and function, and the rules by which a sample is attributed.

A sample's self time goes to its innermost frame of the program: one in the program's own files,
or in compiled code. Time in a library therefore counts for the line that called the library.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from kprof.analysis.lines.frames import Frame, entry_point, plain_name
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Function, Line, NativeTime, RowTime
from kprof.common.text import installed_path

#: With fewer samples than this, the standard error of a self time is over 30%.
MIN_CERTAIN_SAMPLES = 10
# The most entries that a summary lists.
MAX_LINES = 10_000
MAX_FUNCTIONS = 5_000
MAX_PARTS = 20  # of one entry's `native`, and of its `rows`

# A thread that is blocked in one of these libraries or functions is waiting for workers.
_POOL_LIBRARIES = ("concurrent", "multiprocessing", "joblib", "dask")
_JOINS = (("threading", "Thread.join"), ("queue", "Queue.join"))
# Other packages are built from the small operations of these. A line that calls such a package has
# none of those operations in it, so their time is named for the function that the line called.
_BUILDING_BLOCKS = ("NumPy", "pandas", "Arrow", "libc")
# These only pass the program's calls on, so the native function says more than theirs would.
_WRAPPER_LIBRARIES = ("numpy", "numba", "kprof", *_POOL_LIBRARIES)
# On a column, these are the line's own choice, and may have a cheaper form.
_COSTLY_UFUNCS = ("power", "float_power", "hypot", "fmod", "remainder")

_Key = TypeVar("_Key", "LineKey", Frame)


class LineKey(NamedTuple):
    file: str
    line: int
    compiled: bool


class ImportKey(NamedTuple):
    """A line of the program that caused an import, and the function that it called."""

    file: str
    line: int
    called: str


class LibraryCall(NamedTuple):
    """A line of the program, and the function of an installed package that it called."""

    file: str
    line: int
    called: Frame


class Attribution(NamedTuple):
    """What the samples of one stack count for. A function is a frame whose `line` is 0."""

    lines: dict[LineKey, Frame]  # every line on the stack, with a frame that is on that line
    functions: set[Frame]  # every function that gets total time
    line: LineKey | None  # gets the self time; None if the innermost frame of the program has none
    function: Frame | None  # the innermost function of the program, which gets the self time
    library_function: Frame | None  # where that time went, if it left the program
    # What the line's time is listed under: `library_function`, or the package's function that the
    # line called if the native code is only an implementation detail of that.
    called: Frame | None = None
    library_frames: Sequence[Frame] = ()  # the Python frames below `function`, outermost first


def attribute(frames: Sequence[Frame], native: Frame | None) -> Attribution:
    """Attribute a stack, given its `frames` outermost first. `native`, if any, is the last."""
    if not any(frame.is_program for frame in frames):
        innermost = _function_of(frames[-1]) if frames else None
        return Attribution({}, set(map(_function_of, frames)), None, None, innermost)
    lines: dict[LineKey, Frame] = {}
    functions = set()
    line = function = library_function = None
    library_frames: Sequence[Frame] = ()
    callers = frames[:-1] if native else frames
    for is_program, group in itertools.groupby(callers, lambda frame: frame.is_program):
        if is_program:
            for frame in group:
                function, library_function, library_frames = _function_of(frame), None, ()
                functions.add(function)
                line = None
                if frame.file and frame.line:
                    line = LineKey(frame.file, frame.line, frame.compiled)
                    lines.setdefault(line, function)
        elif function:  # of the frames in a library, only the one that the program called is listed
            library_frames = tuple(group)
            library_function = _function_of(entry_point(library_frames))
            functions.add(library_function)
    if native:
        functions.add(native)
    called = native or library_function
    if native and library_function and _is_built_from(library_function, native):
        called = library_function
    library_function = native or library_function
    return Attribution(lines, functions, line, function, library_function, called, library_frames)


def _is_built_from(function: Frame, native: Frame) -> bool:
    """Whether `native` is a detail of how a package's Python `function` works."""
    if not installed_path(function.file) or function.library in _WRAPPER_LIBRARIES:
        return False
    if native.library == "Python":  # its built-in functions
        return native.function not in ("garbage collection", "waiting for the GIL")
    if function.library == "pandas" and native.function in _COSTLY_UFUNCS:
        return False
    return native.library in _BUILDING_BLOCKS


def _innermost_in_package(called: Frame, frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost named function of the package that a line called, if it is of interest.

    The insides of NumPy, pandas and the like are not: the line itself chose their operations.
    """
    if not installed_path(called.file) or called.library in _WRAPPER_LIBRARIES + _BUILDING_BLOCKS:
        return None
    for frame in reversed(frames):
        if frame.library == called.library and not frame.function.endswith(">"):  # as <listcomp>
            return _function_of(frame)
    return None


def _function_of(frame: Frame) -> Frame:
    function, file, first_line, _, *rest = frame
    return Frame._make((function, file, first_line, 0, *rest))


def _waits_for_workers(called: Frame | None) -> bool:
    """Whether a thread that is blocked in the library function `called` is waiting for workers."""
    return called is not None and (
        called.library in _POOL_LIBRARIES or (called.library, called.function) in _JOINS
    )


class _Times:
    """The sums of one line or function, in nanoseconds."""

    def __init__(self) -> None:
        self.self_ns = self.total_ns = self.waiting_ns = self.samples = 0
        self.waiting_for_workers_ns = 0
        self.by_row: dict[RowKey, int] = {}  # of the self time
        self.by_library_function: dict[tuple[str, str], int] = {}  # by name and library
        self.in_python: Counter[tuple[str, str]] = Counter()  # of that, in their Python code

    def add_self_time(self, cpu_ns: int, samples: int, row: RowKey | None) -> None:
        self.self_ns += cpu_ns
        self.samples += samples
        if row:
            self.by_row[row] = self.by_row.get(row, 0) + cpu_ns

    def add_waiting_time(self, waiting_ns: int, for_workers_ns: int) -> None:
        self.waiting_ns += waiting_ns
        self.waiting_for_workers_ns += for_workers_ns

    def add_library_time(self, name: tuple[str, str], cpu_ns: int) -> None:
        self.by_library_function[name] = self.by_library_function.get(name, 0) + cpu_ns

    def merge(self, other: "_Times") -> None:
        self.add_self_time(other.self_ns, other.samples, None)
        self.total_ns += other.total_ns
        self.add_waiting_time(other.waiting_ns, other.waiting_for_workers_ns)
        for row, cpu_ns in other.by_row.items():
            self.by_row[row] = self.by_row.get(row, 0) + cpu_ns
        for name, cpu_ns in other.by_library_function.items():
            self.add_library_time(name, cpu_ns)
        self.in_python.update(other.in_python)

    def rows(self) -> list[RowTime]:
        ranked = sorted(self.by_row.items(), key=lambda item: (-item[1], item[0]))
        return [
            RowTime(name=row.name, kind=row.kind, space=row.space, self_ns=cpu_ns)
            for row, cpu_ns in ranked[:MAX_PARTS]
        ]

    def native(self) -> list[NativeTime]:
        ranked = sorted(self.by_library_function.items(), key=lambda item: (-item[1], item[0]))
        return [
            NativeTime(
                name=name, library=library, ns=cpu_ns, python_ns=self.in_python[name, library]
            )
            for (name, library), cpu_ns in ranked[:MAX_PARTS]
        ]


class LineProfile:
    """The sums of some samples. Merging is exact, and its order does not matter."""

    def __init__(self) -> None:
        #: The sums that have the names of the keys of `schema.Sampling`.
        self.totals: Counter[str] = Counter()
        #: The CPU time of each row, with that of the spans inside it.
        self.cpu_by_row: Counter[RowKey] = Counter()
        #: The CPU time of importing libraries, which no line's own times include.
        self.import_ns: Counter[ImportKey] = Counter()
        #: The CPU time of calls into packages, by the innermost function of the package.
        self.library_ns: Counter[tuple[LibraryCall, Frame]] = Counter()
        self._lines: defaultdict[LineKey, _Times] = defaultdict(_Times)
        self._functions: defaultdict[Frame, _Times] = defaultdict(_Times)
        # The first line and the name of the function that each line is in. A line with a lambda or
        # a comprehension is in several, and the outermost, which sorts first, is kept.
        self._function_at: dict[LineKey, tuple[int, str]] = {}

    @property
    def line_keys(self) -> Iterable[LineKey]:
        """The lines that have any time."""
        return self._lines.keys()

    def self_ns_by_line(self) -> Counter[tuple[str, int]]:
        """Return the self time of each file and line."""
        result: Counter[tuple[str, int]] = Counter()
        for key, times in self._lines.items():
            result[key.file, key.line] += times.self_ns
        return result

    def add_cpu_time(self, to: Attribution, cpu_ns: int, samples: int, row: RowKey | None) -> None:
        """Add a number of `samples` of one stack. `row` is that of the innermost open span."""
        for line, function in to.lines.items():
            self._lines[line].total_ns += cpu_ns
            self._note_function(line, (function.first_line, function.function))
        for function in to.functions:
            self._functions[function].total_ns += cpu_ns
        for function in filter(None, (to.function, to.library_function)):
            self._functions[function].add_self_time(cpu_ns, samples, row)
        if to.line:
            times = self._lines[to.line]
            times.add_self_time(cpu_ns, samples, row)
            if called := to.called:
                name = plain_name(called.function, called.library), called.library
                times.add_library_time(name, cpu_ns)
                if called.file and called == to.library_function:
                    times.in_python[name] += cpu_ns
                if inner := _innermost_in_package(called, to.library_frames):
                    call = LibraryCall(to.line.file, to.line.line, called)
                    self.library_ns[call, inner] += cpu_ns

    def add_import_time(self, to: Attribution, cpu_ns: int) -> None:
        """Add time in which a line of the program imported a library."""
        if to.line and to.called:
            self.import_ns[ImportKey(to.line.file, to.line.line, to.called.function)] += cpu_ns

    def add_waiting_time(self, to: Attribution, waiting_ns: int) -> None:
        """Add time for which a thread was off the CPU."""
        for_workers_ns = waiting_ns if _waits_for_workers(to.library_function) else 0
        self.totals["waiting_for_workers_ns"] += for_workers_ns
        for function in filter(None, (to.function, to.library_function)):
            self._functions[function].add_waiting_time(waiting_ns, for_workers_ns)
        if to.line:
            function = to.lines[to.line]
            self._lines[to.line].add_waiting_time(waiting_ns, for_workers_ns)
            self._note_function(to.line, (function.first_line, function.function))

    def merge(self, other: "LineProfile", new_paths: Mapping[str, str] | None = None) -> None:
        """Add the sums of `other`. `new_paths` has replacements for some of its files' paths."""
        self.totals.update(other.totals)
        self.cpu_by_row.update(other.cpu_by_row)
        self.import_ns.update(other.import_ns)
        self.library_ns.update(other.library_ns)
        for line, times in other._lines.items():
            function_at = other._function_at[line]
            if new_paths and line.file in new_paths:
                line = line._replace(file=new_paths[line.file])
            self._lines[line].merge(times)
            self._note_function(line, function_at)
        for function, times in other._functions.items():
            if new_paths and function.file in new_paths:
                function = function._replace(file=new_paths[function.file])
            self._functions[function].merge(times)

    def lines(self, texts: dict[tuple[str, int], str]) -> list[Line]:
        """Return the summary's `lines`. `texts` has their source, by file and line."""
        return [
            Line(
                file=key.file,
                line=key.line,
                function=self._function_at[key][1],
                compiled=key.compiled,
                self_ns=times.self_ns,
                total_ns=times.total_ns,
                waiting_ns=times.waiting_ns,
                native=times.native(),
                source=texts.get((key.file, key.line)),
                samples=times.samples,
                uncertain=times.samples < MIN_CERTAIN_SAMPLES,
                rows=times.rows(),
                waiting_for_workers_ns=times.waiting_for_workers_ns,
            )
            for key, times in _longest(self._lines, MAX_LINES)
        ]

    def functions(self) -> list[Function]:
        """Return the summary's `functions`."""
        return [
            Function(
                name=frame.function,
                file=frame.file or None,
                line=frame.first_line or None,
                compiled=frame.compiled,
                self_ns=times.self_ns,
                total_ns=times.total_ns,
                waiting_ns=times.waiting_ns,
                library=None if frame.is_program else frame.library,
                has_lines=frame.is_program and bool(frame.file) and not frame.lacks_line_tables,
                samples=times.samples,
                uncertain=times.samples < MIN_CERTAIN_SAMPLES,
                rows=times.rows(),
                waiting_for_workers_ns=times.waiting_for_workers_ns,
            )
            for frame, times in _longest(self._functions, MAX_FUNCTIONS)
        ]

    def _note_function(self, line: LineKey, function: tuple[int, str]) -> None:
        self._function_at[line] = min(function, self._function_at.get(line, function))


def _longest(entries: dict[_Key, _Times], limit: int) -> list[tuple[_Key, _Times]]:
    """Return the `limit` entries with the most time of any kind, longest self time first."""
    items = list(entries.items())
    if len(items) > limit:
        items.sort(key=lambda item: (-item[1].total_ns - item[1].waiting_ns, item[0]))
        del items[limit:]
    items.sort(key=lambda item: (-item[1].self_ns, -item[1].waiting_ns, -item[1].total_ns, item[0]))
    return items
