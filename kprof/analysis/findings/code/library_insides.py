"""`library-heavy`: one call into a package took most of the time, and this is what ran inside."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from kprof.analysis.findings.code.hot_code import HotCode, self_ns
from kprof.analysis.lines.frames import Frame
from kprof.analysis.lines.profile import LibraryCall
from kprof.analysis.schema import Finding, finding
from kprof.common.text import location_text
from kprof.common.units import duration

_MIN_CALL_NS = 2 * 10**9
_MIN_CALL_SHARE = 0.5  # of the time in the program's lines
_ADVISED_SHARE = 0.25  # of the call's time
_MIN_NAMED_SHARE = 0.1  # of the call's time
_MAX_NAMED = 3


def library_heavy(
    code: HotCode, library_ns: Mapping[tuple[LibraryCall, Frame], int], saving_ns: int
) -> Iterator[Finding]:
    """Yield a finding that names the slowest functions inside the call that took the most time.

    `library_ns` has the CPU time of each call, by the innermost function of its package.
    `saving_ns` is what the other findings about code could save. If that is a large part of the
    call's time, they already say more than this one would.
    """
    by_call: defaultdict[LibraryCall, Counter[Frame]] = defaultdict(Counter)
    for (call, function), cpu_ns in sorted(library_ns.items()):  # so that ties have one order
        by_call[call][function] += cpu_ns
    if not by_call:
        return
    call, functions = max(by_call.items(), key=lambda item: item[1].total())
    call_ns = functions.total()
    if call_ns < max(_MIN_CALL_NS, _MIN_CALL_SHARE * self_ns(code.summary["lines"])):
        return
    if saving_ns >= _ADVISED_SHARE * call_ns:
        return
    slowest = [
        (function, cpu_ns)
        for function, cpu_ns in functions.most_common(_MAX_NAMED)
        if cpu_ns >= _MIN_NAMED_SHARE * call_ns
    ]
    if all(function == call.called for function, _ in slowest):  # the hottest line says as much
        return
    texts = (
        f"{cpu_ns / call_ns:.0%} in {each.function} ({location_text(each.file, each.first_line)})"
        for each, cpu_ns in slowest
    )
    message = (
        f"{location_text(call.file, call.line)} spent {duration(call_ns)} inside "
        f"{call.called.function}: {', '.join(texts)}. Look for an option of {call.called.library} "
        "that avoids that work. The HTML report's flame graph shows what calls each function."
    )
    yield finding(
        "library-heavy",
        "info",
        call.called.function,
        message,
        file=call.file,
        line=call.line,
        functions=[
            {"name": each.function, "file": each.file, "line": each.first_line, "cpu_ns": cpu_ns}
            for each, cpu_ns in slowest
        ],
    )
