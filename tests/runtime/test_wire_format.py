"""What parents and workers send each other stays compatible with the release at commit bb8f7b4.

The literals here are that commit's output, so never edit them to make a test pass.
tests/slow/test_released_worker.py runs that commit's code itself.
"""

import json
import os

import pytest

import kprof
from kprof import _dask_worker
from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations.dask import collector
from kprof.runtime import lifecycle
from support.helpers import Result

RELEASED_DESCRIPTION = (
    '{"paused": false, "span_ns": {"block": 389, "call": 59, "hook": 197, "native": 40, '
    '"array": 107}, "rank": [null, null], '
    '"targets": [["/runs/t", false, 1048576, null, "8c46c9dc", true, true, ""]]}'
)
RELEASED_INVITATION = (
    "__import__('importlib.util').util.find_spec('kprof') and "
    "__import__('kprof.recording').recording._accept({description!r})"
)
#: The options that are sent by name, which the release ignores.
LATER_OPTIONS = {"lines": False, "rate": 250, "recompile": False, "totals_only": False}
LATER_OPTIONS |= {"only": [], "exclude": []}
RELEASED_DASK_SETTINGS = {
    "folder": "/runs/t",
    "auto": False,
    "max_size": 1048576,
    "claim": None,
    "token": "8c46c9dc",
    "memory": True,
    "protocol": 1,
    "paused": False,
    "machine": ["vm", "0326c99a-1fb5-4ed4-8403-5d218a5013d3 time:[4026531834]"],
}
OPTIONS = RecordingOptions(
    folder="/runs/t", auto=False, max_size=1 << 20, token="8c46c9dc", memory=True, sample=True
)


@pytest.fixture(autouse=True)
def keep_process_state(monkeypatch):
    """Reading a description replaces the measured overheads, and a recording can set a variable."""
    monkeypatch.setattr(sinks, "_span_ns", dict(sinks._span_ns))
    monkeypatch.setenv("_KPROF_MEMORY_ANNOUNCED", "1")


def test_a_released_parents_description_is_understood():
    assert sinks.read_description(RELEASED_DESCRIPTION) == ([OPTIONS], False)
    assert sinks._span_ns["block"] == 389


def test_a_description_has_all_that_a_released_worker_reads(monkeypatch):
    sinks.read_description(RELEASED_DESCRIPTION)
    with_local_options = OPTIONS._replace(start_paused=True, fence=True, local_dir="/disk")
    monkeypatch.setattr(sinks, "open_recordings", lambda: [with_local_options])
    expected = json.loads(RELEASED_DESCRIPTION) | {"options": [LATER_OPTIONS]}
    assert json.loads(sinks.describe()) == expected
    assert sinks.INHERITED == "_KPROF_INHERITED"


def test_unknown_keys_and_options_from_a_newer_parent_are_ignored():
    newer = json.loads(RELEASED_DESCRIPTION) | {"options": [{"colour": ["red"]}], "shape": 1}
    assert sinks.read_description(json.dumps(newer)) == ([OPTIONS], False)


def test_an_invitation_is_the_expression_that_a_released_worker_can_evaluate():
    expression = RELEASED_INVITATION.format(description=sinks.describe())
    assert lifecycle._Invitation().__reduce__() == (eval, (expression, {}))


def test_a_released_parents_invitations_start_and_stop_a_recording():
    def invite(targets):
        description = json.dumps(json.loads(RELEASED_DESCRIPTION) | {"targets": targets})
        eval(RELEASED_INVITATION.format(description=description), {})

    os.mkdir("t")
    invite([[os.path.abspath("t"), False, 1048576, None, "8c46c9dc", False, False, ""]])
    kprof.fence("inside")
    invite([])
    kprof.fence("outside")
    assert (Result("t").calls, sinks.open_recordings()) == ({"inside": 1}, [])


def test_an_option_that_is_not_inherited_does_not_make_a_forked_worker_join_again():
    os.mkdir("t")
    options = RecordingOptions(os.path.abspath("t"), auto=False, token="token", local_dir="off")
    lifecycle.start(options, worker=True)  # as if inherited by a fork, with all of its options
    lifecycle.join(sinks.describe())
    (still_open,) = sinks.open_recordings()
    lifecycle.stop(still_open)
    assert still_open == options


def test_dask_settings_are_those_that_a_released_worker_reads():
    settings = collector.worker_settings(OPTIONS)
    later = LATER_OPTIONS | {"takes_folded_files": True, "machine": settings["machine"]}
    assert json.loads(json.dumps(settings)) == RELEASED_DASK_SETTINGS | later
    assert [type(value) for value in settings["machine"]] == [str, str]


@pytest.mark.parametrize("newer_keys", [{}, {"colour": ["red"]}])
def test_a_released_or_newer_clients_dask_settings_are_understood(newer_keys, tmp_path):
    settings = RELEASED_DASK_SETTINGS | newer_keys
    assert settings["protocol"] == _dask_worker.PROTOCOL
    recording = _dask_worker._JoinedRecording("relay", settings, str(tmp_path))
    recording.worker_count = 1
    _dask_worker._recordings["relay"] = recording
    (options,) = sinks.open_recordings()
    recording.leave(keeps_running=False)
    recording.remove_outbox()
    assert options == OPTIONS._replace(folder=options.folder, sample=False)
