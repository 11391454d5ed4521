"""Claiming a trace folder. The tests of ranks and of `kprof run` cover its other cases."""

import pytest

import kprof
from support.helpers import recorded


@pytest.mark.parametrize("draft", ["", '{"kprof_format": 1}'])
def test_a_run_that_was_killed_as_it_claimed_its_folder_can_be_replaced(draft, tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/run.json.new").write_text(draft)
    with recorded("t", force=True) as result, kprof.region("again"):
        pass
    assert result.calls == {"again": 1}
