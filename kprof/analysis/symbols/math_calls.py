"""Restores the line of a call of `exp` or the like, where LLVM has dropped it.

Such a call has line 0, or the line of the instruction before it. kprof/common/compiled_code.py
describes the list of calls that kprof's line tables have for this purpose.
"""

import json

from kprof.analysis.symbols.line_tables import SourceFrame

# Functions that LLVM calls in place of others.
_REPLACED = {"sincos": ("sin", "cos"), "sincosf": ("sinf", "cosf")}


def corrected_frames(
    frames: list[SourceFrame], callee: str, nearby_lines: list[int]
) -> list[SourceFrame]:
    """Return the frames of a call of `callee`, given the `frames` that the line tables have for it.

    If the function calls it on several lines, `nearby_lines` (nearest first) decide between them.
    If they cannot, the line is 0.
    """
    for depth, function in enumerate(frames):
        calls = _calls_of(function, callee)
        if not calls:
            continue
        inner, outer = frames[: depth + 1], frames[depth + 1 :]
        if any(_lines(call) == _lines(inner) for call in calls):
            return frames
        if len(calls) > 1:
            calls = [call for line in nearby_lines for call in calls if call[0].line == line]
        return [*calls[0], *outer] if calls else [function._replace(line=0), *outer]
    return frames


def _lines(frames: list[SourceFrame]) -> list[int]:
    return [frame.line for frame in frames]


def _calls_of(function: SourceFrame, callee: str) -> list[list[SourceFrame]]:
    """Return the frames of each call of `callee` that a function lists. Raise if it is damaged."""
    listed = json.loads(function.linkage_name.partition(" ")[2] or "{}")
    calls = [
        [SourceFrame(*frame) for frame in call]
        for name in (callee, *_REPLACED.get(callee, ()))
        for call in listed.get(name, ())
    ]
    for frame in (frame for call in calls for frame in call):
        if tuple(map(type, frame)) != (str, str, str, int, int):
            raise ValueError("a frame has a value of the wrong type")
        if not all(0 <= line < 2**31 for line in (frame.first_line, frame.line)):
            raise ValueError("a line is out of range")
        (frame.name + frame.file).encode()  # JSON can hold lone surrogates, which cannot be printed
    return [call for call in calls if call]
