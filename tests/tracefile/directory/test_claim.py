"""Claiming a trace folder. The tests of ranks and of `kprof run` cover its other cases."""

import errno
from unittest import mock

import pytest

import kprof
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.directory.folder import read_manifest
from support.helpers import recorded


@pytest.mark.parametrize("draft", ["", '{"kprof_format": 1}'])
def test_a_run_that_was_killed_as_it_claimed_its_folder_can_be_replaced(draft, tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/run.json.new").write_text(draft)
    with recorded("t", force=True) as result, kprof.region("again"):
        pass
    assert result.calls == {"again": 1}


def test_on_a_full_disk_the_manifest_is_updated_in_place():
    claim = Claim("t", False, "")
    with mock.patch.object(claim, "_write_manifest", side_effect=OSError(errno.ENOSPC, "full")):
        claim.update(exit_status=3)
        claim.update(command=["does not fit" * 100_000])
    assert read_manifest("t/run.json") == {"kprof_format": 1, "claim": None, "exit_status": 3}
