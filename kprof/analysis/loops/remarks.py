"""What LLVM's loop vectoriser says about the loops that it left scalar, and what that means.

The remarks are collected just after the run, and saved in the trace's folder. So reading a trace
never runs LLVM, and gives the same reasons on every machine. The file is JSON:

    {"kprof_remarks": 1, "modules": {"DIGEST": [["LOOP FILE", 8, "FILE", 9, "TEXT"]]}}

A module is listed under the SHA-256 of its bitcode. Each entry has the fields of a `Remark`.
"""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from kprof.analysis.loops.reasons import Obstacle
from kprof.analysis.symbols.compiled import Bitcode
from kprof.tracefile.directory import finished

_VERSION = 1
_TIMEOUT_SECONDS = 30
_MAX_TEXT_LENGTH = 300
_REMARK = re.compile(r"^remark: (.*?):(\d{1,9}):\d+: (.*(?:\n(?!remark: ).+)?)", re.MULTILINE)
_NOT_VECTORISED = "loop not vectorized"
_NO_GAIN = "the cost-model indicates that vectorization is not beneficial"
# These parts of a remark are about C++, or repeat its location.
_NOISE = re.compile(rf"^{_NOT_VECTORISED}: |Use #pragma .*\n?| Memory location is the same .*")

_INDEXING = (Obstacle.COMPUTED_INDEX, Obstacle.INDIRECT_INDEX, Obstacle.WRAPAROUND, Obstacle.STRIDE)
# The obstacles that a remark can stand for, by a pattern in its text. The first pattern that
# matches counts. The first obstacle is the remark's plain meaning, and the others are cases of it
# that only the instructions can show: to LLVM, numba's check for a zero divisor is an early exit.
_MEANINGS = {
    "reorder floating-point": (Obstacle.SUM,),
    "early exit|uncountable|number of loop iterations|loop may fault|control flow is not": (
        Obstacle.EARLY_EXIT,
        Obstacle.ZERO_CHECK,
    ),
    "could not be identified as reduction": (Obstacle.RECURRENCE, Obstacle.MIN_MAX),
    "loop invariant address": (Obstacle.SUM_IN_ARRAY,),
    "array bounds|indirect dependence": _INDEXING,
    "unsafe dependent memory": (Obstacle.RECURRENCE, Obstacle.SUM_IN_ARRAY, *_INDEXING),
    "call( instruction)? cannot be vectorized": (Obstacle.CALL,),
    "substituted for a select": (Obstacle.BRANCH,),
    "switch": (Obstacle.BRANCH, Obstacle.CALL, Obstacle.EARLY_EXIT),  # on a call's error status
    _NO_GAIN: (Obstacle.NO_GAIN, Obstacle.CALL, Obstacle.INTEGER_DIVISION, *_INDEXING),
}


class Remark(NamedTuple):
    """The first reason that LLVM gave for leaving a loop scalar."""

    loop_file: str
    loop_line: int
    file: str  # with `line`, where the obstacle is
    line: int
    text: str

    @property
    def meanings(self) -> tuple[Obstacle, ...]:
        """The obstacles that it can stand for. There are none if its text is not known."""
        matches = (each for key, each in _MEANINGS.items() if re.search(key, self.text.lower()))
        return next(matches, ())


#: The remarks on each module, by the digest of its bitcode.
Remarks: TypeAlias = dict[str, list[Remark]]


class RemarksError(Exception):
    """LLVM could not be asked. The message says why, as a clause."""


def explain(
    remarks: Sequence[Remark], seen: Collection[Obstacle]
) -> tuple[Remark, Obstacle | None] | None:
    """Return the remark on a loop with the obstacle that it names, if its text is known.

    `remarks` are all those on the loop's lines, and `seen` is what its instructions show. A line
    can have several loops, or several copies of one. If LLVM says different things about them and
    none fits the instructions, the remark on the sampled loop is unknown, and the result is None.
    """
    for remark in remarks:
        for obstacle in remark.meanings:
            if obstacle in seen:
                return remark, obstacle
    if len({remark.meanings for remark in remarks}) != 1:
        return None
    return remarks[0], next(iter(remarks[0].meanings), None)


def collect(modules: Sequence[Bitcode]) -> Iterator[tuple[str, list[Remark]]]:
    """Optimise `modules` again in a child process, and yield each one's digest and remarks.

    Raises `RemarksError` on reaching a module that the child did not get through.
    """
    import importlib.util
    import pickle
    import subprocess

    from kprof.analysis.loops import optimiser

    spec = importlib.util.find_spec("llvmlite")
    if not spec or not spec.origin:
        raise RemarksError("llvmlite is not installed")
    folder = os.path.dirname(os.path.dirname(spec.origin))
    try:
        child = subprocess.run(
            # With -S, the child is not recorded if this process is itself being profiled.
            [sys.executable, "-P", "-S", "-B", optimiser.__file__, folder],
            input=pickle.dumps([(each.cpu, each.features, each.data) for each in modules]),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
        output, problem = child.stderr, "LLVM failed to optimise the saved bitcode"
    except subprocess.TimeoutExpired as error:
        output, problem = error.stderr or b"", f"LLVM took more than {_TIMEOUT_SECONDS} s"
    except OSError as error:
        raise RemarksError(f"no helper process could be started ({error})") from None
    *sections, _ = output.split(optimiser.END_OF_MODULE)
    for module, section in zip(modules, sections, strict=False):
        yield module.digest, parse(section.decode(errors="replace"))
    if len(sections) < len(modules):
        raise RemarksError(problem)


def parse(output: str) -> list[Remark]:
    """Return the distinct remarks in LLVM's output, with one for each loop that it left scalar.

    LLVM prints a loop's reasons, each at the line of the instruction at fault. It then prints the
    bare verdict, at the line of the loop. Its later reasons often just follow from the first.
    """
    remarks: list[Remark] = []
    reasons: list[tuple[str, int, str]] = []
    for file, line, whole_text in _REMARK.findall(output):
        place, text = (file, int(line)), _NOISE.sub("", whole_text).rstrip(". ")
        text = " ".join(text.split())[:_MAX_TEXT_LENGTH]
        if text.startswith(_NO_GAIN):
            remarks.append(Remark(*place, *place, _NO_GAIN))
        elif text.startswith(_NOT_VECTORISED):
            remarks += [Remark(place[0], place[1], *reason) for reason in reasons[:1]]
        elif whole_text.startswith(_NOT_VECTORISED) and "already been vectorized" not in text:
            reasons.append((*place, text))
            continue
        reasons.clear()
    return list(dict.fromkeys(remarks))


def read(folder: str) -> Remarks:
    """Return the remarks saved in `folder`. There are none if the file is missing or damaged."""
    data = finished.read(folder, finished.REMARKS_NAME)
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # the JSON has another shape
        if data["kprof_remarks"] == _VERSION:
            return {
                digest: list(filter(_is_valid, map(Remark._make, remarks)))
                for digest, remarks in data["modules"].items()
            }
    return {}


def _is_valid(remark: Remark) -> bool:
    has_types = tuple(map(type, remark)) == (str, int, str, int, str)
    return has_types and len(remark.text) <= _MAX_TEXT_LENGTH and remark.text.isprintable()


def add(folder: str, remarks: Remarks) -> None:
    """Add `remarks` to those saved in `folder`, atomically. Raises OSError if that fails."""
    finished.update(
        folder,
        finished.REMARKS_NAME,
        lambda: {"kprof_remarks": _VERSION, "modules": remarks | read(folder)},
    )
