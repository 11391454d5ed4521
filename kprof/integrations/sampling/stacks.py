"""Writing stacks to the trace. Each distinct one is a label, which names the one that called it."""

import functools
import itertools
import os
import re
import site
import sysconfig
from typing import NamedTuple

from kprof.common.text import installed_path
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

MAX_STACKS = 200_000  # past it, a new stack counts as its deepest known caller
_THREAD_FILE = "<thread>"
_KPROF = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        _KPROF,
    )
)
_RESTART = engine.Span(fmt.FRAME, "", 0, "")


class _Stack(NamedTuple):
    caller: int
    frame: str  # as pyinstrument spells it
    span: engine.Span


class Stacks:
    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}
        self._stacks: dict[int, _Stack] = {}
        self._next = itertools.count(1)
        self._written_at: dict[int, int] = {}  # the epoch: a new file starts a new one

    def write(self, frames: list[str], is_main: bool, epoch: int) -> int:
        """Emit a sample, and return the number of its stack. `frames` starts with the thread."""
        thread = re.sub(r"\d+", "N", frames[0].partition("\0")[0])  # so that a pool's are one
        number = 0
        for frame in (f"{thread}\0{_THREAD_FILE}\0{is_main:d}", *map(_without_line, frames[1:])):
            deeper = self._numbers.get((number, frame)) or self._add(number, frame)
            if not deeper:
                break
            number = deeper
            if self._written_at.get(number) != epoch:
                self._written_at[number] = epoch
                engine.emit(fmt.CALLER, self._stacks[number].span, (), epoch, _no_event)
        engine.emit(fmt.SAMPLE, self._stacks[number].span, (), epoch, _no_event)
        return number

    def caller_of(self, number: int) -> int:
        return self._stacks[number].caller

    def frames_of(self, number: int) -> list[str]:
        frames = []
        while number:
            number, frame, _ = self._stacks[number]
            frames.append(frame)
        return frames[::-1]

    def _add(self, caller: int, frame: str) -> int:
        if caller and len(self._stacks) >= MAX_STACKS:
            return 0
        place, *attributes = frame.split("\1")
        name, file, line = place.rsplit("\0", 2)
        owner = "".join(f"{one[1:]}." for one in attributes if one.startswith("c"))
        number = next(self._next)
        text = f"{number} {'library' if _is_library(file) else 'own'} {owner}{name}"
        span = engine.Span(fmt.FRAME, text, caller, file, max(int(line), 0))
        self._stacks[number] = _Stack(caller, frame, span)
        return self._numbers.setdefault((caller, frame), number)


def restart(epoch: int) -> None:
    """Say that this thread's next sample stands for the time from now."""
    if epoch:
        engine.emit(fmt.SAMPLE, _RESTART, (), epoch, _no_event)


@functools.lru_cache(maxsize=8192)
def _without_line(frame: str) -> str:
    return re.sub(r"\x01l-?\d+", "", frame)


def _is_library(file: str) -> bool:
    if installed_path(file):  # as another environment's is, which Spack puts on PYTHONPATH
        return True
    return file.startswith((*_LIBRARIES, "<frozen", "<built-in", "<attrs", _THREAD_FILE))


def _no_event(*_: int) -> None:
    """No listener has a route for samples."""
