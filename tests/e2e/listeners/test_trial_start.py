"""The trial start that `kprof run --tool` gives each tool leaves no file behind."""

import os
from pathlib import Path

import pytest

from support.helpers import SUPPORT, assert_one_line_error
from support.strict_tool import compile_library

PROGRAM = "import kprof\nwith kprof.region('solve'): pass"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(SUPPORT / "tracing_tool.c", tmp_path_factory.mktemp("tool") / "lib.so")


@pytest.mark.parametrize(
    ("prefix", "settings"),
    [
        ("", "/"),
        pytest.param("", "script.py", marks=pytest.mark.slow),
        pytest.param("out/", "/", marks=pytest.mark.slow),
        pytest.param("{here}/out/", "/", marks=pytest.mark.slow),
    ],
)
def test_only_the_programs_output_file_remains(library, run_main, script, prefix, settings):
    os.mkdir("out")
    env = {"TRACING_PREFIX": prefix.format(here=os.getcwd()), "TRACING_SETTINGS": settings}
    done = run_main("run", "--no-lines", "--tool", library, script(PROGRAM), env=env)
    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in Path().rglob("trace-*")] == ['"solve"']


def test_a_tool_that_fails_its_trial_leaves_nothing(library, run_main, script):
    done = run_main("run", "--tool", library, script(PROGRAM), env={"TRACING_SETTINGS": "missing"})
    assert_one_line_error(done, "ended its process as it loaded (status 4)")
    assert os.listdir() == ["script.py"]


@pytest.mark.slow
def test_a_python_tool_may_create_its_file_as_it_starts(run_main, script):
    tool = """
        class Tool:
            def __init__(self):
                self.file = open("spans.txt", "x", buffering=1)

            def on_span(self, span):
                print(span.name, file=self.file)
    """
    done = run_main("run", "--no-lines", "--tool", script(tool, "t.py") + ":Tool", script(PROGRAM))
    assert (done.returncode, Path("spans.txt").read_text()) == (0, "solve\n")
