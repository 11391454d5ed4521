"""Writing sampled stacks to the trace.

Each distinct stack gets an id and a label. The label holds the innermost frame and the id of the
stack that called it, so a sample is a single record however deep its stack is.
"""

import functools
import itertools
import os
import re
import site
import sysconfig
from typing import NamedTuple

from kprof.common.files import PACKAGE_DIRECTORY
from kprof.common.text import installed_path
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

MAX_STACKS = 200_000  # past this, a new stack is recorded as its deepest known caller
_THREAD_FILE = "<thread>"  # the file of the frame at the root of each stack, which names the thread
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        PACKAGE_DIRECTORY,
    )
)
_EMPTY_STACK = engine.Span(fmt.FRAME, "", 0, "")


class _Stack(NamedTuple):
    caller: int  # a stack id, or 0 at the root
    # In pyinstrument's format: the name, file and first line, separated by \0. Attributes follow,
    # each after a \1: "c" and a class's name, or "l" and the current line.
    frame: str
    span: engine.Span  # holds the label


class StackTable:
    """Interns stacks, and emits samples of them. Stack ids start at 1."""

    def __init__(self) -> None:
        self._ids: dict[tuple[int, str], int] = {}  # by caller and frame
        self._stacks: dict[int, _Stack] = {}
        self._next_id = itertools.count(1)
        # The epoch in which each stack was last written. A new trace file starts a new epoch, and
        # needs its own copy.
        self._written_epoch: dict[int, int] = {}

    def write(self, frames: list[str], is_main: bool, epoch: int) -> int:
        """Emit a sample, and return its stack's id.

        `frames` has the thread's name, and then its frames from the outermost to the innermost.
        """
        # Without their numbers, the threads of a pool share one name.
        thread = re.sub(r"\d+", "N", frames[0].partition("\0")[0])
        stack_id = 0
        for frame in (f"{thread}\0{_THREAD_FILE}\0{is_main:d}", *map(_without_line, frames[1:])):
            callee_id = self._ids.get((stack_id, frame)) or self._add(stack_id, frame)
            if not callee_id:
                break
            stack_id = callee_id
            if self._written_epoch.get(stack_id) != epoch:
                self._written_epoch[stack_id] = epoch
                engine.emit(fmt.CALLER, self._stacks[stack_id].span, (), epoch, _no_event)
        engine.emit(fmt.SAMPLE, self._stacks[stack_id].span, (), epoch, _no_event)
        return stack_id

    def caller_of(self, stack_id: int) -> int:
        return self._stacks[stack_id].caller

    def frames_of(self, stack_id: int) -> list[str]:
        """Return a stack's frames in pyinstrument's format, outermost first."""
        frames = []
        while stack_id:
            stack = self._stacks[stack_id]
            frames.append(stack.frame)
            stack_id = stack.caller
        return frames[::-1]

    def _add(self, caller: int, frame: str) -> int:
        """Intern the stack in which `caller` calls `frame`. Return its id, or 0 at the limit."""
        if caller and len(self._stacks) >= MAX_STACKS:
            return 0
        location, *attributes = frame.split("\1")
        name, file, line = location.rsplit("\0", 2)
        class_prefix = "".join(f"{text[1:]}." for text in attributes if text.startswith("c"))
        stack_id = next(self._next_id)
        label = f"{stack_id} {'library' if _is_library(file) else 'own'} {class_prefix}{name}"
        span = engine.Span(fmt.FRAME, label, caller, file, max(int(line), 0))
        self._stacks[stack_id] = _Stack(caller, frame, span)
        return self._ids.setdefault((caller, frame), stack_id)  # another thread may have added it


def restart_interval(epoch: int) -> None:
    """Emit an empty sample, so that this thread's next sample covers only the time from now."""
    if epoch:
        engine.emit(fmt.SAMPLE, _EMPTY_STACK, (), epoch, _no_event)


@functools.lru_cache(maxsize=8192)
def _without_line(frame: str) -> str:
    """Remove the current line from a frame, so that all samples of a function share a stack."""
    return re.sub(r"\x01l-?\d+", "", frame)


def _is_library(file: str) -> bool:
    """Return whether `file` is part of Python or of an installed package, and not the program's."""
    if installed_path(file):  # in any environment, such as one that Spack puts on PYTHONPATH
        return True
    return file.startswith((*_LIBRARY_FOLDERS, "<frozen", "<built-in", "<attrs", _THREAD_FILE))


def _no_event(*_: int) -> None:
    """Stands in for the function that builds a listener's event: listeners get no samples."""
