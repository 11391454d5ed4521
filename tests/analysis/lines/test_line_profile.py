"""The summary's lines, functions, sampling and cpu_ns, from forged samples."""

import json
import pickle

import pytest

from kprof.analysis.filter.reader import make_filter
from kprof.analysis.lines import profile
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.parallel.map_reduce import read_files
from kprof.analysis.summary.build import summarize
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.run import open_run
from support import forged
from support.diff_helpers import row, series, single, verdict
from support.forged import MS, label
from support.forged_samples import (
    SAMPLE_NS,
    SITE_PACKAGES,
    SampledFile,
    blas,
    importing,
    library,
    native,
    own,
    tangled,
    typical,
)

MAIN = own("<module>", 1)


def summary_of(folder="t", within=None, skip_first=0):
    return summarize(open_run(folder), narrowing=make_filter(within, skip_first))


def samples_by(items, name, key):
    """Return the time `key` of each item, in samples."""
    return {item[name]: item[key] // SAMPLE_NS for item in items}


def test_time_in_a_library_is_the_self_time_of_the_line_that_called_it():
    typical("t")
    summary = summary_of()
    assert summary["lines"][0] == {
        "file": "app.py",
        "line": 3,
        "function": "solve",
        "compiled": False,
        "self_ns": 200 * MS,
        "total_ns": 200 * MS,
        "waiting_ns": 0,
        "waiting_for_workers_ns": 0,
        "native": [{"name": "dgemm", "library": "OpenBLAS", "ns": 200 * MS, "python_ns": 0}],
        "source": "    b = a @ a",
        "samples": 50,
        "uncertain": False,
        "rows": [{"name": "solve", "kind": "region", "space": "", "self_ns": 200 * MS}],
    }
    lines = {line["line"]: line for line in summary["lines"]}
    assert list(lines) == [3, 4, 7, 8, 6, 5]
    assert lines[7]["native"] == [
        {"name": "KMeans.fit", "library": "sklearn", "ns": 20 * MS, "python_ns": 20 * MS}
    ]
    assert lines[7]["uncertain"]
    assert (lines[8]["self_ns"], lines[8]["waiting_ns"]) == (0, 200 * MS)
    assert (lines[6]["self_ns"], lines[6]["total_ns"]) == (0, 340 * MS)


def test_every_sample_is_accounted_for_and_rows_leave_out_compilation_and_idle_workers():
    typical("t")
    summary = summary_of()
    assert summary["sampling"] == {
        "samples": 125,
        "cpu_ns": 500 * MS,
        "lines_ns": 360 * MS,
        "compile_ns": 40 * MS,
        "import_ns": 80 * MS,
        "idle_ns": 20 * MS,
        "other_ns": 0,
        "waiting_ns": 200 * MS,
        "waiting_for_workers_ns": 0,
    }
    assert samples_by(summary["rows"], "kind", "cpu_ns") == {"region": 85, "for": 15, "compile": 10}


def test_code_without_line_tables_is_reported_by_function_and_not_as_its_callers_line():
    typical("t")
    summary = summary_of()
    (cached,) = (function for function in summary["functions"] if function["compiled"])
    assert (cached["name"], cached["has_lines"], cached["self_ns"]) == ("cached", False, 60 * MS)
    assert samples_by(summary["lines"], "line", "self_ns")[5] == 0
    assert samples_by(summary["lines"], "line", "total_ns")[5] == 15
    (found,) = summary["findings"]
    assert (found["code"], found["name"]) == ("no-line-tables", "cached")
    assert "--recompile" in found["message"]


def test_recursion_counts_once_and_a_comprehension_shares_its_line():
    file = SampledFile("t")
    inner = own("f.<locals>.<listcomp>", 5, first_line=5)
    with file.region("a"), file.region("b"), file.region("a"):
        file.sample([own("f", 5), inner, own("f", 5), inner], count=3)
    file.end()
    summary = summary_of()
    (line,) = summary["lines"]
    assert (line["function"], line["self_ns"], line["total_ns"]) == ("f", 12 * MS, 12 * MS)
    assert set(samples_by(summary["functions"], "name", "total_ns").values()) == {3}
    assert samples_by(summary["rows"], "name", "cpu_ns") == {"a": 3, "b": 3}


def test_the_programs_own_module_has_lines_while_it_is_imported_and_line_0_has_none():
    file = SampledFile("t")
    file.sample([MAIN, importing(), own("<module>", 9, "mine.py")], count=2)
    file.sample([MAIN, importing(), own("<module>", 2, "mine.py"), importing()], count=4)
    file.sample([MAIN, own("f", 0)])
    file.end()
    summary = summary_of()
    assert samples_by(summary["lines"], "line", "self_ns") == {9: 2, 1: 0}
    assert samples_by(summary["functions"], "name", "self_ns")["f"] == 1
    assert summary["sampling"]["import_ns"] == 4 * SAMPLE_NS


def test_a_thread_or_forked_worker_that_waits_for_work_is_not_reported():
    file = SampledFile("t")
    get = library("Queue.get", "multiprocessing/queues.py")
    file.wait([get], 500 * MS)
    file.wait([MAIN, library("BaseProcess._bootstrap", "multiprocessing/process.py"), get], MS)
    file.end()
    summary = summary_of()
    assert (summary["lines"], summary["functions"]) == ([], [])
    assert summary["sampling"]["waiting_ns"] == 0


def test_a_native_program_has_functions_with_their_rows_and_callers():
    file = SampledFile("t", native=True)
    with file.region("axpy", fmt.FOR):
        file.sample([], [native("main", "/bin/app"), native("step", "/bin/app")], count=2)
    file.end()
    summary = summary_of()
    step, main = summary["functions"]
    assert (step["name"], step["library"], step["self_ns"]) == ("step", "app", 8 * MS)
    assert [each["name"] for each in step["rows"]] == ["axpy"]
    assert (main["name"], main["self_ns"], main["total_ns"]) == ("main", 0, 8 * MS)
    assert (summary["lines"], summary["sampling"]["lines_ns"]) == ([], 8 * MS)


def test_a_row_that_ran_in_an_unsampled_process_has_no_cpu_time():
    forged.plain("t", processes=1)
    assert [summary_of()[key] for key in ("lines", "functions", "sampling")] == [[], [], None]
    file = SampledFile("t", 200)
    for name in ("step", "sampled"):
        with file.region(name):
            file.sample([MAIN])
    file.end()
    brief = SampledFile("t", 201)
    brief.span(label("sampled"), MS)
    brief.end()
    cpu_ns = {each["name"]: each["cpu_ns"] for each in summary_of()["rows"]}
    assert cpu_ns == {"step": None, "sampled": SAMPLE_NS}


@pytest.mark.parametrize(
    ("within", "skip_first", "expected"),
    [("step", 0, {2: 1, 3: 2}), ("step", 1, {3: 2}), (None, 1, {1: 4, 3: 2})],
)
def test_filters_select_samples(within, skip_first, expected):
    file = SampledFile("t")
    file.sample([MAIN], count=4)
    for count in (1, 2):
        with file.region("step"):
            file.sample([own("f", 1 + count)], count=count)
    file.end()
    assert samples_by(summary_of("t", within, skip_first)["lines"], "line", "self_ns") == expected


@pytest.mark.parametrize("skip_first", [0, 1])
def test_samples_change_nothing_else(skip_first):
    summaries = []
    for folder, count in (("without", 0), ("with", 30)):
        for pid, worker in ((100, False), (101, True)):
            file = SampledFile(folder, pid, worker=worker)
            for _ in range(2):
                file.span(label("step"), MS)
            if not worker:
                file.writer.set_ending(fmt.EXITED)
            for line in range(count):
                file.sample([own("f", line)], spans=[label("step"), label("never begun")])
            file.writer.close()
        run = open_run(folder).with_max_labels(5)
        summary = summarize(run, narrowing=make_filter(None, skip_first))
        rows = [each | {"cpu_ns": None} for each in summary["rows"]]
        summaries.append(summary | {"rows": rows, "lines": [], "functions": [], "sampling": None})
    assert summaries[0] == summaries[1]


def test_a_killed_programs_span_runs_on_to_its_last_sample():
    file = SampledFile("t")
    file.put(fmt.BEGIN, label("step"))
    file.sample([MAIN], count=10, spans=[label("step")])
    file.writer.close()
    summary = summary_of()
    assert summary["rows"][0]["total_ns"] == summary["wall_ns"] == 38 * MS


def test_files_merge_exactly_and_the_live_viewer_agrees():
    typical("t", 100)
    typical("t", 101, start_ns=MS)
    file = SampledFile("t", 102, start_ns=2 * MS)
    file.source("app.py", "edited\n" * 9)
    with file.region("other"), file.region("solve"):
        file.sample([own("solve", 3, first_line=2)], [blas("daxpy_")], count=7)
    file.end()

    def read_backwards(tasks, on_progress):
        merged, *others = (pickle.loads(pickle.dumps(read_files([task]))) for task in tasks[::-1])
        for other in others:
            merged.merge(other)
        return merged

    summary = summary_of()
    assert (summary["lines"][0]["samples"], summary["lines"][0]["source"]) == (107, "    b = a @ a")
    backwards = summarize(open_run("t"), read=read_backwards)
    assert json.dumps(backwards, default=list) == json.dumps(summary, default=list)
    analysis = LiveAnalysis("t")
    analysis.read()
    assert analysis.snapshot().summary == analysis.snapshot().summary == summary


def test_snapshots_of_a_growing_file_count_each_sample_once(monkeypatch):
    monkeypatch.setattr("kprof.tracefile.read.liveness.is_writing", lambda process: True)
    file = SampledFile("t")
    file.sample([MAIN], count=2)
    analysis = LiveAnalysis("t")
    for expected in (2, 5):
        analysis.read()
        snapshots = [analysis.snapshot() for _ in range(2)]
        assert [each.summary["lines"][0]["samples"] for each in snapshots] == [expected] * 2
        assert (snapshots[0].activities, snapshots[0].events) == ([], 0)
        file.sample([MAIN], count=3)
    file.end()


def test_only_the_longest_lines_are_listed(monkeypatch):
    monkeypatch.setattr(profile, "MAX_LINES", 2)
    typical("t")
    assert [line["line"] for line in summary_of()["lines"]] == [3, 6]


def test_labels_that_make_no_sense_only_shorten_stacks():
    tangled("t")
    summary = summary_of()
    (line,) = summary["lines"]
    assert (summary["sampling"]["samples"], line["samples"]) == (7, 5)
    assert line["source"] == "x = '\ufffd'"


@pytest.mark.parametrize(
    ("key", "value", "code", "words"),
    [
        (fmt.SAMPLER_PROBLEM, "no thread could be started", "not-sampled", "no thread"),
        (fmt.SAMPLER_LOCKSTEP, "1", "sampler-lockstep", "--rate 997"),
        (fmt.SAMPLER_RATE, "250 2000", "sampler-rate", "250 Hz, not the 2,000 Hz"),
    ],
)
def test_the_samplers_problems_become_findings(key, value, code, words):
    file = SampledFile("t")
    file.writer.write_meta(key, value)
    file.end()
    (found,) = summary_of()["findings"]
    assert found["code"] == code
    assert words in found["message"]


def test_diff_takes_a_few_samples_more_or_less_for_noise():
    def of(ms, repeats=1):
        rows = [row(10, cpu_ns=ms * MS)]
        return series(*[rows] * repeats) if repeats > 1 else single(*rows)

    for old, new in ((0, 4), (4, 0), (40, 80)):
        assert verdict(of(old), of(new), "cpu") == "unsure"
    assert verdict(of(4, repeats=5), of(8, repeats=5), "cpu") == "unsure"
    assert verdict(of(400, repeats=5), of(600, repeats=5), "cpu") == "regressed"
    assert verdict(of(1000), of(3000), "cpu") == "regressed"


def test_in_python_a_stack_with_no_code_of_the_program_is_other_code():
    file = SampledFile("t")
    file.sample([], [native("step", "/lib/libsim.so")], count=2)
    file.end()
    sampling = summary_of()["sampling"]
    assert (sampling["lines_ns"], sampling["other_ns"]) == (0, 2 * SAMPLE_NS)


def test_a_row_keeps_its_first_line_if_a_sample_defines_a_later_one_first():
    file = SampledFile("t")
    first, later = label("step", line=3), label("step", line=9)
    file.id(first)
    file.sample([MAIN], spans=[later])
    file.span(first, MS)
    file.span(later, MS)
    file.end()
    assert [each["line"] for each in summarize(open_run("t"))["rows"]] == [3]


UMATH = f"{SITE_PACKAGES}/numpy/_core/_multiarray_umath.cpython-311-x86_64-linux-gnu.so"
ADD, POWER = native("DOUBLE_add", UMATH), native("DOUBLE_power", UMATH)
HASHTABLE = native("lookup", f"{SITE_PACKAGES}/pandas/_libs/hashtable.cpython-311.so")
COLLECT = native("gc_collect_main", "/usr/lib/libpython3.11.so.1.0")


@pytest.mark.parametrize(
    ("function", "package", "running", "expected"),
    [
        ("DataFrame.merge", "pandas", HASHTABLE, {"DataFrame.merge": (5, 2)}),
        ("OpsMixin.__rsub__", "pandas", ADD, {"arithmetic": (5, 2)}),
        ("OpsMixin.__pow__", "pandas", POWER, {"power": (3, 0), "arithmetic": (2, 2)}),
        ("_LocationIndexer.__getitem__", "pandas", ADD, {"reading .loc or .iloc": (5, 2)}),
        ("NDFrame.fillna", "pandas", COLLECT, {"garbage collection": (3, 0), "fillna": (2, 2)}),
        ("rv_continuous.cdf", "scipy", ADD, {"rv_continuous.cdf": (5, 2)}),
        ("solve", "scipy", blas("dgesv_"), {"dgesv": (3, 0), "solve": (2, 2)}),
        ("diff", "numpy", ADD, {"add": (3, 0), "diff": (2, 2)}),
    ],
)
def test_a_package_s_use_of_numpy_is_named_for_the_function_that_the_line_called(
    function, package, running, expected
):
    file = SampledFile("t")
    stack = [MAIN, library(function, f"{package}/core.py"), library("helper", "numpy/lib.py")]
    file.sample(stack, count=2)
    file.sample(stack, [running], count=3)
    file.end()
    (line,) = summarize(open_run("t"))["lines"]
    samples = {
        part["name"]: (part["ns"] // SAMPLE_NS, part["python_ns"] // SAMPLE_NS)
        for part in line["native"]
    }
    assert samples == expected
