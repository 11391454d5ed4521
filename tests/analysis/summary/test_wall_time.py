"""The top of the report adds up to the wall time, whatever the program did and however it ended."""

import os
import random
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.live.views.tree import TreeView
from kprof.report import overview
from kprof.report.canvas import Canvas
from kprof.report.html import content
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory.host import host_name
from kprof.tracefile.header import pack_heartbeat, read_header
from support import forged
from support.forged import label
from support.helpers import MS, Result, only_file, recorded

PARTS = ("wall_ns", "untracked_ns", "paused_ns", "unrecorded_ns", "section_only_ns")
SEEDS = range(int(os.environ.get("KPROF_TEST_EXAMPLES", 60)))


class RandomProgram:
    """Takes random steps on up to three threads, one at a time, and keeps its own accounts."""

    def __init__(self, pick, clock, threads):
        self.pick, self.clock, self.threads = pick, clock, threads
        self.stacks = [[] for _ in threads]  # (annotation, row's key or None if paused)
        self.section, self.section_is_recorded = None, False
        self.paused = False
        self.times = Counter()  # by the summary's key
        self.row_ns = Counter()

    def run(self, steps):
        actions = [self.begin, self.end] * 3
        actions += [self.toggle_pause, self.toggle_section, self.burst, self.burst]
        for action in self.pick.choices(actions, k=steps):
            index = self.pick.randrange(len(self.threads))
            self.threads[index].submit(action, self.stacks[index]).result()
            self.wait()

    def unwind(self):
        for thread, stack in zip(self.threads, self.stacks, strict=True):
            while stack:
                thread.submit(self.end, stack).result()
        if self.section:
            self.toggle_section(None)
        kprof.resume()

    def begin(self, stack):
        name, kind = self.pick.choice("ab"), self.pick.choice(["region", "for", "compile"])
        annotation = kprof.Annotation(fmt.CATEGORY_NAMES.index(kind), name)
        annotation.__enter__()
        stack.append((annotation, None if self.paused else (name, kind)))

    def end(self, stack):
        if stack:
            stack.pop()[0].__exit__(None, None, None)

    def toggle_pause(self, _):
        self.paused = not self.paused
        (kprof.pause if self.paused else kprof.resume)()

    def toggle_section(self, _):
        if self.section:
            self.section.stop()
            self.section, self.section_is_recorded = None, False
        else:
            self.section, self.section_is_recorded = kprof.Section("s"), not self.paused
            self.section.start()

    def burst(self, _):
        for _ in range(200):
            kprof.mark("m")

    def wait(self):
        ns = self.pick.randint(1, 50) * MS
        self.clock.advance(ns=ns)
        self.times["wall_ns"] += ns
        busy = [keys for stack in self.stacks if (keys := [key for _, key in stack if key])]
        for keys in busy:
            for key in set(keys):
                if key[1] == "compile" or keys[-1][1] != "compile":
                    self.row_ns[key] += ns
        if read_header(only_file("t")).is_full:
            self.times["unrecorded_ns"] += ns
        elif busy:
            self.times["overlap_ns"] += (len(busy) - 1) * ns
        elif self.section_is_recorded:
            self.times["section_only_ns"] += ns
        else:
            self.times["paused_ns" if self.paused else "untracked_ns"] += ns


def stamp_heartbeat(path, time_ns):
    with open(path, "r+b") as file:
        file.seek(fmt.HEARTBEAT_OFFSET)
        file.write(pack_heartbeat(read_header(path).start_ns, time_ns))


def assert_every_view_adds_up(summary):
    """Check the exact times of the HTML page and notebooks, and the percentages in the text."""
    data = summary.to_dict()
    lines = [line for line in content.tree_lines(data, 3) if line.depth == 0]
    hidden_ns = 0 if overview.has_overlap(data) else data["overlap_ns"]
    assert sum(line.total_ns for line in lines) - hidden_ns == data["wall_ns"]
    assert all(line.total_ns >= 0 for line in lines if line.name != "(overlap)")
    if data["rows"] and data["wall_ns"]:
        table = str(summary).partition(" time went")[2].partition("\n\n")[0]
        shares = re.findall(r"^[\w(].*? <?(-?[\d.]+)%", table, re.MULTILINE)
        rounding = sum(0.1 if "." in share else 0.5 for share in shares)
        assert sum(map(float, shares)) == pytest.approx(100, abs=rounding)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_with_pauses_limits_and_kills_match_their_own_accounts(seed, clock):
    pick = random.Random(seed)
    fate = ("ends", "killed", "running")[seed % 3]
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(pick.randint(1, 3))]
        program = RandomProgram(pick, clock, threads)
        with kprof.record("t", auto=False, max_size=pick.choice(["20K", "32K", "1G"])):
            try:
                program.run(pick.randint(3, 50))
                if fate == "killed":  # what a kill leaves: the file as it is now, and a heartbeat
                    shutil.copytree("t", "killed")
                    stamp_heartbeat(only_file("killed"), clock.ns)
                if fate != "ends":
                    trace = kprof.load("killed" if fate == "killed" else "t")
                    with mock.patch("kprof.tracefile.read.liveness.now_ns", lambda _: clock.ns):
                        check_against_accounts(trace, program, fate)
            finally:
                program.unwind()
    if fate == "ends":
        check_against_accounts(kprof.load("t"), program, fate)


def check_against_accounts(trace, program, fate):
    summary = trace.summary()
    data = summary.to_dict()
    codes = {finding["code"] for finding in data["findings"]}
    assert (data["running"], "still-running" in codes) == (fate == "running",) * 2
    assert ("killed" in codes) == (fate == "killed")
    assert data["complete"] == (fate == "ends" and "dropped" not in codes)
    assert [data[key] for key in PARTS] == [program.times[key] for key in PARTS]

    row_ns = Counter({(row["name"], row["kind"]): row["total_ns"] for row in data["rows"]})
    del row_ns["s", "section"]
    if "dropped" in codes:
        assert row_ns <= program.row_ns  # a span whose end was dropped must not look like a hang
    else:
        assert (row_ns, data["overlap_ns"]) == (program.row_ns, program.times["overlap_ns"])

    assert_every_view_adds_up(summary)
    for options in ({"within": "a"}, {"skip_first": 1}, {"within": "b", "skip_first": 1}):
        try:
            filtered = trace.summary(**options)
        except ValueError:  # the filter selects nothing
            continue
        assert_every_view_adds_up(filtered)
        assert filtered.to_dict()["wall_ns"] <= data["wall_ns"]


@pytest.mark.parametrize("seed", range(10))
def test_random_ranks_and_workers_add_up_with_and_without_filters(seed):
    forged.varied("t", seed, processes=1 + seed % 5)
    for options in ({}, {"within": "a"}, {"skip_first": 1}):
        assert_every_view_adds_up(kprof.load("t").summary(**options))


def top_level_ms(data):
    lines = content.tree_lines(data, 100)
    return {line.name: line.total_ns / MS for line in lines if line.depth == 0}


def test_the_time_of_workers_is_subtracted_as_overlap():
    main, *workers = (forged.File("t", pid, worker=pid > 1) for pid in (1, 2, 3))
    main.span(label("setup"), 10 * MS)
    for worker in workers:
        worker.ns = 10 * MS
        worker.span(label("work"), 80 * MS)
        worker.end()
    main.ns = 100 * MS
    main.end()
    assert top_level_ms(Result("t").data) == {
        "work": 160,
        "setup": 10,
        "(untracked, main process)": 90,
        "(overlap)": -160,
    }
    assert re.search(r"\n\(overlap\) +-160 ms +-160%", str(kprof.load("t").summary()))


def test_ranks_are_summed_in_the_tree_and_averaged_outside_it():
    for rank, busy_ms in enumerate([20, 60]):
        file = forged.File("t", 100 + rank, rank=rank)
        file.span(label("step"), busy_ms * MS)
        file.ns = 100 * MS
        file.end()
    assert top_level_ms(Result("t").data) == {"step": 80, "(untracked)": 60, "(overlap)": -40}


def test_the_viewer_lists_the_same_parts_as_the_report(clock):
    with recorded("t") as result:
        with kprof.Annotation(fmt.COMPILE, "f"):
            clock.advance(1)
            with kprof.region("overload"):
                clock.advance(2)
        section = kprof.Section("s")
        section.start()
        clock.advance(4)
        section.stop()
        kprof.pause()
        clock.advance(8)
        kprof.resume()
        clock.advance(16)
    outside = {"(in sections only)": 4, "(paused)": 8, "(untracked)": 16}
    assert top_level_ms(result.data) == {"(compilation)": 1, "(run by the compiler)": 2, **outside}

    analysis, canvas = LiveAnalysis("t"), Canvas()
    analysis.read()
    TreeView().draw(analysis.snapshot(), canvas, 20)
    shown = re.findall(r"^(\S.*?) [ \d]* ([\d.]+) ms", canvas.plain(), re.MULTILINE)
    shown = {name: float(ms) for name, ms in shown if name[0] in "f("}
    assert shown == {"f (compile)": 3, **outside}


def test_a_damaged_heartbeat_is_ignored():
    file = forged.File("t", 1, host=host_name())
    file.put(fmt.BEGIN, label("solve"))
    stamp_heartbeat(file.path, 5000 * MS)
    assert Result("t").row("solve")["total_ns"] == 5000 * MS
    data = bytearray(file.path.read_bytes())
    data[fmt.HEARTBEAT_OFFSET + 3] ^= 1
    file.path.write_bytes(data)
    result = Result("t")
    assert result["wall_ns"] == 0
    assert "how long the program ran after that is unknown" in result["findings"][0]["message"]


def test_an_idle_worker_does_not_lengthen_the_run_but_a_busy_one_is_counted_to_its_heartbeat():
    main, idle, busy = (
        forged.File("t", pid, worker=pid > 1, host=host_name()) for pid in (1, 2, 3)
    )
    idle.span(label("task"), MS)
    busy.put(fmt.BEGIN, label("stuck"))
    main.ns = 100 * MS
    main.end()
    stamp_heartbeat(idle.path, 900 * MS)
    stamp_heartbeat(busy.path, 70 * MS)
    result = Result("t")
    assert (result["wall_ns"], result.row("stuck")["total_ns"]) == (100 * MS, 70 * MS)


def test_compilation_is_one_figure_in_the_overview_the_headlines_and_the_finding():
    file = forged.File("t", 1)
    file.put(fmt.BEGIN, label("solve", fmt.FOR))
    file.put(fmt.BEGIN, label("solve", fmt.COMPILE))
    file.put(fmt.BEGIN, label("helper", fmt.COMPILE))
    file.ns += 200 * MS
    file.put(fmt.END, label("helper", fmt.COMPILE), fmt.END_CACHED)
    file.ns += 500 * MS
    file.put(fmt.END, label("solve", fmt.COMPILE))
    file.ns += 300 * MS
    file.put(fmt.END, label("solve", fmt.FOR))
    file.end()
    summary = kprof.load("t").summary()
    text = summary.text(full=True)
    figures = re.findall(r"^(\S.*?) +1 +(\d+) ms", text, re.MULTILINE)
    assert dict(figures) == {
        "(compilation)": "500",
        "(loading from cache)": "200",
        "solve": "300",
        "compiling solve": "700",
        "compiling helper": "200",
    }
    assert "Compiling took 500 ms," in " ".join(text.split())
    assert ("Compiling", "500 ms", False) in content.headlines(summary.to_dict())
