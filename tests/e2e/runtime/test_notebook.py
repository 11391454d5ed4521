"""The magics, in a real IPython kernel and in a terminal IPython."""

import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from jupyter_client import KernelManager

import kprof
from support.helpers import Result, c_engine_only
from support.line_helpers import SPIN, line_marked, needs_sampler
from support.pages import read_page

TIMEOUT_SECONDS = 120


class Outcome(NamedTuple):
    """What running one cell produced."""

    status: str
    value: str | None
    displays: list
    printed: str
    error: dict | None

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.error["traceback"]))


class Kernel:
    """An IPython kernel in another process. Call it to run a cell."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.manager = KernelManager(transport="ipc", ip=f"{folder}/socket")
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT_SECONDS)

    def __call__(self, code, interrupt_at=None, **options):
        """Run `code`, and interrupt it when it prints the text `interrupt_at`."""
        messages = []

        def on_message(message):
            messages.append((message["msg_type"], message["content"]))
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=on_message, timeout=TIMEOUT_SECONDS, stop_on_error=False, **options
        )

        def contents_of(kind):
            return [content for message_type, content in messages if message_type == kind]

        return Outcome(
            reply["content"]["status"],
            next(
                (content["data"]["text/plain"] for content in contents_of("execute_result")), None
            ),
            [
                content["data"]
                for content in contents_of("display_data") + contents_of("execute_result")
            ],
            "".join(content["text"] for content in contents_of("stream")),
            next(iter(contents_of("error")), None),
        )

    def calls(self, variable="run"):
        """Return each row's finished and unfinished calls, for the recording in `variable`."""
        rows = f"{variable}.summary().to_dict()['rows']"
        return eval(self(f"{{r['name']: (r['calls'], r['unfinished']) for r in {rows}}}").value)


@pytest.fixture(scope="module")
def shared_kernel():
    # Not `tmp_path`, which can be too long for a Unix socket's path.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, folder)
        kernel = Kernel(folder)
        patch.undo()
        try:
            assert kernel("%load_ext kprof\nimport asyncio, time, kprof").status == "ok"
            yield kernel
        finally:
            kernel.client.stop_channels()
            kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel("run = None")
    yield shared_kernel
    assert shared_kernel("kprof.core.sinks.open_recordings()").value == "[]", (
        "a recording is still running"
    )


WORK = "with kprof.region('solve'):\n    with kprof.kernel('axpy'): x = 20\n"
ONCE = {"solve": (1, 0), "axpy": (1, 0)}


def test_a_cell_keeps_its_namespace_and_value_and_shows_one_summary(kernel):
    done = kernel(f"%%kprof -v run\n{WORK}x + 1")
    assert (done.status, done.value, done.printed) == ("ok", "21", "")
    summary, _ = done.displays
    assert all("axpy" in summary[form] for form in ("text/html", "text/plain"))
    assert (kernel("x, _").value, kernel.calls()) == ("(20, 21)", ONCE)


def test_a_report_is_headed_by_its_cell_in_both_forms(kernel):
    number = int(kernel("get_ipython().displayhook.exec_result.execution_count").value)
    (shown,) = kernel(f"%%kprof -v run\n# a comment\nx = '<b>'\n{WORK}").displays
    later = [kernel(expression).displays[0] for expression in ("run", "run.summary()")]
    for forms in (shown, *later):
        assert forms["text/plain"].startswith(f"kprof: In[{number + 1}]: x = '<b>' ...\n")
        assert f"kprof: In[{number + 1}]: x = &#x27;&lt;b&gt;&#x27; ...</b>" in forms["text/html"]
    (loaded,) = kernel("kprof.load(run.path).summary()").displays
    assert loaded["text/plain"].startswith("kprof: a Jupyter notebook\n")


def test_the_tables_of_kernels_are_collapsed_unless_the_full_report_is_asked_for(kernel):
    (brief,), (full,) = (kernel(f"%%kprof {flag}\n{WORK}").displays for flag in ("", "--full"))
    assert brief["text/html"].index("<details>") < brief["text/html"].index("Top kernels")
    assert "Top kernels" not in brief["text/plain"] and "`%%kprof --full`" in brief["text/plain"]
    assert "<details>" not in full["text/html"] and "Top kernels" in full["text/plain"]


def test_a_semicolon_hides_the_value_and_quiet_hides_the_summary(kernel):
    assert kernel("%%kprof -q  # a comment\n1 + 1;").displays == []


def test_a_cell_can_await(kernel):
    cell = "with kprof.region('wait'):\n    y = await asyncio.sleep(0, 7)\ny"
    done = kernel(f"%%kprof -v run\n{cell}")
    assert (done.value, len(done.displays), kernel.calls()) == ("7", 2, {"wait": (1, 0)})


@pytest.mark.parametrize(
    "cell",
    [
        f"%%kprof -v run\n%pwd\n!true\n{WORK}",
        f"%%kprof -v run\n%%time\n{WORK}",
        f"%%kprof -v run\n%%capture\n{WORK}",
        f"%%time\n%%kprof -v run\n{WORK}",
        f"%%capture\n%%kprof -v run\n{WORK}",
        f"%%kprof -v run\n%%kprof\n{WORK}",
        f"%%kprof -v run\nget_ipython().run_cell('1'); get_ipython().run_cell('')\n{WORK}",
        f"get_ipython().run_cell_magic('kprof', '-v run', {WORK!r})",
    ],
)
def test_other_magics_and_cells_work_inside_and_around_it(kernel, cell):
    assert kernel(cell).status == "ok"
    assert kernel.calls() == ONCE


@c_engine_only
@pytest.mark.parametrize("first", ["", "await asyncio.sleep(0)"])
def test_memory_and_sampling_see_the_cell(kernel, first):
    # The sampler may look for waiting threads only every 50 ms.
    kernel("import numpy as np, sys\ndef dawdle(): time.sleep(0.5)")
    cell = f"{first}\nwith kprof.region('r'):\n    a = np.ones(10**6); dawdle()"
    done = kernel(f"%%kprof --no-auto --memory --sample\n{cell}")
    assert (done.status, done.printed, kernel("sys.getprofile()").value) == ("ok", "", None)
    assert all(word in done.displays[0]["text/html"] for word in ("dawdle", "8.00 MB at the peak"))
    assert re.search(r"8.00 MB at the peak: In\[\d+\]:4", done.displays[0]["text/html"])


def test_a_silent_request_ends_its_recording(kernel):
    kernel(f"%%kprof -q -v run\n{WORK}", silent=True)
    kernel(WORK)
    assert kernel.calls() == ONCE


@pytest.mark.parametrize("outer", ["", "%%kprof -q -v run\n"])
def test_each_cell_of_a_file_that_is_run_has_its_own_recording(kernel, outer):
    for name in "ab":
        cell = f"%%kprof -q -v {name}\nwith kprof.region('{name}'): pass"
        (kernel.folder / f"{name}.ipy").write_text(cell)
    done = kernel(f"{outer}a = b = None\n%run a.ipy\n%run b.ipy\n{WORK}bool(a and b)")
    assert (done.value, kernel.calls("a"), kernel.calls("b")) == (
        "True",
        {"a": (1, 0)},
        {"b": (1, 0)},
    )
    if outer:
        assert kernel.calls() == ONCE | {"a": (1, 0), "b": (1, 0)}


def test_a_location_in_a_cell_is_shown_with_the_cells_number(kernel):
    cell = "@kprof.kernel\ndef relax(): pass\nrelax()"
    shown = kernel(f"%%kprof --no-auto -v run\n{cell}").displays
    number = kernel("len(In) - 2").value
    shown += kernel("run").displays + kernel("run.summary()").displays
    assert [f"In[{number}]:2" in display["text/plain"] for display in shown] == [True] * 3
    assert f"In[{number}]:2" in kernel("print(run.summary().text(full=True))").printed
    assert kernel("run.summary().to_dict()['rows'][0]['file']").value.endswith(".py'")


def test_an_exception_has_its_own_traceback_and_the_summary_still_shows(kernel):
    done = kernel("%%kprof -v run\n\nwith kprof.region('bad'):\n    1 / 0")
    assert (done.status, done.error["ename"]) == ("error", "ZeroDivisionError")
    assert re.findall(r"Cell In\[\d+\], line (\d+)|File ", done.traceback) == ["4"]
    assert (len(done.displays), kernel.calls()) == (1, {"bad": (1, 0)})


def test_a_cell_that_does_not_parse_records_nothing(kernel):
    done = kernel("%%kprof\nx = 1\nx = = 2")
    assert (done.error["ename"], done.displays) == ("SyntaxError", [])
    assert "line 3" in done.traceback


@pytest.mark.parametrize(
    ("wait", "error"),
    [
        ("while pause: time.sleep(0.01)", "KeyboardInterrupt"),
        # Short sleeps, since ipykernel sees an interrupt only when its event loop next wakes.
        ("while pause: await asyncio.sleep(0.01)", "CancelledError"),
    ],
)
def test_an_interrupt_propagates_closes_the_region_and_duplicates_no_event(kernel, wait, error):
    kernel("events = []; handle = kprof.register(events.append); pause = True")
    cell = (
        f"%%kprof -v run\nwith kprof.region('long'):\n    print('inside', flush=True)\n    {wait}"
    )
    done = kernel(cell, interrupt_at="inside")
    assert (done.error["ename"], len(done.displays)) == (error, 1)
    assert kernel.calls() == {"long": (1, 0)}

    kernel("pause = False")
    done = kernel(cell)
    assert (done.status, len(done.displays), kernel.calls()) == ("ok", 1, {"long": (1, 0)})
    names = kernel("handle.unregister(); [type(event).__name__ for event in events]").value
    assert eval(names) == ["PushRegionEvent", "PopRegionEvent"] * 2


def test_a_region_left_pushed_by_an_error_does_not_enclose_the_next_run(kernel):
    cell = "%%kprof -v run\nkprof.push_region('io')\n1 / n\nkprof.pop_region()"
    kernel("n = 0")
    kernel(cell)
    assert kernel.calls() == {"io": (0, 1)}
    kernel("n = 1")
    kernel(cell)
    assert kernel.calls() == {"io": (1, 0)}


def test_loading_again_adds_no_hooks_and_unloading_removes_them(kernel):
    hooks = "ip = get_ipython(); len(ip.input_transformers_post), "
    hooks += "sum(map(len, ip.events.callbacks.values()))"
    loaded = kernel(hooks).value
    kernel("%load_ext kprof\n%reload_ext kprof\nkprof.load_ipython_extension(get_ipython())")
    assert kernel(hooks).value == loaded
    assert len(kernel(f"%%kprof\n{WORK}").displays) == 1
    kernel("%unload_ext kprof")
    assert "not found" in kernel("%%kprof\n1").printed
    kernel("%load_ext kprof")
    assert kernel(hooks).value == loaded


def test_the_line_magic_returns_its_value_and_leaves_the_statement_as_typed(kernel):
    kernel("f = kprof.kernel('f')(lambda *a: a); name = 'run'")
    done = kernel("""z = %kprof --top 3 -v {name} f({name}, "$name  it's", -1)""")
    assert (len(done.displays), kernel.calls()) == (1, {"f": (1, 0)})
    assert eval(kernel("z").value) == ({"run"}, "$name  it's", -1)
    assert kernel("%kprof -q -- -len(z)").value == "-3"
    assert kernel("%kprof -q made = 5\nmade").value == "5"
    assert kernel("def g(local):\n    got = %kprof -q local * 2\n    return got\ng(4)").value == "8"


def test_an_exception_propagates_through_the_line_magic(kernel):
    done = kernel("%kprof 1 / 0")
    assert (done.error["ename"], len(done.displays)) == ("ZeroDivisionError", 1)
    assert "notebook.py" not in done.traceback


def test_the_trace_and_the_page_are_kept_and_replaced_only_by_force(kernel):
    assert kernel(f"%%kprof -o 'my run' --html page.html --source\n{WORK}").status == "ok"
    assert "axpy" in (kernel.folder / "page.html").read_text()
    assert read_page(kernel.folder / "page.html")["source"] is not None
    again = kernel("%%kprof -o 'my run'\nprint('ran')")
    assert (again.status, "add --force" in again.printed) == ("error", True)
    assert "axpy" in str(kprof.load(kernel.folder / "my run").summary())
    assert kernel("%%kprof -o 'my run' --force\nprint('ran')").printed == "ran\n"


def test_a_page_that_cannot_be_written_loses_neither_value_nor_recording(kernel):
    done = kernel(f"%%kprof -v run --html no/such.html\n{WORK}x")
    assert (done.value, "no/such.html" in done.printed, kernel.calls()) == ("20", True, ONCE)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ("--fast", "--fast"),
        ("-v 1x", "1x"),
        ("--top 0", "--top"),
        ("--max-size big", "big"),
        ("--source", "--html"),
    ],
)
def test_a_bad_option_is_one_line_and_the_cell_does_not_run(kernel, options, word):
    done = kernel(f"%%kprof {options}\nprint('ran')")
    assert (done.status, done.printed.count("\n"), word in done.printed) == ("error", 1, True)


def test_a_summary_and_a_recording_display_themselves(kernel):
    kernel(f"with kprof.record(auto=False) as run:\n    {WORK.replace(chr(10), chr(10) + '    ')}")
    for expression in ("run", "run.summary()"):
        (shown,) = kernel(expression).displays
        assert "<table" in shown["text/html"]
        assert "Where the time went" in shown["text/plain"]
    assert list(kernel("kprof.record()").displays[0]) == ["text/plain"]


def test_a_terminal_shows_text(python, tmp_path):
    cells = ["%load_ext kprof", f"%%kprof --no-auto -v run\nimport kprof\n{WORK}", "run"]
    code = f"for cell in {[*cells, 'run.summary()']!r}: get_ipython().run_cell(cell)"
    done = python("-m", "IPython", "--quick", "-c", code, env={"IPYTHONDIR": str(tmp_path)})
    assert (done.stdout.count("Where the time went"), "<div" in done.stdout) == (3, False)


def test_kprof_does_not_import_ipython(python):
    code = "with kprof.record(auto=False) as r: pass\nr.summary()._repr_html_()"
    done = python("-c", f"import sys, kprof\n{code}\nprint('IPython' in sys.modules)")
    assert done.stdout == "False\n"


BUSY_LINE = "end = time.thread_time() + 0.06\nwhile time.thread_time() < end: pass  # busy\n"


@needs_sampler
@pytest.mark.parametrize(
    ("cells", "mark"),
    [
        ([f"%%kprof -q -o TRACE\n\n{BUSY_LINE}"], "busy"),
        ([SPIN, "%%kprof -q -o TRACE\nspin(0.06)"], "spin"),
        ([SPIN, "%kprof -q -o TRACE spin(0.06)  # statement"], "statement"),
        ([SPIN, "with kprof.record('TRACE', lines=True):\n    spin(0.06)  # call"], "call"),
        (
            ["run = kprof.record('TRACE', lines=True).__enter__()", BUSY_LINE, "run.__exit__()"],
            "busy",
        ),
    ],
    ids=["cell", "earlier cell", "statement", "record", "record across cells"],
)
def test_sampled_cells_are_saved_as_the_programs_own(cells, mark, kernel, tmp_path):
    folder = tmp_path / "t"
    kernel("password = 'not for the trace'")
    for cell in cells:
        assert kernel(cell.replace("TRACE", str(folder))).status == "ok"
    result = Result(folder)
    assert line_marked(result, mark)["total_ns"] > 0
    assert all("/ipykernel_" in line["file"] and line["source"] for line in result["lines"])
    assert not any(b"password" in path.read_bytes() for path in folder.glob("*.kpt"))


@needs_sampler
def test_the_ipython_command_is_not_the_programs_own(script, python, tmp_path):
    command = script("import IPython\nIPython.start_ipython()\n", "ipython")
    statement = "sum(range(10**7))  # call"  # far more CPU time than lies between two samples
    cells = f"%load_ext kprof\n%kprof -q -o t {statement}"
    done = python(
        command, "--HistoryManager.enabled=False", "-c", cells, env={"IPYTHONDIR": str(tmp_path)}
    )
    assert done.returncode == 0, done.stdout
    result = Result("t")
    assert line_marked(result, "call")["self_ns"] > 0
    assert all(line["file"].startswith("<ipython-input-") for line in result["lines"])
