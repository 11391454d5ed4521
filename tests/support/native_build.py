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
from typing import NamedTuple

import pytest

from support.helpers import REPOSITORY

NATIVE = REPOSITORY / "kprof/_native"
FLAGS = ["-std=c11", "-O1", "-g", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
FLAGS += ["-I", NATIVE / "lib"]


class Build(NamedTuple):
    """One way to build the C code."""

    compiler: list[str]
    runner: list[str]  # the words that go before a program's name to run it


NATIVE_ARM = Build(["cc"], [])
EMULATED_ARM = Build(["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])
BUILDS = {
    "arm": NATIVE_ARM if platform.machine() == "aarch64" else EMULATED_ARM,
    "address": Build(["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []),
    # ThreadSanitizer's fixed memory layout can clash with address randomisation, so turn that off.
    "thread": Build(["cc", "-fsanitize=thread", "-Wno-tsan"], ["setarch", "-R"]),
}
SANITIZER_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
# A fork takes all 65 of libkprof's locks, and the deadlock detector has room for 64.
SANITIZER_OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1 detect_deadlocks=0 die_after_fork=0 "
    f"suppressions='{Path(__file__).with_name('tsan.supp')}'"
}


def compile_with(build, *arguments, cwd=None):
    """Run a build's compiler, or skip the test if that build's tools are not installed."""
    compiler, runner = BUILDS[build]
    if missing := [tool for tool in compiler[:1] + runner[:1] if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    subprocess.run([*compiler, *FLAGS, *arguments], check=True, cwd=cwd)


def scratch_folder():
    """Return a new temporary folder, which is removed at exit."""
    folder = tempfile.mkdtemp(prefix="kprof-build-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@functools.cache
def library_objects(build):
    """Compile libkprof's sources, once for each build, and return the object files."""
    objects = []
    for sources in ("lib/*.c", "lib/fold/*.c", "lib/kokkos/*.c", "lib/sampler/*.c"):
        folder = scratch_folder()  # one for each, since several have a spans.c
        compile_with(build, "-c", *NATIVE.glob(sources), cwd=folder)
        objects += folder.glob("*.o")
    return objects


def run_program(build, source):
    """Compile a C file from this folder, link it with libkprof, and run it."""
    compile_with(build, Path(__file__).with_name(source), *library_objects(build), "-o", "program")
    command = [*BUILDS[build].runner, "./program"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | SANITIZER_OPTIONS)


@functools.cache
def python_environment(build, planted_fault=None):
    """Return the variables under which this Python imports a sanitized copy of kprof.

    `planted_fault` changes the copy: it is a file of `ext/`, a text in it, and its replacement.
    """
    package = scratch_folder() / "kprof"
    shutil.copytree(REPOSITORY / "kprof", package, ignore=shutil.ignore_patterns("*.so"))
    if planted_fault:
        name, text, replacement = planted_fault
        source = package / "_native/ext" / name
        assert text in source.read_text()
        source.write_text(source.read_text().replace(text, replacement))
    python_headers = ["-isystem", sysconfig.get_path("include")]
    libraries = {
        "libkprof.so": [*library_objects(build), "-Wl,-soname,libkprof.so"],
        "_engine.so": [
            *python_headers,
            *package.glob("_native/ext/*.c"),
            "libkprof.so",
            "-Wl,-rpath,$ORIGIN",
        ],
        "_scan.so": [*python_headers, *NATIVE.glob("scan/*.c")],
    }
    for name, inputs in libraries.items():
        compile_with(build, "-shared", *inputs, "-o", name, cwd=package / "_native")
    # Python is not linked to the sanitizer's runtime, so preload it. The runtime must be loaded
    # first, and needs libstdc++ at start-up in order to intercept C++ exceptions.
    preloaded = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in (SANITIZER_RUNTIMES[build], "libstdc++.so.6")
    ]
    return SANITIZER_OPTIONS | {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit; see test_leaks.py
        # With malloc the sanitizer sees each Python object. Free-threaded Python does not allow it.
        "PYTHONMALLOC": "default" if sysconfig.get_config_var("Py_GIL_DISABLED") else "malloc",
        "PYTHONPATH": f"{package.parent}:{REPOSITORY / 'tests'}",
        "KPROF_ENGINE": "c",
    }


@functools.cache
def sampler_library():
    """Compile sampler_library.cpp, and return the path of the shared library."""
    if not shutil.which("c++"):
        pytest.skip("needs c++")
    source, path = Path(__file__).with_name("sampler_library.cpp"), scratch_folder() / "libtest.so"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", "-pthread", source, "-o", path], check=True)
    return str(path)
