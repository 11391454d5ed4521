"""The recipe "Add a metric" of docs/internals/contributing.md, applied to a copy of the source."""

import csv
import io
import json
import shutil
import subprocess
import sys

import pytest

from support.helpers import REPOSITORY
from support.pages import read_page

pytestmark = pytest.mark.slow

#: For each file that the recipe changes: the text to find, and its replacement.
EDITS = {
    "tracefile/layout.py": (
        "COUNTERS: tuple[Field, ...] = (",
        'COUNTERS: tuple[Field, ...] = (Field(200, "thread_time"), ',
    ),
    "_native/lib/counters.h": (
        "    default:",
        "    case KP_COUNTER_THREAD_TIME: return kp_system_ns(CLOCK_THREAD_CPUTIME_ID);\n"
        "    default:",
    ),
    "core/pyengine/counters.py": (
        "]] = {",
        ']] = {"thread_time": __import__("time").thread_time_ns, ',
    ),
    "analysis/columns.py": (
        "]\n\n\ndef columns_in",
        'Column("thread_ns", "Thread time", Unit.TIME, source="thread_time", metric="thread"),\n'
        "]\n\n\ndef columns_in",
    ),
    "analysis/schema.py": ("\n\nclass Node(", "    thread_ns: int | None\n\n\nclass Node("),
}
PROGRAM = """
    import time, kprof
    with kprof.region("outer"):
        with kprof.kernel("busy"):
            until = time.thread_time() + 0.03
            while time.thread_time() < until:
                pass
        with kprof.kernel("asleep"):
            time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def changed_checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(REPOSITORY / "kprof", folder / "kprof", ignore=ignore)
    shutil.copy(REPOSITORY / "setup.py", folder)
    for name, (old, new) in EDITS.items():
        path = folder / "kprof" / name
        assert path.read_text().count(old) == 1, name
        path.write_text(path.read_text().replace(old, new))
    for arguments in (["-m", "kprof.tracefile.c_header"], ["setup.py", "build_ext", "-i"]):
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("engine", ["c", "python"])
def test_five_changed_files_add_a_metric(changed_checkout, engine, cli, script):
    env = {"PYTHONPATH": str(changed_checkout), "KPROF_ENGINE": engine}
    assert "thread time" in cli("run", "-o", "t", script(PROGRAM), env=env).stderr

    summary = json.loads(cli("report", "t", "--format", "json", env=env).stdout)
    assert summary["meta"]["processes"][0]["engine"] == engine
    thread_ns = {row["name"]: row["thread_ns"] for row in summary["rows"]}
    assert thread_ns["outer"] >= thread_ns["busy"] + thread_ns["asleep"]
    assert thread_ns["busy"] >= 30_000_000 > thread_ns["asleep"]

    rows = csv.DictReader(io.StringIO(cli("report", "t", "--format", "csv", env=env).stdout))
    assert {row["name"]: int(row["thread_ns"]) for row in rows} == thread_ns
    cli("report", "t", "-o", "r.html", env=env)
    page = read_page("r.html")
    assert {"key": "thread_ns", "title": "Thread time", "unit": "time"} in page["columns"]
    assert {row["name"]: row["thread_ns"] for row in page["rows"]} == thread_ns
    compared = cli("diff", "t", "t", "--metric", "thread", "--format", "json", env=env)
    assert "busy" in [row["name"] for row in json.loads(compared.stdout)["rows"]]


FOLDED_PROGRAM = """
    import kprof
    with kprof.record("whole"), kprof.record("totals", totals_only=True), kprof.region("outer"):
        for _ in range(1000):
            with kprof.kernel("a"), kprof.kernel("a"), kprof.kernel("b"):
                pass
"""


@pytest.mark.parametrize("engine", ["c", "python"])
def test_the_metric_survives_folding(changed_checkout, engine, cli, python, script):
    env = {"PYTHONPATH": str(changed_checkout), "KPROF_ENGINE": engine}
    assert python(script(FOLDED_PROGRAM), env=env).returncode == 0

    def thread_times(trace):
        summary = json.loads(cli("report", trace, "--format", "json", env=env).stdout)
        return {row["name"]: row["thread_ns"] for row in summary["rows"]}

    whole = thread_times("whole")
    assert whole["outer"] > 0 and thread_times("totals") == whole
