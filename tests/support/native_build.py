"""Building kprof's C code for Arm and under the sanitizers."""

import atexit
import functools
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

from support.helpers import REPOSITORY

NATIVE = REPOSITORY / "kprof/_native"
FLAGS = ["-std=c11", "-O1", "-g", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
FLAGS += ["-I", NATIVE / "lib"]
ARM = (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])
#: Each one's compiler, and what runs its programs.
BUILDS = {
    "arm": (["cc"], []) if platform.machine() == "aarch64" else ARM,
    "address": (["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []),
    # Its fixed layout does not fit the widest randomisation of addresses.
    "thread": (["cc", "-fsanitize=thread", "-Wno-tsan"], ["setarch", "-R"]),
}
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
# A fork takes all 65 of libkprof's locks, and the deadlock detector has room for 64.
OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1 detect_deadlocks=0 die_after_fork=0 "
    f"suppressions='{Path(__file__).with_name('tsan.supp')}'"
}


def compile_with(build, *arguments, cwd=None):
    compiler, runner = BUILDS[build]
    if missing := [tool for tool in compiler[:1] + runner[:1] if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    subprocess.run([*compiler, *FLAGS, *arguments], check=True, cwd=cwd)


def scratch_folder():
    folder = tempfile.mkdtemp(prefix="kprof-build-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@functools.cache
def library_objects(build):
    objects = []
    for sources in ("lib/*.c", "lib/kokkos/*.c"):
        folder = scratch_folder()  # one for each, since both have a spans.c
        compile_with(build, "-c", *NATIVE.glob(sources), cwd=folder)
        objects += folder.glob("*.o")
    return objects


def run_program(build, source):
    """Link a C file of this folder with libkprof, and run it."""
    compile_with(build, Path(__file__).with_name(source), *library_objects(build), "-o", "program")
    command = [*BUILDS[build][1], "./program"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | OPTIONS)


@functools.cache
def python_environment(build):
    """Return the variables under which this Python imports a sanitized copy of kprof."""
    package = scratch_folder() / "kprof"
    shutil.copytree(REPOSITORY / "kprof", package, ignore=shutil.ignore_patterns("*.so"))
    python = ["-isystem", sysconfig.get_path("include")]
    parts = {
        "libkprof.so": [*library_objects(build), "-Wl,-soname,libkprof.so"],
        "_engine.so": [*python, *NATIVE.glob("ext/*.c"), "libkprof.so", "-Wl,-rpath,$ORIGIN"],
        "_scan.so": [*python, *NATIVE.glob("scan/*.c")],
    }
    for name, inputs in parts.items():
        compile_with(build, "-shared", *inputs, "-o", name, cwd=package / "_native")
    # Python is not linked to the runtime, which must come first and must find C++'s `throw`.
    preloaded = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in (RUNTIMES[build], "libstdc++.so.6")
    ]
    return OPTIONS | {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit; see test_leaks.py
        "PYTHONMALLOC": "malloc",  # so that each object is a block that the sanitizer knows
        "PYTHONPATH": f"{package.parent}:{REPOSITORY / 'tests'}",
        "KPROF_ENGINE": "c",
    }
