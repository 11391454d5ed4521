"""Commands whose stdout fails. These need a process, since Python flushes stdout at exit."""

import os
import subprocess

import pytest

from support.cli_helpers import record_solver
from support.helpers import assert_one_line_error


@pytest.fixture
def solver(clock):
    record_solver(clock)


def test_a_full_disk_is_a_one_line_error(solver, cli):
    with open("/dev/full", "w") as full:
        done = cli("report", "t", capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert_one_line_error(done, "No space left")


def test_a_closed_stdout_is_a_one_line_error(solver, cli):
    assert_one_line_error(cli("report", "t", preexec_fn=lambda: os.close(1)), "cannot write")


@pytest.mark.parametrize("args", [["report"], ["report", "--format", "json"], ["events"]])
def test_a_closed_pipe_is_no_error(args, solver, cli):
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = cli(*args, "t", capture_output=False, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (0, "")
