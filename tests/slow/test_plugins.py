"""Plugins with real outside software: a plugin installed by pip, and the NVTX library."""

import os
import re
import shutil
import subprocess

import pytest

from support.helpers import REPOSITORY, c_engine_only

pytestmark = pytest.mark.slow


def test_the_example_plugin_installs_and_runs(script, python, cli):
    shutil.copytree(REPOSITORY / "examples/kprof-slowest", "plugin")
    done = python("-m", "pip", "install", "--no-deps", "--target", "site", "./plugin")
    assert done.returncode == 0, done.stderr
    shutil.rmtree("plugin")
    program = """
        import kprof
        from kprof.core.backend import engine
        base = engine.now() + 10**9
        for number, ms in enumerate([2, 9, 1, 5]):
            engine.set_time(base + number * 10**9)
            with kprof.region(f"step {number}"):
                engine.set_time(base + number * 10**9 + ms * 10**6)
    """
    env = {"PYTHONPATH": os.path.abspath("site")}
    assert "kprof_slowest:Slowest (from kprof-slowest)" in cli("doctor", env=env).stdout
    for command in (
        ["run", "-o", "t", "--tool=slowest", script(program)],
        ["events", "t", "--tool=slowest"],
    ):
        slowest = re.findall(r"slowest: +(\d)\.000 ms  'step (\d)'", cli(*command, env=env).stderr)
        assert slowest == [("9", "1"), ("5", "3"), ("2", "0")]


@pytest.fixture
def nsight(script, cli):
    """A function that runs a program under `--tool nvtx`, and returns the NVTX calls and stderr."""
    source = REPOSITORY / "tests/support/nvtx_injection.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "injection.so", source], check=True)

    def run(program):
        env = {"NVTX_INJECTION64_PATH": os.path.abspath("injection.so")}
        done = cli("run", "--no-auto", "--tool", "nvtx", script(program), env=env)
        assert done.returncode == 0, done.stderr
        return re.findall(r"^NVTX kprof (.*)", done.stderr, re.MULTILINE), done.stderr

    return run


def test_nvtx_gets_pushes_for_a_threads_spans_and_ranges_for_sections_and_tasks(nsight):
    calls, _ = nsight(r"""
        import asyncio, kprof
        with kprof.region("solve"), kprof.kernel("axpy"):
            (section := kprof.Section("halo")).start()
            kprof.mark("求\0\ud800")
        section.close()
        async def task(name):
            with kprof.region(name):
                await asyncio.sleep(0)
        async def main():
            await asyncio.gather(task("a"), task("b"))
        asyncio.run(main())
    """)
    assert calls == [
        *["push solve", "push axpy", "start halo", r"mark 求\x00\ud800", "pop -", "pop -"],
        *["end halo", "start a", "start b", "end a", "end b"],
    ]


@c_engine_only
def test_nvtx_is_not_given_the_late_events_of_compiled_code(nsight):
    calls, stderr = nsight("""
        import kprof, numba
        @numba.njit
        def work():
            for _ in range(5):
                with kprof.region("compiled"):
                    pass
        with kprof.region("python"):
            work()
    """)
    assert calls == ["push python", "pop -"]
    assert "left out 5 spans" in stderr
