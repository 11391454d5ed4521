"""Every way ("route") of reading a trace. Each must give a result or raise `TraceError`."""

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
from kprof.live.short_names import with_short_names
from kprof.live.views import VIEWS
from kprof.report.canvas import Canvas
from kprof.report.html.without_source import without_source
from kprof.tracefile.read import accelerator

_ATHERIS_MESSAGE = "INFO: Instrumenting"


def check(case, routes=None):
    """Write a case's files, and read them by `routes`, or by the route that the case chooses."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.filterwarnings("error", ".* encountered in ")  # NumPy's overflow warnings
        root = Path(name)
        cases.write(case, root)
        chosen = diff if (root / "saved.json").exists() else ROUTES[sum(case[:1]) % len(ROUTES)]
        for route in routes or [chosen]:
            with contextlib.suppress(kprof.TraceError):
                route(root / "t")


def command(*words):
    """Run a command in this process, check that it ends cleanly, and return its stdout."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, words)))
    text, errors = (stream.buffer.getvalue().decode() for stream in (out, err))
    assert status == 0 or (status == 2 and errors)
    assert all(line.startswith(("kprof: ", _ATHERIS_MESSAGE)) for line in errors.splitlines())
    assert "\x1b" not in text + errors
    return text


@contextlib.contextmanager
def without_c_scan():
    """Use the NumPy versions of the C scanning loops, as the Python engine does."""
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if not name.startswith(("kprof.analysis.", "kprof.tracefile.")):
                continue
            if vars(module).get("scan", 0) is accelerator.scan and module is not accelerator:
                stack.enter_context(mock.patch.object(module, "scan", None))
        yield


def summary(trace):
    result = kprof.load(trace).summary(jobs=1)
    data = result.to_dict()
    with without_c_scan():
        assert kprof.load(trace).summary(jobs=1).to_dict() == data, "C and NumPy differ"
    json.dumps(data, allow_nan=False)
    assert data["complete"] or any(finding["severity"] == "error" for finding in data["findings"])
    assert "\x1b" not in str(result)
    result._repr_html_()
    without_source(data)  # the page below is written with its source


def pages(trace):
    command("report", trace, "-j1", "-o", trace.with_suffix(".html"), "--source")
    command("report", trace, "-j1", "--format", "csv")


def lines(trace):
    command("lines", trace)


def events(trace):
    command("events", trace)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!.* encountered in )")  # ignore warnings of lost data
        kprof.load(trace).spans()


def exports(trace):
    for extension in ("pftrace", "parquet", "json", "speedscope"):
        path = trace.with_suffix(f".{extension}")
        command("export", trace, "-o", path)
        if extension in ("json", "speedscope") and path.exists():
            json.loads(path.read_bytes())
    command("export", trace, "--from", "2ms", "--to", "40ms", "-o", trace.with_suffix(".json"))


def filters(trace):
    command("report", trace, "-j1", "--skip-first", "1")
    command("report", trace, "-j1", "--within", "a", "--skip-first", "1")
    command("report", trace, "-j1", "--from", "2ms", "--to", "40ms")


def viewer(trace):
    analysis = LiveAnalysis(str(trace))
    analysis.read()
    snapshot = with_short_names(analysis.snapshot())
    views = [view() for view in VIEWS]
    plain.describe(snapshot, Canvas())
    for view in views:
        canvas = Canvas(100)
        view.draw(snapshot, canvas, 30)
        header.draw_header(snapshot, views, view, False, canvas)
        assert "\x1b" not in canvas.plain()


def diff(trace):
    saved = trace.with_name("saved.json")
    old = saved if saved.exists() else trace
    command("diff", old, trace)
    command("diff", old, trace, "--metric", "cpu")
    command("diff", trace, old, "--metric", "p50", "--only", "*", "--format", "json")


# `summary` is listed twice, so that it is chosen more often.
ROUTES = (summary, pages, events, exports, summary, filters, viewer, diff, lines)
