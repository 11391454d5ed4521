"""`getting-slower`, from forged histories."""

import pytest

import kprof
from kprof.analysis.findings.slowdown import getting_slower
from kprof.tracefile import layout as fmt
from support.forged import MS, File, label

CALLS = 1000  # in each interval


def findings(means_ms, self_share=1.0, other_ms=0):
    """Return the findings for a kernel with these mean calls. A mean of 0 stands for no calls."""
    totals = [round(mean * MS * CALLS) for mean in means_ms]
    total_ns = sum(totals)
    row = {"name": "relax", "kind": "for", "file": "sim.py", "line": 7, "total_ns": total_ns}
    row |= {"self_ns": self_share * total_ns, "per_process_ns": [total_ns]}
    row |= {"per_thread_ns": [total_ns]}
    row["history"] = {"calls": [CALLS * bool(each) for each in totals], "total_ns": totals}
    wall_ns = total_ns + other_ms * MS
    summary = {"wall_ns": wall_ns, "meta": {"processes": [{"start_ns": 0, "wall_ns": wall_ns}]}}
    return list(getting_slower(summary, [row]))


STEADY_RISE = [1, 1, 0, 2, 2, 3, 3, 0, 4, 4]


def test_a_kernel_that_slows_down_could_save_all_its_time_above_the_early_rate():
    (found,) = findings(STEADY_RISE)
    assert (found["code"], found["name"], found["line"]) == ("getting-slower", "relax", 7)
    assert found["data"] == {"first_ns": MS, "last_ns": 4 * MS}
    assert found["saving_ns"] == 12_000 * MS


def test_a_slow_warm_up_does_not_hide_a_step():
    (found,) = findings([9, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2])
    assert found["data"] == {"first_ns": MS, "last_ns": 2 * MS}


@pytest.mark.parametrize(
    "arguments",
    [
        ([1] * 11 + [50],),
        ([1, 1, 5, 5, 1, 1, 2, 2],),
        ([1, 1, 1.1, 1.1, 1.2, 1.2, 1.4, 1.4],),
        ([1, 2, 3, 4],),
        ([mean / 100 for mean in STEADY_RISE],),
        (STEADY_RISE, 0.1),
        (STEADY_RISE, 1, 10**6),
    ],
    ids=["one stall", "recovers", "slight", "few intervals", "short", "region", "minor"],
)
def test_other_changes_get_no_finding(arguments):
    assert findings(*arguments) == []


def test_a_run_that_keeps_only_totals_names_the_kernel_and_not_the_region_around_it():
    file = File("t", 100, flags=fmt.FILE_TOTALS_ONLY)
    for step in range(400):
        file.put(fmt.BEGIN, label("step"))
        file.span(label("relax", fmt.FOR), (10 + step // 10) * MS)
        file.span(label("steady", fmt.FOR), 10 * MS)
        file.put(fmt.END, label("step"))
    file.end()
    found = kprof.load("t").summary().to_dict()["findings"]
    assert [(each["code"], each["name"]) for each in found] == [("getting-slower", "relax")]
