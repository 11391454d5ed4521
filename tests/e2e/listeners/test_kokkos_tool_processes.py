"""Kokkos Tools libraries under `kprof run --tool`, in workers, and in a forked child."""

import os
from pathlib import Path

import pytest

import kprof
from kprof.listeners.kokkos import KokkosTool
from support import strict_tool
from support.helpers import assert_one_line_error
from support.strict_tool import compile_library, event_calls, finished_logs, logged_calls

strict_library = strict_tool.strict_library
PROGRAM = """
    import kprof
    with kprof.region("solve"):
        with kprof.kernel("dot", kind="reduce"):
            kprof.mark("half")
    kprof.push_region("left open")
    print("result")
"""
CALLS = ["region solve", "reduce dot @1", "mark half", "end reduce", "end region"]
CALLS += ["region left open", "end region"]


@pytest.fixture(autouse=True)
def no_tool_arguments(monkeypatch):
    monkeypatch.delenv("KOKKOS_TOOLS_ARGS", raising=False)


def test_a_tool_gets_the_same_calls_live_and_in_both_kinds_of_replay(
    strict_library, script, cli, run_main
):
    twice = ["--tool", strict_library, "--tool", os.path.relpath(strict_library)]
    live = cli("run", "-o", "t", *twice, script(PROGRAM))
    assert (live.returncode, live.stdout, logged_calls()) == (
        0,
        "result\nstrict tool is done\n",
        CALLS,
    )
    assert "libstrict.so" not in live.stderr
    replayed = run_main("events", "t", "--tool", strict_library)
    assert (replayed.returncode, replayed.stdout, logged_calls()) == (
        0,
        "strict tool is done\n",
        CALLS,
    )
    assert "any times that it gives are those of the replay" in replayed.stderr
    for _ in range(2):  # the tool aborts if it is started twice
        kprof.load("t").replay(KokkosTool(Path(strict_library)))
        assert logged_calls() == CALLS


def test_each_worker_has_a_tool_of_its_own(strict_library, script, cli):
    source = """
        import multiprocessing, kprof
        def work(method):
            with kprof.kernel(method):
                pass
        if __name__ == "__main__":
            with kprof.region("main"):
                for method in ("fork", "spawn"):
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        pool.apply(work, [method])
    """
    done = cli("run", "--tool", strict_library, "--tool-args=-v 10", script(source))
    assert (done.returncode, done.stdout) == (0, "strict tool is done\n" * 3), done.stderr
    assert sorted(map(event_calls, finished_logs())) == [
        ["arg -v", "arg 10", "for fork @1", "end for"],
        ["arg -v", "arg 10", "for spawn @1", "end for"],
        ["arg -v", "arg 10", "region main", "end region"],
    ]


def test_a_forked_child_does_not_call_its_parents_tool(strict_library, script, python):
    source = f"""
        import os, kprof
        from kprof.listeners.kokkos import KokkosTool
        with kprof.register(KokkosTool({strict_library!r})), kprof.region("main"):
            child = os.fork()
            kprof.mark("parent" if child else "child")
        assert not child or os.wait()[1] == 0
    """
    done = python(script(source))
    assert (done.returncode, done.stderr) == (0, "")
    assert logged_calls() == ["region main", "mark parent", "end region"]


def test_a_bad_library_gives_a_one_line_error_before_the_program_starts(
    strict_library, script, run_main
):
    compile_library(script("int other;", "other.c"), "libother.so")
    script("not a library" * 9, "libtext.so")
    for flags, words in [
        (["--tool", "libother.so"], "exports no kokkosp_ function"),
        (["--tool", "libtext.so"], "libtext.so cannot be loaded"),
        (["--tool", f"{strict_library}:libother.so"], "separate libraries with ';'"),
        (
            ["--tool", strict_library, "--tool-args=--bad"],
            "ended its process as it loaded (status 3)",
        ),
        (["--tool-args=1"], "add --tool path/to/libtool.so"),
    ]:
        done = run_main("run", *flags, script(PROGRAM))
        assert_one_line_error(done, words)
        assert done.stdout == ""
