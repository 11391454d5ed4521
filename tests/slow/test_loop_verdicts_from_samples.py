"""The verdicts on loops that really ran, with this processor's instructions and with SSE2 alone."""

import re

import pytest

import kprof
from kprof.analysis.lines import hot_loops, loop_samples
from kprof.report import finish
from support import loop_kernels

pytestmark = pytest.mark.slow

# What LLVM's vectoriser says of a loop that has each reason. It stops at the first that it finds.
REMARKS = {
    "sum": "reorder floating-point",
    "zero-check": "early exit|uncountable|number of loop iterations",
    "early-exit": "early exit|uncountable|number of loop iterations",
    "recurrence": "could not be identified as reduction|unsafe dependent",
    "min-max": "could not be identified as reduction",
    "indirect-index": "cannot identify array bounds|unsafe dependent",
    "overlap": "vectorized loop",
    "short-loop": "vectorized loop",
}
# With any of these, LLVM makes no vector version on any processor, and says why.
REFUSED = {"sum", "zero-check", "recurrence", "min-max"}


@pytest.mark.parametrize("processor", ["host", "x86-64"])
def test_every_verdict_is_right_and_agrees_with_llvm(processor, tmp_path, cli, monkeypatch):
    environment = {"NUMBA_NUM_THREADS": "1"}
    if processor != "host":
        environment |= {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ""}
    for module in (hot_loops, loop_samples):  # each of the many kernels has a small share
        monkeypatch.setattr(module, "MIN_SHARE", 0)
    monkeypatch.setattr(finish, "_MIN_LOOP_NS", 0)
    expected, loops, stderr = loop_kernels.expected_verdicts(), {}, ""
    for seconds in (0.12, 0.5, 2):  # on busy cores, a kernel may get too few samples at first
        if not (names := {loop_kernels.kernel_at(line) for line in expected.keys() - loops}):
            break
        trace = tmp_path / str(seconds)
        result = cli("run", "-o", trace, loop_kernels.__file__, seconds, *names, env=environment)
        assert result.returncode == 0, result.stderr
        finish.finish_trace(str(trace), is_own_run=True)
        found = kprof.load(trace).summary().to_dict()["compiled_loops"]
        loops |= {loop["line"]: loop for loop in found if loop["line"] in expected}
        stderr += result.stderr
    assert {line: loop["vector"] for line, loop in loops.items()} == {
        line: is_vector for line, (is_vector, _) in expected.items()
    }

    compared = 0
    for line, (_, reasons) in expected.items():
        loop = loops[line]
        # A loop can also seem short, if a few samples happen to fall where it is entered.
        assert set(reasons) <= set(loop["reasons"]) <= {*reasons, "short-loop"}, loop
        numbers = "|".join(map(str, range(line, line + 6)))
        remarks = re.findall(rf"loop_kernels\.py:(?:{numbers}):\d+: (.*)", stderr)
        wanted = "|".join(REMARKS[reason] for reason in reasons if reason in REMARKS)
        if remarks and wanted:  # those on numba's own functions name another file
            assert re.search(wanted, "\n".join(remarks), re.IGNORECASE), (loop, remarks)
            compared += 1
        # The remark is from the saved bitcode, and the real compilation must have given it too.
        # That printed the analysis remarks, which leave out the cost model's.
        if loop["remark"] and "cost-model" not in loop["remark"]:
            assert loop["remark"].partition(". ")[0] in "\n".join(remarks), (loop, remarks)
        assert loop["remark"] or REFUSED.isdisjoint(reasons), loop
    assert compared >= 10
