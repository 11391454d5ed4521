"""The docs' shell blocks and the examples, run as a reader would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import manual
from support.helpers import REPOSITORY, Result, c_engine_only

pytestmark = [pytest.mark.slow, c_engine_only]

# These need a cluster, or a program or library of the reader's own. They are only parsed.
ELSEWHERE = re.compile(r"\b(srun|mpirun|nsys|pip|make)\b|://|\./app|\.so\b")
# These need a running job. They too are only parsed here, and e2e/ runs the commands on its own.
ON_A_RUNNING_JOB = re.compile(r"\bkprof (attach|pause|resume)\b")
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in manual.PAGES
    for number, block in enumerate(manual.blocks(page, "sh", ""))
    if re.search(r"(?m)^kprof [a-z]", block)
    and not (manual.is_synopsis(block) or ELSEWHERE.search(block) or ON_A_RUNNING_JOB.search(block))
]
PROGRAM = """
import time
import numpy as np
import kprof

for _ in range(3):
    with kprof.region("step"), kprof.kernel("solve"):
        np.ones(1000)
end = time.process_time() + 0.08
while time.process_time() < end:  # so that there are samples
    pass
"""
# On a busy machine, a comparison of times may find a regression: that is an answer, and no fault.
PRELUDE = """
kprof() { python -m kprof "$@" || [ "$1 $?" = "diff 1" ]; }
"""
A_CLONE = """
git init -q && git add . && git -c user.name=t -c user.email=t@example.invalid commit -qm Start
git update-ref refs/remotes/origin/main HEAD
"""

# For each example, its arguments and a row that it must have.
RUNS = {
    "cg.py": ("--space threads --size 12", "solve"),
    "heat.py": ("--size 40 --steps 2", "apply_operator"),
    "triangle.py": ("--paired --points 301", "energy"),
}
TESTED_APART = {
    "kprof-slowest/kprof_slowest.py": "slow/test_plugins.py",
    "tutorial/compiled.py": "e2e/test_tutorial.py",
    "tutorial/fast.py": "e2e/test_tutorial.py",
    "tutorial/slow.py": "e2e/test_tutorial.py",
}


@pytest.mark.parametrize("block", BLOCKS)
def test_a_shell_block_runs(block, monkeypatch):
    Path("work/package").mkdir(parents=True)
    monkeypatch.chdir("work")
    for name in ("script", "solver", "bench", "package/main"):
        Path(f"{name}.py").write_text(PROGRAM)
    Path("job.sh").write_text("python script.py\n")
    Path("examples").symlink_to(REPOSITORY / "examples")
    block = block.replace("TRACE", "run.kprof")
    block = re.sub(r"--from \S+ --to \S+", "--from 0s --to 1h", block)  # PROGRAM is brief
    read = set(re.findall(r"[\w*-]+\.kprof", block)) - set(
        re.findall(r"-o \S*?(\w+\.kprof)", block)
    )
    setup = [f"kprof run -o {name.replace('*', '1')} script.py" for name in sorted(read)]
    text = "\n".join([PRELUDE, *setup, A_CLONE if "git " in block else "", block])
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-exc", text],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@pytest.mark.parametrize("name", RUNS)
def test_an_example_prints_the_same_under_kprof_and_has_its_rows(name, cli, python):
    arguments, row = RUNS[name]
    program = [REPOSITORY / "examples" / name, *arguments.split()]
    plain, watched = python(*program), cli("run", "--memory", "-o", "t", *program)
    assert (watched.returncode, watched.stdout) == (0, plain.stdout) and plain.stdout
    result = Result("t")
    assert result.codes == [] and any(row in found for found in result.calls)


def test_no_example_goes_untested():
    names = {str(path.relative_to(REPOSITORY / "examples")) for path in manual.EXAMPLES}
    assert names == {*RUNS, *TESTED_APART}
    for name, test in TESTED_APART.items():
        assert f"examples/{Path(name).parent}" in (REPOSITORY / "tests" / test).read_text()
