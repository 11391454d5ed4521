"""Every command answers at and past each limit in docs/reference/limits.md, with capped memory."""

import json
import re
import resource
import textwrap
from pathlib import Path

import pytest

from kprof.tracefile import layout as fmt
from support.helpers import assert_one_line_error

pytestmark = pytest.mark.slow
GB = 1 << 30
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}  # each reserves addresses

VIEW = """
from kprof.analysis.live.follow import LiveAnalysis
from kprof.live.app import Viewer
from kprof.live.feed import Feed
(watch := LiveAnalysis("t")).read()
viewer = Viewer(Feed(watch))
for viewer.shown in viewer.views:
    viewer.shown.move(10**6)
    print(viewer._draw(120, 40).plain())
"""


@pytest.fixture
def capped(python):
    def run(*args, memory=GB):
        def cap():
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
            resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # far above need: it ends a hang

        return python(*args, env=ONE_THREAD, preexec_fn=cap)

    return run


@pytest.fixture
def record(capped):
    def run(source):
        body = textwrap.indent(textwrap.dedent(source), "    ")
        done = capped("-c", f"import kprof\nwith kprof.record('t', auto=False):{body}")
        assert (done.returncode, done.stderr) == (0, "")

    return run


@pytest.fixture
def read(capped):
    """Read the trace in every way. Return the summary, and the text report on one line."""

    def run():
        commands = [["report", "t", "-o", f"report.{end}"] for end in ("txt", "json", "html")]
        commands += [["export", "t", "-o", f"t.{end}"] for end in ("pftrace", "json", "speedscope")]
        commands += [["events", "t"], ["diff", "report.json", "t"], ["view", "t"]]
        for command in [*(["-m", "kprof", *words] for words in commands), ["-c", VIEW]]:
            done = capped(*command)
            assert done.returncode == 0, (command, done.stderr[-2000:])
        # Arrow reserves gigabytes of addresses that it never uses.
        assert (
            capped("-m", "kprof", "export", "t", "-o", "t.parquet", memory=8 * GB).returncode == 0
        )
        text = " ".join(Path("report.txt").read_text("utf-8").split())
        return json.loads(Path("report.json").read_bytes()), text

    return run


def test_names_are_whole_up_to_the_limit_and_cut_past_it(record, read):
    record(rf"""
        for part in ("x", "求", "a.", "A<", "\x1b "):
            for number in range(5):
                with kprof.kernel(str(number) + part * 40_000):
                    kprof.mark(part * 40_000)
        kprof.fence("w" * {fmt.MAX_NAME_BYTES - 1} + "!")
        kprof.push_region("y" * 10**7)
    """)
    summary, text = read()
    names = {row["name"] for row in summary["rows"]}
    assert {"w" * (fmt.MAX_NAME_BYTES - 1) + "!", "y" * fmt.MAX_NAME_BYTES} < names
    assert (len(names), summary["complete"]) == (27, True)
    assert len(text) < 5000


def test_spans_are_counted_down_to_the_limit_and_dropped_below_it(record, read):
    record(f"""
        for order in (1, -1):  # each name is then met both above and below every other
            for number in range({fmt.MAX_DEPTH + 10})[::order]:
                kprof.push_region(f"level {{number}}")
            for _ in range({fmt.MAX_DEPTH + 10}):
                kprof.pop_region()
    """)
    summary, text = read()
    assert sum(row["calls"] for row in summary["rows"]) == 2 * fmt.MAX_DEPTH
    assert (summary["dropped_events"], summary["complete"]) == (40, False)
    assert "nested over 16,384 deep" in text


def test_past_the_limit_on_names_the_report_stays_bounded_and_says_why(record, capped):
    record(f"""
        for number in range({fmt.MAX_LABELS + 10}):
            kprof.fence(f"step {{number}}")
    """)
    text = " ".join(capped("-m", "kprof", "report", "t").stdout.split())
    folded = re.search(r"\(too many names\) ([\d,]+) ", text)[1].replace(",", "")
    assert 0 <= int(folded) - (fmt.MAX_LABELS + 10 - fmt.PRINTED_LABELS) < 10
    assert "Keep counters out of names" in text
    done = capped("-m", "kprof", "report", "t", "-o", "report.json", memory=GB // 3)
    assert_one_line_error(done, "out of memory", "names")
