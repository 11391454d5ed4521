import shutil

import pytest

from support.helpers import REPOSITORY, Result


@pytest.mark.slow
def test_the_tutorials_findings_lead_to_a_program_with_the_same_answer(cli):
    shutil.copytree(REPOSITORY / "examples/tutorial", ".", dirs_exist_ok=True)
    slow = cli("run", "--memory", "slow.py")
    assert "slow.py:15  return sum(1 for value in u.flat" in slow.stderr
    assert "slow.py:10  new[1:-1, 1:-1] =" in slow.stderr
    assert "allocation-churn" in slow.stderr
    fast = cli("run", "--memory", "fast.py")
    assert (fast.returncode, fast.stdout) == (0, slow.stdout) and "hot cells" in fast.stdout
    before, after = (Result(name).row("simulate") for name in ("slow.kprof", "fast.kprof"))
    assert after["allocated_bytes"] * 100 < before["allocated_bytes"]
    assert Result("fast.kprof").row("diffuse")["allocated_bytes"] == 0
