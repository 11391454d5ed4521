"""Findings that join the samples of a line with its source, and say what to change there."""

from collections.abc import Sequence
from itertools import chain

from kprof.analysis.findings.code.allocations import allocating_in_loop
from kprof.analysis.findings.code.hot_code import HotCode
from kprof.analysis.findings.code.loop_nests import nests_of
from kprof.analysis.findings.code.not_parallel import not_parallel
from kprof.analysis.findings.code.not_vectorised import not_vectorised
from kprof.analysis.findings.code.periodic import periodic_indices
from kprof.analysis.findings.code.python_loops import python_loops
from kprof.analysis.findings.code.quoting import resolve_quotes
from kprof.analysis.findings.code.slow_math import slow_math
from kprof.analysis.findings.code.strided import strided
from kprof.analysis.findings.code.ufunc_loops import scalar_ufuncs
from kprof.analysis.findings.savings import largest_of_each
from kprof.analysis.lines.hot_loops import HotLoop, LoopKey
from kprof.analysis.schema import Finding

__all__ = ["HotCode", "advise"]


def advise(
    code: HotCode, cores: int, loops: Sequence[tuple[LoopKey, HotLoop]] = ()
) -> list[Finding]:
    """Return the findings about code.

    `cores` is the number that each process could use, and `loops` are the hot compiled loops.
    """
    nests = list(nests_of(code, loops))
    checks = [
        chain(*(check(code, nests) for check in (not_vectorised, periodic_indices, scalar_ufuncs))),
        strided(code, nests),
        allocating_in_loop(code),
        slow_math(code, nests),
        python_loops(code),
        not_parallel(code, cores),
    ]
    return list(map(resolve_quotes, largest_of_each(checks)))
