"""Every command works at and beyond each limit in docs/reference/limits.md, in limited memory."""

import json
import re
import resource
import textwrap
from pathlib import Path

import pytest

from kprof.tracefile import layout
from support.helpers import assert_one_line_error

pytestmark = pytest.mark.slow
GB = 1 << 30
# Each BLAS thread and each malloc arena reserves address space, which counts against the limit.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}

# Draws every view of the live viewer, scrolled to its end.
VIEW = """
from kprof.analysis.live.follow import LiveAnalysis
from kprof.live.app import Viewer
from kprof.live.feed import Feed
analysis = LiveAnalysis("t")
analysis.read()
viewer = Viewer(Feed(analysis))
for viewer.current_view in viewer.views:
    viewer.current_view.move(10**6)
    print(viewer._draw(120, 40).plain())
"""


@pytest.fixture
def capped(python):
    """Like the `python` fixture, with limits on address space and CPU time."""

    def run(*args, memory=GB):
        def cap():
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
            resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # generous; it only ends a hang

        return python(*args, env=ONE_THREAD, preexec_fn=cap)

    return run


@pytest.fixture
def record(capped):
    """A function that runs source code in a capped process, recording it as "t"."""

    def run(source):
        body = textwrap.indent(textwrap.dedent(source), "    ")
        done = capped("-c", f"import kprof\nwith kprof.record('t', auto=False):{body}")
        assert (done.returncode, done.stderr) == (0, "")

    return run


@pytest.fixture
def read(capped):
    """Read the trace in every way. Return the summary, and the text report on one line."""

    def run():
        commands = [["report", "t", "-o", f"report.{ext}"] for ext in ("txt", "json", "html")]
        commands += [["export", "t", "-o", f"t.{ext}"] for ext in ("pftrace", "json", "speedscope")]
        commands += [["events", "t"], ["diff", "report.json", "t"], ["view", "t"]]
        for command in [*(["-m", "kprof", *words] for words in commands), ["-c", VIEW]]:
            done = capped(*command)
            assert done.returncode == 0, (command, done.stderr[-2000:])
        # Arrow reserves gigabytes of address space that it never uses.
        assert (
            capped("-m", "kprof", "export", "t", "-o", "t.parquet", memory=8 * GB).returncode == 0
        )
        text = " ".join(Path("report.txt").read_text("utf-8").split())
        return json.loads(Path("report.json").read_bytes()), text

    return run


def test_names_are_whole_up_to_the_limit_and_cut_past_it(record, read):
    record(rf"""
        for text in ("x", "求", "a.", "A<", "\x1b "):
            for number in range(5):
                with kprof.kernel(str(number) + text * 40_000):
                    kprof.mark(text * 40_000)
        kprof.fence("w" * {layout.MAX_NAME_BYTES - 1} + "!")
        kprof.push_region("y" * 10**7)
    """)
    summary, text = read()
    names = {row["name"] for row in summary["rows"]}
    assert {"w" * (layout.MAX_NAME_BYTES - 1) + "!", "y" * layout.MAX_NAME_BYTES} < names
    assert (len(names), summary["complete"]) == (27, True)
    assert len(text) < 5000


def test_spans_are_counted_down_to_the_limit_and_dropped_below_it(record, read):
    record(f"""
        for order in (1, -1):  # so that each name is nested both inside and outside every other
            for number in range({layout.MAX_DEPTH + 10})[::order]:
                kprof.push_region(f"level {{number}}")
            for _ in range({layout.MAX_DEPTH + 10}):
                kprof.pop_region()
    """)
    summary, text = read()
    assert sum(row["calls"] for row in summary["rows"]) == 2 * layout.MAX_DEPTH
    assert (summary["dropped_events"], summary["complete"]) == (40, False)
    assert "nested over 16,384 deep" in text


def test_past_the_limit_on_names_the_report_stays_bounded_and_says_why(record, capped):
    record(f"""
        for number in range({layout.MAX_LABELS + 10}):
            kprof.fence(f"step {{number}}")
    """)
    text = " ".join(capped("-m", "kprof", "report", "t").stdout.split())
    merged = re.search(r"\(too many names\) fence ([\d,]+) ", text)[1].replace(",", "")
    assert 0 <= int(merged) - (layout.MAX_LABELS + 10 - layout.PRINTED_LABELS) < 10
    assert "Keep counters out of names" in text
    done = capped("-m", "kprof", "report", "t", "-o", "report.json", memory=GB // 3)
    assert_one_line_error(done, "out of memory", "names")
