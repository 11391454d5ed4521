"""Turning the labels of a sample's Python and native stacks into frames with names and lines.

The labels are untrusted. A chain of them ends at a reference that is missing, of the wrong
category or part of a cycle, so a damaged stack is only shorter.
"""

import enum
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from kprof.analysis.lines import pickled
from kprof.analysis.lines.frames import Frame, library_of, placeholder
from kprof.analysis.symbols.compiled import USER, CompiledObject
from kprof.analysis.symbols.libraries import LibraryFrame, LibrarySymbols
from kprof.analysis.symbols.native_stack import NativeFrame, NativeName, is_idle_pool, name_stack
from kprof.common.text import installed_path
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.reader import Reader

# The longest stacks and call paths that are read. The sampler records none that is longer.
_MAX_PYTHON_FRAMES = 1024
_MAX_NATIVE_FRAMES = 256
MAX_SPANS = 256
_MAX_CACHED_STACKS = 20_000  # of each kind; a full cache is emptied
_FRAMES_FOR_A_NAME = 16  # how many of a native caller's own callers can affect its name
# Cython makes code objects, but never runs them. A frame can seem to be in one if it took the
# address of a module's code, which is freed as soon as the import ends.
_CYTHON_SUFFIXES = (".pyx", ".pxd", ".pxi")


class Activity(enum.Enum):
    """What a sampled thread was doing."""

    WORK = "work"
    IMPORT = "import"  # importing a library; the program's own modules count as work
    COMPILE = "compile"
    IDLE = "idle"  # a pool's worker was spinning while it waited for work


#: The sampler keeps no frames from inside an import or a compilation, so one frame stands for them.
ACTIVITY_FRAMES = {
    Activity.IMPORT: placeholder("(importing)"),
    Activity.COMPILE: placeholder("(compiling)"),
    Activity.IDLE: placeholder("(idle)"),
}
UNKNOWN_FRAME = placeholder("(unknown)")


class Stack(NamedTuple):
    """A resolved sample."""

    #: Outermost first: the Python frames, the compiled ones, and then `native` if there is one.
    #: Without Python, as in a C++ program, the callers of `native` are there too.
    frames: tuple[Frame, ...]
    activity: Activity
    #: The native function that was running, by the name that a user would recognise.
    native: Frame | None

    @property
    def shown_frames(self) -> tuple[Frame, ...]:
        """The frames for a flame graph. The last names the activity, if that is not work."""
        if self.activity in ACTIVITY_FRAMES:
            return *self.frames, ACTIVITY_FRAMES[self.activity]
        return self.frames or (UNKNOWN_FRAME,)


class _NativeStack(NamedTuple):
    symbols: list[NativeFrame]  # innermost first
    compiled: tuple[Frame, ...]  # outermost first
    function: Frame | None
    is_idle: bool


class StackResolver:
    """Resolves the stacks of the file that `reader` reads, and caches the results.

    Use it only for samples that the reader has yielded. `symbols` may be shared by a run's files.
    """

    def __init__(self, reader: Reader, symbols: LibrarySymbols | None = None) -> None:
        self._labels, self._attachments = reader.labels, reader.attachments
        trace = reader.process.trace
        self.symbols = symbols or LibrarySymbols([trace] if trace else [])
        self._objects: dict[int, CompiledObject] = {}  # by the id of the MODULE label
        self._python_frames: dict[Label, tuple[Frame, bool] | None] = {}
        self._python_stacks: dict[int, tuple[tuple[Frame, ...], bool]] = {}
        self._native_stacks: dict[int, _NativeStack] = {}

    def prefetch(self, native_stacks: Iterable[int]) -> None:
        """Look up the symbols of many native stacks at once, which reads each library only once."""
        new = set(native_stacks) - self._native_stacks.keys()
        frames = {frame for stack in new for frame in self._native_labels(stack)}
        self.symbols.symbols(filter(None, map(self._library_frame, frames)))

    def resolve(self, python_stack: int, native_stack: int, compiling: bool = False) -> Stack:
        """Resolve a sample, given its label and its FIELD_NATIVE_STACK, which is 0 or -1 if absent.

        `compiling` says that a compilation was open; see `is_compiling`.
        """
        python_frames, is_importing = self._python_stack(python_stack)
        if compiling or is_importing:
            return Stack(python_frames, Activity.COMPILE if compiling else Activity.IMPORT, None)
        native = self._native_stack(native_stack)
        frames = python_frames + native.compiled
        if native.function:
            frames = (
                *(frames or _native_callers(native.symbols, native.function)),
                native.function,
            )
        return Stack(frames, Activity.IDLE if native.is_idle else Activity.WORK, native.function)

    def is_compiling(self, path: int) -> bool:
        """Whether a sample's call path, which is its field PARENT, has a compilation in it."""
        spans = self._chain(path, fmt.PATH, MAX_SPANS)
        return any(span.category == fmt.COMPILE for span in spans)

    def compiled_addresses(self, native_stack: int) -> list[tuple[CompiledObject, int]]:
        """Return the object and offset of each compiled frame of a stack, innermost first."""
        frames = ((self._object(label), label) for label in self._native_labels(native_stack))
        return [(compiled, label.offset) for compiled, label in frames if compiled]

    def _label(self, label_id: int, category: int) -> Label | None:
        label = self._labels.get(label_id) if label_id > 0 else None
        return label if label and label.category == category else None

    def _chain(self, label_id: int, category: int, limit: int) -> list[Label]:
        """Return the labels that a STACK or a PATH links, innermost first, and at most `limit`."""
        chain, seen = [], set[int]()
        while len(seen) < limit and label_id not in seen:
            if not (link := self._label(label_id, category)):
                break
            seen.add(label_id)
            if link.last_label and (item := self._labels.get(link.last_label)):
                chain.append(item)
            label_id = link.parent
        return chain

    def _python_stack(self, stack: int) -> tuple[tuple[Frame, ...], bool]:
        """Return a Python stack's frames, outermost first, and whether it is in an import."""
        if stack not in self._python_stacks:
            if len(self._python_stacks) >= _MAX_CACHED_STACKS:
                self._python_stacks.clear()
            frames, is_importing, is_inside_own_code = [], False, True
            for label in self._chain(stack, fmt.STACK, _MAX_PYTHON_FRAMES):
                if not (resolved := self._python_frame(label)):
                    continue
                frame, imports = resolved
                frames.append(frame)
                is_inside_own_code = is_inside_own_code and not frame.own
                is_importing |= imports and is_inside_own_code
                if (
                    frame.function == "BaseProcess._bootstrap"
                    and frame.library == "multiprocessing"
                ):
                    break  # in a forked worker, the outer frames are its parent's, and never resume
            self._python_stacks[stack] = tuple(reversed(frames)), is_importing
        return self._python_stacks[stack]

    def _python_frame(self, label: Label) -> tuple[Frame, bool] | None:
        """Return a PYTHON_FRAME's frame, and whether it is part of the import system."""
        if label not in self._python_frames:
            self._python_frames[label] = None
            function = self._label(label.parent, fmt.FUNCTION)
            if (
                function
                and label.category == fmt.PYTHON_FRAME
                and not function.file.endswith(_CYTHON_SUFFIXES)
            ):
                own = bool(function.flags & fmt.FUNCTION_OWN)
                library = "" if own else library_of(function.file)
                file = pickled.file_of(function.file, function.name, function.line)
                frame = Frame(function.name, file, function.line, label.line, False, own, library)
                self._python_frames[label] = frame, bool(function.flags & fmt.FUNCTION_IMPORTS)
        return self._python_frames[label]

    def _native_labels(self, stack: int) -> list[Label]:
        chain = self._chain(stack, fmt.STACK, _MAX_NATIVE_FRAMES)
        return [label for label in chain if label.category == fmt.NATIVE_FRAME]

    def _native_stack(self, stack: int) -> _NativeStack:
        if stack not in self._native_stacks:
            if len(self._native_stacks) >= _MAX_CACHED_STACKS:
                self._native_stacks.clear()
            labels = self._native_labels(stack)
            symbols = self._symbols_of(labels)
            name = name_stack(symbols, self._called_by_compiled_code(labels, symbols))
            self._native_stacks[stack] = _NativeStack(
                symbols,
                self._compiled_stack(labels),
                _native_frame(name) if name else None,
                is_idle_pool(symbols),
            )
        return self._native_stacks[stack]

    def _symbols_of(self, labels: list[Label]) -> list[NativeFrame]:
        """Return the symbol and the library's path for each of some NATIVE_FRAME labels."""
        library_frames = [self._library_frame(label) for label in labels]
        found = self.symbols.symbols(filter(None, library_frames))
        symbols: list[NativeFrame] = []
        for label, library_frame in zip(labels, library_frames, strict=True):
            if library_frame:
                symbols.append((found[library_frame], library_frame.path))
            else:
                compiled = self._object(label)
                frames = compiled.frames_at(label.offset) if compiled else []
                symbols.append((frames[0].function if frames else None, ""))
        return symbols

    def _called_by_compiled_code(
        self, labels: list[Label], symbols: list[NativeFrame]
    ) -> str | None:
        """Return the external function that the innermost compiled function is calling, if any."""
        for depth, (label, (symbol, path)) in enumerate(zip(labels, symbols, strict=True)):
            if not path and not (symbol or "").startswith("NRT_"):  # that is numba's runtime
                compiled = self._object(label)
                return compiled.callee_at(label.offset) if compiled and depth else None
        return None

    def _compiled_stack(self, labels: list[Label]) -> tuple[Frame, ...]:
        """Return the compiled frames of a native stack's labels, outermost first."""
        frames: list[Frame] = []
        passed_library = False  # since the last compiled frame
        for label in reversed(labels):
            if called := self._compiled_frames(label):
                # The thread that launches a parallel loop also runs its body, through the pool.
                # That is one call of the function, as it is on the workers' stacks.
                if passed_library and frames and frames[-1][:3] == called[0][:3]:
                    frames.pop()
                frames += called
                passed_library = False
            elif self._library_frame(label):
                passed_library = True
        return tuple(frames)

    def _compiled_frames(self, label: Label) -> list[Frame]:
        compiled = self._object(label)
        return frames_in_object(compiled, label.offset) if compiled else []

    def _library_frame(self, label: Label) -> LibraryFrame | None:
        """Return where a NATIVE_FRAME is in a library, or None if it is not in one."""
        module = self._label(label.parent, fmt.MODULE)
        return (
            LibraryFrame(module.file, module.name, label.offset) if module and module.file else None
        )

    def _object(self, label: Label) -> CompiledObject | None:
        """Return the compiled object that a NATIVE_FRAME is in, or None if it is not in one."""
        module = label.parent
        if module not in self._objects and module in self._attachments.objects:
            self._objects[module] = CompiledObject(bytes(self._attachments.objects[module]))
        return self._objects.get(module)


def frames_in_object(compiled: CompiledObject, offset: int) -> list[Frame]:
    """Return the frames at an offset in compiled code, outermost first, without numba's own."""
    frames = []
    for function, file, first_line, line, role in reversed(compiled.frames_at(offset)):
        if role == USER:
            if lacks_tables := not file:
                file, first_line = compiled.definition_at(offset)
            library = library_of(file) if installed_path(file) else ""
            own = bool(file) and not library
            frames.append(Frame(function, file, first_line, line, True, own, library, lacks_tables))
    return frames


def _native_frame(name: NativeName) -> Frame:
    return Frame(name.name, "", 0, 0, False, False, name.library)


def _native_callers(symbols: list[NativeFrame], function: Frame) -> list[Frame]:
    """Return the callers of a native `function`, outermost first, given its whole stack."""
    starts = range(1, len(symbols))
    names = (name_stack(symbols[start : start + _FRAMES_FOR_A_NAME]) for start in starts)
    frames = [function, *(_native_frame(name) for name in names if name)]
    # Several frames in a row have one name if all but one of them only pass the call on.
    return [frame for frame, _ in itertools.groupby(frames)][:0:-1]
