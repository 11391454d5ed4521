"""A mistake in the command line gives one line on stderr, and exit status 2."""

import os

import pytest

from support.helpers import assert_one_line_error


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "give a command"),
        (["rnu"], "invalid choice"),
        (["script.py"], "`kprof run script.py`"),
        (["run", "--memroy", "script.py"], "(did you mean --memory?); see `kprof run --help`"),
        (["run", "cells.ipynb"], "%%kprof"),
        (["report", "t", "-o", "t.pftrace"], "`kprof export`"),
        (["export", "t", "-o", "t.html"], "`kprof report`"),
        (["run"], "give a script"),
        (["run", "--"], "give a script"),
        (["run", "-m"], "needs a module"),
        (["run", "--memroy", "script.py"], "--memroy"),
        (["run", "--max-size", "lots", "script.py"], "like 500M"),
        (["run", "--max-size", "12", "script.py"], "16K or more"),
        (["run", "--", "./missing"], "not a program"),
        (["run", "sh", "-c", "true"], "kprof run -- sh"),
        (["run", "-o", "script.py/t", "script.py"], "cannot create"),
        (["run", "new\nline.py"], r"new\nline.py"),
        (["run", "--max-size", "", "script.py"], "not a size"),
        (["events", "t", "--type", ""], "no event type"),
        (["report", "t", "-o", "report.pdf"], "no format goes with .pdf"),
        (["report", "t", "--top", "0"], "above 0"),
    ],
)
def test_a_usage_error_is_one_line_and_creates_nothing(args, cause, script, run_main):
    script("import kprof; kprof.fence('f')")
    assert_one_line_error(run_main(*args), cause)
    assert os.listdir() == ["script.py"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--threads", "1,two", "script.py"], "like 1,2,4"),
        (["--threads", "0,1", "script.py"], "above 0"),
        (["--threads", "2,2", "script.py"], "two or more"),
        (["--threads", "1,2"], "`kprof scale script.py`"),
    ],
)
def test_a_usage_error_of_scale_is_one_line(args, cause, script, run_main):
    script("pass")
    assert_one_line_error(run_main("scale", *args), cause)
