"""Saying in words whether a compiled loop ran vector or scalar code, for every view of lines."""

from kprof.analysis.schema import CompiledLoop, SummaryData
from kprof.report.hot_lines import HotSpot, details_text
from kprof.report.phrases import comma_separated

_MAX_REASONS = 2
_MIN_MIXED_SHARE = 0.2  # of a loop's time, for its other version to be mentioned
_REASONS = {
    "call": "it calls a function",
    "inner-loop": "it has another loop inside",
    "recurrence": "each iteration needs the result of the one before",
    "min-max": "it keeps a running minimum or maximum",
    "early-exit": "it can end early",
    "branch": "it has a branch that vector code cannot take",
    "integer-division": "it divides integers",
    "indirect-index": "an index comes from another array",
    "computed-index": "an index does not advance in equal steps",
    "stride": "the elements that it uses may not be adjacent",
    "short-loop": "it has too few iterations",
    "zero-check": 'each division checks for zero, without error_model="numpy"',
    "sum": "its sum may not be reordered, without fastmath",
    "sum-in-array": "it keeps its total in an array",
    "wraparound": "each index is checked for being negative",
    "overlap": "its arrays overlap, or it is too short for its vector version",
    "no-gain": "LLVM expects vector code to be no faster",
}


def verdict(loop: CompiledLoop) -> str:
    return "vector" if loop["vector"] else "scalar"


def verdict_text(loop: CompiledLoop) -> str:
    """Describe a loop, as in "scalar loop: it calls exp"."""
    vector_share = loop["vector_ns"] / max(loop["self_ns"], 1)
    if loop["vector"]:
        is_mixed = 1 - vector_share >= _MIN_MIXED_SHARE
        mixed = f", but {1 - vector_share:.0%} of its time is in scalar code" if is_mixed else ""
        return f"vector loop, {loop['vector_bits']} bits{mixed}"
    phrases = _REASONS | ({"call": f"it calls {loop['callee']}"} if loop["callee"] else {})
    reasons = [phrases.get(each, each) for each in loop["reasons"][:_MAX_REASONS]]
    mixed = f" ({vector_share:.0%} vector)" if vector_share >= _MIN_MIXED_SHARE else ""
    text = f"scalar loop{mixed}" + (f": {', and '.join(reasons)}" if reasons else "")
    return f'{text}. LLVM: "{remark}"' if (remark := loop.get("remark")) else text


def loops_starting_at(summary: SummaryData, file: str | None, line: int) -> list[CompiledLoop]:
    """Return the hot loops whose `for` or `while`, or whose array expression, is on a line."""
    return [
        each for each in summary["compiled_loops"] if (each["file"], each["line"]) == (file, line)
    ]


def loops_without_lines(summary: SummaryData, file: str | None, name: str) -> list[CompiledLoop]:
    """Return the hot loops of a function that has no line tables."""
    loops = (each for each in summary["compiled_loops"] if each["line"] is None)
    return [each for each in loops if each["function"] == name and each["file"] in (file, None)]


def loop_of(summary: SummaryData, spot: HotSpot) -> CompiledLoop | None:
    """Return the hottest loop that a line is in. For a function without lines, return its own."""
    for loop in summary["compiled_loops"]:
        if spot.lacks_line_tables:
            if loop["line"] is None and loop["function"] == spot.function:
                return loop
        elif loop["file"] == spot.file and spot.line in loop["lines"]:
            return loop
    return None


def details_with_verdict(summary: SummaryData, spot: HotSpot, with_reasons: bool = False) -> str:
    """Return `details_text`, and the kind of loop that the line is in."""
    details, loop = details_text(spot), loop_of(summary, spot)
    if loop and with_reasons:
        return comma_separated([details, verdict_text(loop)])
    return details or (f"{verdict(loop)} loop" if loop else "")
