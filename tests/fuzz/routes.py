"""Every way of reading a trace. Each must give an answer or a `TraceError`, and nothing else."""

import contextlib
import io
import json
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import kprof
from fuzz import cases
from kprof.analysis.live.follow import LiveAnalysis
from kprof.cli import main
from kprof.live import header, plain
from kprof.live.names import with_short_names
from kprof.live.views import VIEWS
from kprof.report.canvas import Canvas
from kprof.tracefile.read import accelerator

_ATHERIS = "INFO: Instrumenting"


def check(case, routes=None):
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.filterwarnings("error", ".* encountered in ")  # NumPy's, of an overflow
        cases.write(case, root := Path(name))
        chosen = diff if (root / "saved.json").exists() else ROUTES[sum(case[:1]) % len(ROUTES)]
        for route in routes or [chosen]:
            with contextlib.suppress(kprof.TraceError):
                route(root / "t")


def command(*words):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, words)))
    text, complaint = (stream.buffer.getvalue().decode() for stream in (out, err))
    assert status == 0 or (status == 2 and complaint)
    assert all(line.startswith(("kprof: ", _ATHERIS)) for line in complaint.splitlines())
    assert "\x1b" not in text + complaint
    return text


@contextlib.contextmanager
def numpy_twins():
    """Read as the Python engine does."""
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            loops = name.startswith(("kprof.analysis.", "kprof.tracefile.")) and vars(module)
            if loops and loops.get("scan", 0) is accelerator.scan and module is not accelerator:
                stack.enter_context(mock.patch.object(module, "scan", None))
        yield


def summary(trace):
    found = kprof.load(trace).summary(jobs=1)
    data = found.to_dict()
    with numpy_twins():
        assert kprof.load(trace).summary(jobs=1).to_dict() == data, "the twins differ"
    json.dumps(data, allow_nan=False)
    assert data["complete"] or any(one["severity"] == "error" for one in data["findings"])
    assert "\x1b" not in str(found)
    found._repr_html_()


def pages(trace):
    command("report", trace, "-j1", "-o", trace.with_suffix(".html"))
    command("report", trace, "-j1", "--format", "csv")


def events(trace):
    command("events", trace)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!.* encountered in )")  # of losses
        kprof.load(trace).spans()


def exports(trace):
    for ending in ("pftrace", "parquet", "json", "speedscope"):
        command("export", trace, "-o", path := trace.with_suffix(f".{ending}"))
        if ending in ("json", "speedscope") and path.exists():
            json.loads(path.read_bytes())
    command("export", trace, "--from", "2ms", "--to", "40ms", "-o", trace.with_suffix(".json"))


def narrowing(trace):
    command("report", trace, "-j1", "--skip-first", "1")
    command("report", trace, "-j1", "--within", "a", "--skip-first", "1")


def viewer(trace):
    (watch := LiveAnalysis(str(trace))).read()
    picture, views = with_short_names(watch.picture()), [view() for view in VIEWS]
    plain.describe(picture, Canvas())
    for view in views:
        view.draw(picture, canvas := Canvas(100), 30)
        header.draw_header(picture, views, view, False, canvas)
        assert "\x1b" not in canvas.plain()


def diff(trace):
    old = saved if (saved := trace.with_name("saved.json")).exists() else trace
    command("diff", old, trace)
    command("diff", trace, old, "--metric", "p50", "--only", "*", "--format", "json")


ROUTES = (summary, pages, events, exports, summary, narrowing, viewer, diff)
