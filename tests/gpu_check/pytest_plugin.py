"""Sends the runner the result of each `gpu` test."""

import re

import pytest

from gpu_check import FAILED, NOT_RUN, PASSED, RUNNING, send

_failed = set()


def pytest_collectreport(report):
    if not report.failed:
        return
    if missing := re.search(r"No module named '(?!kprof|support)(\w+)'", report.longreprtext):
        send("check", name=report.nodeid, result=NOT_RUN, detail=f"it needs {missing[1]}")
    else:
        _failed.add(report.nodeid)
        send("check", name=report.nodeid, result=FAILED, detail=report.longreprtext)


def pytest_collection_finish(session):
    for item in session.items:
        send("check", name=item.nodeid, result=NOT_RUN, detail="its step ended before it")


def pytest_runtest_logstart(nodeid):
    send("check", name=nodeid, result=RUNNING, detail="")


def pytest_runtest_logreport(report):
    if report.nodeid in _failed:
        return
    if report.failed:
        _failed.add(report.nodeid)
        crash = getattr(report.longrepr, "reprcrash", None)  # last, as the runner prints the end
        cause = f"\n{crash.path}:{crash.lineno}\n{crash.message.splitlines()[0]}" if crash else ""
        send("check", name=report.nodeid, result=FAILED, detail=report.longreprtext + cause)
    elif report.skipped:
        send("check", name=report.nodeid, result=NOT_RUN, detail=report.longrepr[2])
    elif report.when == "call":
        send("check", name=report.nodeid, result=PASSED, detail="")


def pytest_sessionfinish(session, exitstatus):
    """A missing package or an empty selection is not a failure of the step."""
    expected = (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if exitstatus in expected and not _failed:
        session.exitstatus = pytest.ExitCode.OK
