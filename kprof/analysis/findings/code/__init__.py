"""Findings that join the samples of a line with its source, and say what to change there."""

from collections.abc import Mapping, Sequence
from itertools import chain

from kprof.analysis.findings.code.allocations import allocating_in_loop
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.imports import import_heavy
from kprof.analysis.findings.code.library_insides import library_heavy
from kprof.analysis.findings.code.loop_nests import nests_of
from kprof.analysis.findings.code.not_parallel import not_parallel
from kprof.analysis.findings.code.not_vectorised import not_vectorised
from kprof.analysis.findings.code.periodic import periodic_indices
from kprof.analysis.findings.code.precision import double_precision
from kprof.analysis.findings.code.python_loops import python_loops
from kprof.analysis.findings.code.quoting import resolve_quotes
from kprof.analysis.findings.code.slow_math import slow_math
from kprof.analysis.findings.code.strided import strided
from kprof.analysis.findings.code.ufunc_loops import scalar_ufuncs
from kprof.analysis.findings.savings import largest_of_each
from kprof.analysis.lines.frames import Frame, library_of
from kprof.analysis.lines.hot_loops import HotLoop, LoopKey
from kprof.analysis.lines.profile import ImportKey, LibraryCall
from kprof.analysis.schema import Finding
from kprof.common.text import installed_path

__all__ = ["HotCode", "advise"]


def advise(
    code: HotCode,
    cores: int,
    loops: Sequence[tuple[LoopKey, HotLoop]] = (),
    import_ns: Mapping[ImportKey, int] | None = None,
    library_ns: Mapping[tuple[LibraryCall, Frame], int] | None = None,
) -> list[Finding]:
    """Return the findings about code.

    `cores` is the number that each process could use, and `loops` are the hot compiled loops.
    `import_ns` has the CPU time of the imports that each line caused, and `library_ns` that of
    its calls into packages, by the innermost function of the package.
    """
    nests = list(nests_of(code, loops))
    checks = [
        chain(*(check(code, nests) for check in (not_vectorised, periodic_indices, scalar_ufuncs))),
        strided(code, nests),
        allocating_in_loop(code),
        slow_math(code, nests),
        python_loops(code),
        not_parallel(code, cores),
        double_precision(code),
    ]
    findings = list(map(_as_library_advice, largest_of_each(checks)))
    saving_ns = sum(found["saving_ns"] or 0 for found in findings)
    findings += library_heavy(code, library_ns or {}, saving_ns)
    findings += import_heavy(code, import_ns or {})
    return list(map(resolve_quotes, findings))


def _as_library_advice(found: Finding) -> Finding:
    """If a finding is about an installed package's code, say so, and promise no saving."""
    if not installed_path(path := found["file"] or ""):
        return found
    note = f"This code is in {library_of(path)}: tell its authors, or change your own copy."
    message = f"{found['message']} {note}"
    return found | {"message": message, "severity": "info", "saving_ns": None}
