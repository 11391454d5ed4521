"""A finding's remedy must be one that the program can apply."""

from collections import Counter

import pytest

import kprof
from kprof.analysis.aggregate.spans import FORCED, NEVER_POPPED, STRAY_POP
from kprof.analysis.findings import memory, short_spans
from kprof.analysis.findings.data_loss import pairing_findings
from kprof.analysis.findings.reusing_arrays import churn_advice
from kprof.tracefile import layout as fmt
from support.forged import MS, File, label

CALLS = 30_000


def advice_for_short_calls(origin, file_name="app.py", idle_ns=0):
    """Return the findings, by code, for a caller whose calls of a kernel take 100 ns in 250."""
    file = File("t", 100)
    caller, callee = label("caller", fmt.FOR), label("callee", fmt.FOR, file=file_name)
    file.put(fmt.BEGIN, caller)
    for _ in range(CALLS):
        file.put(fmt.BEGIN, callee, origin)
        file.ns += 100
        file.put(fmt.END, callee)
        file.ns += 150
    file.put(fmt.END, caller)
    file.ns += idle_ns
    file.end()
    return {each["code"]: each for each in kprof.load("t").summary().to_dict()["findings"]}


@pytest.mark.parametrize(
    ("origin", "file_name", "remedy", "unfit"),
    [
        (fmt.BEGIN_CALL, "app.py", "loop around", ("@njit", "Kokkos")),
        (fmt.BEGIN_HOOK, "app.py", "@njit", ("nnotat", "kprof.pause")),
        (fmt.BEGIN_NATIVE, "app.py", "inlin", ("@njit", "Kokkos")),
        (fmt.BEGIN_NATIVE, "", "Merge", ("nnotat", "@njit", "kprof.pause")),
    ],
    ids=["annotation", "found by kprof", "compiled annotation", "Kokkos"],
)
def test_the_remedy_for_short_spans_fits_what_made_them(
    origin, file_name, remedy, unfit, monkeypatch
):
    monkeypatch.setattr(short_spans, "MIN_SAVING_NS", 0)  # or it would take a million calls
    found = advice_for_short_calls(origin, file_name)
    assert found.keys() == {"high-overhead", "tiny-kernels"}
    for message in (each["message"] for each in found.values()):
        assert remedy in message
        assert not any(word in message for word in unfit)
    # Only in compiled code does an annotation slow its caller by more than the overhead.
    assert found["tiny-kernels"]["saving_ns"] == CALLS * (250 if remedy == "inlin" else 100)


def test_tiny_kernels_that_take_little_of_the_run_get_no_finding():
    assert "tiny-kernels" not in advice_for_short_calls(fmt.BEGIN_HOOK, idle_ns=1000 * MS)


def test_calls_into_numba_that_cost_a_few_milliseconds_offer_no_saving():
    found = advice_for_short_calls(fmt.BEGIN_HOOK)
    assert found.keys() == {"high-overhead"} and found["high-overhead"]["saving_ns"] is None


def churn(statement, decorator="", file="app.py", space="Host", versions=()):
    text = f"import numba, numpy as np\n{decorator}\ndef step(u):\n    {statement}\n"
    summary = {"lines": [], "meta": {"versions": dict(versions)}}
    return churn_advice(summary, space, file, 4, lambda path: text if statement else "")


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("v = np.sqrt(u) + 2 * u", "out="),
        ("v = np.zeros_like(u)", ".fill()"),
        ("v = u.copy()", "copyto"),
        ("v = np.roll(u, 1) - u", "slices"),
        ("v = np.where(u > 0, u, 0)", "returns a new array"),
        ("v = u.astype(int)", "returns a new array"),
        ("", "before the loop"),  # the trace has no source
    ],
)
def test_out_is_advised_only_for_functions_that_have_it(statement, remedy):
    assert remedy in churn(statement)
    assert ("out=" in churn(statement)) == (remedy == "out=")
    assert ("app.py:4" in churn(statement)) == bool(statement)


def test_churn_outside_the_program_s_python_gets_no_python_remedy():
    statement = "v = np.sqrt(u) + 2 * u"
    remedies = {
        "already compiled": churn(statement, decorator="@numba.njit"),
        "A library": churn(statement, file="/venv/site-packages/scipy/signal.py"),
        "WithoutInitializing": churn("", file=None, versions={"kokkos": "4.6"}),
        "device memory": churn(statement, space="Cuda"),
    }
    for words, advice in remedies.items():
        assert words in advice
        assert "@njit" not in advice and "out=" not in advice


@pytest.mark.parametrize("fault", [STRAY_POP, FORCED, NEVER_POPPED])
@pytest.mark.parametrize("file", ["app.py", ""], ids=["Python", "Kokkos"])
def test_an_unbalanced_region_gets_the_calls_of_its_own_language(fault, file):
    (found,) = pairing_findings(Counter({(fault, label("step", file=file)): 1}))
    assert ("pop_region()" in found["message"]) == bool(file)
    assert ("popRegion()" in found["message"]) == (not file)


@pytest.mark.parametrize(("site", "holder"), [("app.py:4", "list, dict"), ("field", "each View")])
def test_a_leak_of_kokkos_views_gets_no_python_remedy(site, holder):
    summary = {"rows": [], "lines": [], "meta": {"versions": {"kokkos": "4.6"}}}
    leak = memory.Leak(("Host", site, "step"), 10**8, 100, 1000 * MS)
    assert holder in memory._leak_finding(leak, summary)["message"]
