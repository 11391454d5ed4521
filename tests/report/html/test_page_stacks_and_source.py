"""The page's findings, lines, flame graph, source and histories, as data.

slow/test_browser_answer.py checks how a browser displays them.
"""

import json
import random
import shlex
from collections import Counter
from pathlib import Path

import pytest

import kprof
from kprof.analysis.lines import stack_tree
from kprof.analysis.lines.frames import Frame
from kprof.analysis.parallel.map_reduce import read_files
from kprof.analysis.summary.build import summarize
from kprof.analysis.summary.details import Details
from kprof.common.files import PICKLED_FILE
from kprof.report import notebook_cells
from kprof.report.html import page
from kprof.report.html.without_source import without_source
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.run import open_run
from support import forged
from support.forged_compilations import CompilingFile
from support.forged_samples import (
    SAMPLE_NS,
    TYPICAL_SOURCE,
    SampledFile,
    blas,
    own,
    tangled,
    typical,
    with_a_finding,
)
from support.helpers import MS
from support.pages import page_data, read_page
from support.stored_contents import STORED


@pytest.fixture
def report(run_main):
    """A function that runs `kprof report t` with some flags, and returns the page's data."""

    def report(*flags):
        assert run_main("report", "t", "-o", "r.html", *flags).returncode == 0
        return read_page("r.html")

    return report


def stacks(data, metric="cpu_ns"):
    """Return the self time in milliseconds of each stack of the flame graph, such as "main;f"."""
    flame, paths, times = data["flame"], [()], Counter()
    for node in range(1, len(flame["parent"])):
        name = flame["functions"][flame["function"][node]]["name"]
        paths.append((*paths[flame["parent"][node]], name))
        times[";".join(paths[node])] += flame[metric][node] / MS
    return +times


def test_the_flame_graph_has_each_kind_of_frame_and_the_totals_of_the_summary(report):
    typical("t")
    data = report()
    assert stacks(data) == {
        "<module>;(importing)": 80,
        "<module>;solve;dgemm": 200,
        "<module>;solve": 80,
        "<module>;solve;thread pool;(idle)": 20,
        "<module>;solve;(compiling)": 40,
        "<module>;solve;cached": 60,
        "<module>;_fit_context.<locals>.wrapper;KMeans.fit": 20,
    }
    assert stacks(data, "waiting_ns") == {"<module>": 200}
    kinds = {function["name"]: function["kind"] for function in data["flame"]["functions"]}
    names = ("solve", "KMeans.fit", "cached", "dgemm", "(compiling)")
    assert [kinds[name] for name in names] == ["python", "library", "compiled", "native", "other"]
    sampling = kprof.load("t").summary().to_dict()["sampling"]
    for metric in ("cpu_ns", "waiting_ns"):
        assert sum(data["flame"][metric]) == sampling[metric]


@pytest.mark.parametrize(
    ("flags", "cpu_ms"),
    [(["--within", "cached"], 60), (["--from", "100ms", "--to", "300ms"], 200)],
)
def test_the_flame_graph_follows_the_filter(report, run_main, flags, cpu_ms):
    typical("t")
    times = stacks(report(*flags))
    summary = json.loads(run_main("report", "t", "--format", "json", *flags).stdout)
    assert times.total() == cpu_ms == summary["sampling"]["cpu_ns"] / MS
    assert all(stack.startswith("<module>;solve") for stack in times)


def test_a_run_that_was_sampled_without_lines_has_a_flame_graph(report):
    file = SampledFile("t", lines=False, sample=True)
    file.sample([own("main", 1), own("load", 5)], count=10)
    file.end()
    data = report()
    assert stacks(data) == {"main;load": 40} and "without lines" in data["flame"]["note"]
    assert data["lines"] == []


def test_processes_are_added_up_and_a_pickled_function_gets_its_file(report):
    client = SampledFile("t")
    client.source("app.py", "import dask\ndef task():\n    return a @ a\n")
    client.sample([own("<module>", 1)])
    client.end()
    for pid in range(200, 230):
        worker = SampledFile("t", pid, worker=True)
        worker.sample([own("task", 3, PICKLED_FILE, first_line=2)], [blas("dgemm_")], count=2)
        worker.end()
    data = report("--source")
    assert stacks(data) == {"<module>": 4, "task;dgemm": 240}
    assert "all 31 processes" in data["flame"]["note"]
    (task,) = (each for each in data["flame"]["functions"] if each["name"] == "task")
    assert (task["file"], task["source_id"]) == ("app.py", 0)


def test_stacks_that_are_read_apart_merge_to_the_same_tree():
    def read_apart(tasks, on_progress):
        merged = read_files(tasks[:1], on_progress)
        merged.merge(read_files(tasks[1:], on_progress))
        return merged

    typical("t", 100)
    typical("t", 101)
    together, apart = Details(), Details()
    summarize(open_run("t"), details=together)
    summarize(open_run("t"), read=read_apart, details=apart)
    assert vars(apart.stacks) == vars(together.stacks) and sum(apart.stacks.cpu_ns) == 1000 * MS


def test_every_stored_trace_gives_a_page_whose_flame_graph_has_all_its_samples():
    folded_ns = 0
    for path in sorted(STORED.glob("[0-9a-f]*/*/")):
        run, details = open_run(str(path)), Details()
        summary = summarize(run, details=details)
        page.write_page(summary, details, run, "r.html", source=True)
        data, sampling = read_page("r.html"), summary["sampling"] or Counter()
        has_only_functions = summary["samples"] and not summary["sampling"]  # from --sample
        for metric in () if has_only_functions else ("cpu_ns", "waiting_ns"):
            assert sum(data["flame"][metric]) == sampling[metric], path
        assert len(data["rows"]) == len(summary["rows"]), path
        folded_ns += sampling["cpu_ns"] if summary["folding"] else 0
    assert folded_ns > 0  # so some of those samples came from a folded file's totals


def test_damaged_stacks_still_give_a_flame_graph(report):
    tangled("t")
    cpu_ns = kprof.load("t").summary().to_dict()["sampling"]["cpu_ns"]
    assert sum(report("--source")["flame"]["cpu_ns"]) == cpu_ns >= 7 * SAMPLE_NS


def test_narrow_frames_are_merged_until_they_fit_and_no_time_is_lost(report, monkeypatch):
    monkeypatch.setattr(page, "MAX_FLAME_BYTES", 8000)
    generator, file = random.Random(1), SampledFile("t")
    for _ in range(300):
        file.sample([own("main", 1), own(generator.randbytes(50).hex(), 2), own("leaf", 3)])
    file.sample([own("main", 1), own("hot", 2)], count=100)
    file.wait([own("main", 1), own("sleeps", 2)], MS)  # brief, but it is all of the waiting
    file.end()
    data = report()
    times = stacks(data)
    assert (times.total(), times["main;hot"]) == (1600, 400) and times["main;(merged)"] > 800
    assert stacks(data, "waiting_ns") == {"main;sleeps": 1}
    kept = sum(data["flame"]["functions"][f]["kind"] != "merged" for f in data["flame"]["function"])
    share = sum(ms for stack, ms in times.items() if "(merged)" in stack) / 1600
    assert f"({1 + 603 - kept}, with {share:.1%} of the CPU time)" in data["flame"]["note"]


def test_a_deep_recursion_and_very_many_stacks_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(stack_tree, "_MAX_NODES", 2000)
    frame, tree = Frame("f", "app.py", 1, 2, False, True, ""), stack_tree.StackTree()
    tree.add([frame] * 100_000, 7, waiting=False)
    assert max(tree.depths()) == 401 and tree.frames[-1] == stack_tree.MERGED
    for line in range(5000):
        tree.add([frame._replace(line=line)], 1, waiting=False)
    assert len(tree) <= 2000 and sum(tree.cpu_ns) == 5007


def test_the_page_opens_on_the_lines_and_savings_of_the_text_report(report, run_main):
    with_a_finding("t")
    data, text = report("--source"), run_main("report", "t").stdout
    shown = [line for line in data["lines"] if line["is_top"]]
    assert [line["location"] for line in shown] == ["app.py:3", "app.py:4"]
    for line in shown:
        (in_text,) = (each for each in text.splitlines() if line["source"][:20] in each)
        assert line["share_text"] in in_text and line["location"] in in_text
    (found,) = data["findings"]
    assert (found["location"], found["saving_ns"], found["source_id"]) == ("app.py:3", 700 * MS, 0)


def test_the_source_has_the_figures_of_kprof_lines(report, run_main):
    typical("t")
    (file,) = report("--source")["source"]["files"]
    assert file["excerpts"] == [[1, TYPICAL_SOURCE.splitlines()]]
    printed = [line.split() for line in run_main("lines", "t", "app.py").stdout.splitlines()]
    assert file["times"].keys() >= {"3", "4", "8"}
    for number, times in file["times"].items():
        expected = [*" ".join(times["cells"]).split(), number]
        assert expected in [words[: len(expected)] for words in printed]
    assert file["notes"]["3"] == [["native", "100% dgemm (OpenBLAS)"]]


def test_source_that_is_too_large_keeps_its_hot_lines_and_says_so(report, monkeypatch):
    monkeypatch.setattr(page, "MAX_SOURCE_BYTES", 20_000)
    generator, file = random.Random(1), SampledFile("t")
    file.source("big.py", "".join(f"x = '{generator.randbytes(40).hex()}'\n" for _ in range(2000)))
    file.source("small.py", "pass\n" * 100)
    file.source("unrelated.py", "pass\n")
    file.sample([own("f", 1500, "big.py")], count=9)
    file.sample([own("g", 1, "small.py")])
    file.end()
    source = report("--source")["source"]
    excerpts = {
        each["name"]: [(first, len(lines)) for first, lines in each["excerpts"]]
        for each in source["files"]
    }
    assert excerpts == {"big.py": [(1490, 21)], "small.py": [(1, 100)]}
    assert "only the hottest parts, or none, of 1 file" in source["note"]


def test_the_limits_of_the_parts_add_up_to_under_ten_megabytes():
    forged.File("t", 1).end()
    page_data()
    markup_bytes = Path("r.html").stat().st_size
    assert page.MAX_SUMMARY_BYTES + page.MAX_TIMELINE_BYTES + markup_bytes < 9_800_000
    assert page.MAX_FLAME_BYTES + page.MAX_SOURCE_BYTES < page.MAX_TIMELINE_BYTES / 2


def test_asking_for_source_that_the_trace_lacks_says_how_to_record_it(report):
    forged.File("t", 1).end()
    assert "record(lines=True)" in report("--source")["source"]["note"]


def test_without_source_no_text_of_the_program_is_in_the_page(report):
    with_a_finding("t")
    file = CompilingFile("t", 101)
    for types in ("Literal[str](marker_(literal))", "omitted(default='marker_default')"):
        file.call("total", file.compile("total", "list(int64)<iv=['marker_list']>", types, ms=900))
    file.end()
    markers = ["marker_line", "marker_cold", "marker_(literal)", "marker_default", "marker_list"]

    def found(*flags):
        text = f"{report(*flags)} {Path('r.html').read_text()}"  # decoded, and the no-script part
        return [marker for marker in [*markers, "marker"] if marker in text]

    assert found("--source") == [*markers, "marker"]
    assert found() == []
    data = read_page("r.html")
    assert "kprof report --source" in data["notes"]["lines"]
    assert (
        "--source"
        in next(each for each in data["findings"] if each["code"] == "slow-math")["message"]
    )


@pytest.mark.parametrize(
    ("constant", "shown"),
    [
        ("Literal[str](a * (b + (c)) + marker)", "Literal[str](…), int64"),
        ("Literal[str](:) marker)", "Literal[str](…), int64"),
        ("Literal[str](:( marker)", "Literal[str](…)"),  # its end is unknown, so the rest goes too
        (f"Literal[str]({'(marker' * 30}{')' * 30})", "Literal[str](…), int64"),
        ("omitted(default=((1, (2, 3)), 'marker'))", "omitted(default=…), int64"),
        ("UniTuple(Literal[str](marker) x 2)", "UniTuple(Literal[str](…) x 2), int64"),
        ("list(unicode_type)<iv=['> marker']>", "list(unicode_type), int64"),
    ],
)
def test_without_source_no_part_of_a_constant_in_a_type_is_left(report, constant, shown):
    file = CompilingFile("t")
    for types in (("float64", "int64"), (constant, "int64"), ("int8", "int64"), ("bool", "int64")):
        file.call("total", file.compile("total", *types, ms=900))
    file.end()
    data = report()
    assert "marker" not in f"{data} {Path('r.html').read_text()}"
    assert f"total({shown})" in [title for title, *_ in data["compilation"]]


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("/bin/python3 -X dev -uc code 1", "/bin/python3 -X dev -uc … 1"),
        ("mpirun -c 4 python -ccode 1", "mpirun -c 4 python -c … 1"),
        ("python -cimport/python", "python -c …"),
        ("ipython -c code", "ipython -c …"),
        ("sh -c 'cd run && python3 -u -c code' 1", "sh -c cd run && python3 -u -c … 1"),
        ("python app.py -c config", None),
        ("python -m app -c config", None),
    ],
)
def test_without_source_the_command_has_no_program_text(command, shown):
    forged.File("t", 1).end()
    summary = kprof.load("t").summary().to_dict()
    summary["meta"]["command"] = shlex.split(command)
    assert " ".join(without_source(summary)["meta"]["command"]) == (shown or command)


def test_a_notebooks_cell_has_one_name_in_the_lines_the_frames_and_the_source(monkeypatch):
    monkeypatch.setattr(notebook_cells, "_cell_names", lambda: {"123.py": "In[5]"})
    file = SampledFile("t")
    file.source("/cells/123.py", "open('123.py')\n")
    file.sample([own("<module>", 1, "/cells/123.py")], count=20)
    file.end()
    kprof.load("t").write_html("r.html", source=True)
    data = read_page("r.html")
    (line,), (_, function), (source,) = (
        data["lines"],
        data["flame"]["functions"],
        data["source"]["files"],
    )
    assert (line["location"], function["file"], source["name"]) == ("In[5]:1", "In[5]", "In[5]")
    assert (line["source_id"], function["source_id"]) == (0, 0)
    assert source["excerpts"] == [[1, ["open('123.py')"]]] and "1" in source["times"]


@pytest.mark.parametrize("flags", [0, fmt.FILE_TOTALS_ONLY])
def test_each_row_has_a_history_whether_or_not_the_run_was_folded(report, flags):
    file = forged.File("t", 100, flags=flags)
    file.span(forged.label("once"), MS)
    for call in range(1000):
        file.span(forged.label("step"), MS if call < 500 else 3 * MS)
    file.end()
    data = report()
    (history,) = data["history"]
    assert data["rows"][history["row"]]["name"] == "step" and data["left_out"]["history"] == 0
    assert (sum(history["calls"]), sum(history["total_ns"])) == (1000, 2000 * MS)
    assert (history["first_ns"], history["last_ns"]) == (MS, 3 * MS)
    assert history["slowest"].startswith("slowest: 3.00 ms at 501 ms")
    if not flags:
        data = report("--from", "1001ms")
        (history,), axis = data["history"], data["history_axis"]
        assert sum(history["calls"]) == data["rows"][0]["calls"] and history["calls"][0]
        assert 0 <= 1001 * MS - axis["start_ns"] < axis["interval_ns"]
