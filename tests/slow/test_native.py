import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import REPOSITORY, Result

pytestmark = pytest.mark.slow

LIBRARY = REPOSITORY / "kprof/_native/lib"
ARM = (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])
BUILDS = {
    "arm": (["cc"], []) if platform.machine() == "aarch64" else ARM,
    "sanitized": (["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []),
}


@pytest.mark.parametrize("build", BUILDS)
def test_libkprof_under_stress(build):
    compiler, runner = BUILDS[build]
    if missing := [tool for tool in compiler[:1] + runner if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-I", LIBRARY]
    sources = [Path(__file__).with_name("stress.c"), *LIBRARY.glob("*.c")]
    subprocess.run([*compiler, *flags, *sources, "-o", "stress"], check=True)
    os.mkdir("whole")
    os.mkdir("parts")
    subprocess.run([*runner, "./stress"], check=True, timeout=120)

    whole = Result("whole")
    assert (whole.calls, whole["processes"], whole.codes) == ({"native": 100_000}, 2, [])
    assert whole.row("native")["allocated_bytes"] == 100 * 100_000
    assert whole["memory"][0]["live_bytes"] == 100 * 4096  # the child leaves its own
    assert set(Result("parts").codes) <= {"dropped", "unfinished"}
