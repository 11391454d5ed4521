"""`on_span` under `kprof run --tool`, in workers, and for compiled code and Kokkos."""

import ast
from pathlib import Path

import pytest

import kprof
from kprof.core.kokkos import library
from kprof.listeners import Span
from support import manual
from support.fake_kokkos import Kokkos
from support.helpers import MS, REPOSITORY, c_engine_only, recorded
from support.span_programs import Spans, assert_spans_match_report, compiling

SAVING_TOOL = """
    import os
    import attrs

    class Tool:
        def on_span(self, span):
            with open(f"spans-{os.getpid()}", "a") as file:
                print(attrs.astuple(span), file=file)
"""


@pytest.fixture
def live_spans(run_main, script):
    """A function that runs a program with a tool, checks the tool's spans, and returns them."""

    def run(program, **env):
        tool = script(SAVING_TOOL, "saving.py") + ":Tool"
        done = run_main("run", "--no-lines", "-o", "t", "--tool", tool, script(program), env=env)
        assert done.returncode == 0, done.stderr
        lines = [line for path in Path().glob("spans-*") for line in path.read_text().splitlines()]
        spans = [Span(*ast.literal_eval(line)) for line in lines]
        assert_spans_match_report(spans, kprof.load("t"))
        return spans

    return run


def test_the_first_example_in_the_guide_logs_slow_kernels_live_and_in_a_replay(run_main, script):
    example = manual.blocks(REPOSITORY / "docs/guides/plugins.md", "python")[0]
    assert len([line for line in example.splitlines() if line]) == 5
    program = """
        import kprof
        from kprof.core.backend import engine
        from kprof.tracefile.layout import COMPILE

        now = engine.now()

        def wait(ms):
            global now
            now += ms * 10**6
            engine.set_time(now)

        wait(0)
        with kprof.region("solve"):
            for name, ms in ("fast", 2), ("slow", 219):
                with kprof.kernel(name):
                    with kprof.Annotation(COMPILE, name):
                        wait(9000)
                    wait(ms)
    """
    tool = script(example, "slow.py") + ":SlowKernels"
    live = run_main("run", "--no-lines", "-o", "t", "--tool", tool, script(program))
    for done in (live, run_main("events", "t", "--tool", tool)):
        logged = [line for line in done.stderr.splitlines() if line.startswith("slow: ")]
        assert (done.returncode, logged) == (0, ["slow: slow took 219 ms"])


def test_each_worker_and_each_program_after_an_exec_has_its_own_paths(live_spans):
    program = """
        import multiprocessing, os, sys, kprof

        def work(method):
            with kprof.region(method), kprof.kernel("work"):
                pass

        if __name__ == "__main__" and sys.argv[1:]:
            work("exec")
        elif __name__ == "__main__":
            with kprof.region("main"):
                for method in ("fork", "spawn"):
                    worker = multiprocessing.get_context(method).Process(target=work, args=[method])
                    worker.start()
                    worker.join()
            kprof.push_region("replaced")
            os.execv(sys.executable, [sys.executable, __file__, "again"])
    """
    paths = sorted("/".join(span.path) for span in live_spans(program))
    assert paths == ["exec", "exec/work", "fork", "fork/work", "main", "spawn", "spawn/work"]


@pytest.mark.slow
@c_engine_only
def test_numba_kernels_compiled_regions_and_parallel_loops(live_spans):
    program = """
        import numba, kprof

        @numba.njit(parallel=True)
        def sweep(depth):
            total = 0
            with kprof.region("rows"):
                for i in numba.prange(6):
                    with kprof.region("row"), kprof.region("solve"):
                        total += i
            return total

        with kprof.region("solve"), kprof.Section("all"):
            sweep(1)
            sweep(1)
    """
    spans = live_spans(program, NUMBA_NUM_THREADS="3")
    first, second = [span for span in spans if (span.name, span.kind) == ("sweep", "for")]
    assert first.compile_ns > second.compile_ns == 0
    in_workers = [span for span in spans if span.name == "solve" and span.recursive]
    assert [span.path for span in in_workers] == [("solve", "sweep", "rows", "row", "solve")] * 12
    assert len({span.track_id for span in in_workers} - {first.track_id}) == 3
    assert [span.kind for span in spans if span.kind in ("loop", "section")] == [
        *("loop", "loop", "section")
    ]


@c_engine_only
def test_kokkos_kernels_fences_copies_and_sections(clock):
    kokkos = Kokkos(library())
    with recorded() as result, kprof.register(Spans()) as spans, kprof.region("python"):
        section = kokkos.section("phase")
        kokkos.call("start_profile_section", section)
        kokkos.call("push_profile_region", "step")
        with kokkos.copy(("Cuda", "x", 0x80), ("Host", "", 0x90), 8), kokkos.span("wait", "fence"):
            clock.advance(3)
        with compiling("f"):
            clock.advance(50)
        clock.advance(1)
        kokkos.begin("throws", "parallel_reduce")
        kokkos.call("pop_profile_region")
        kokkos.call("destroy_profile_section", section)
    assert [(span.path[-2:], span.kind, span.space, span.duration_ns // MS) for span in spans] == [
        (("(unmanaged) -> x", "wait"), "fence", "OpenMP", 3),
        (("step", "(unmanaged) -> x"), "copy", "Cuda", 3),
        (("step", "f"), "compile", "", 50),
        (("step", "throws"), "reduce", "OpenMP", 0),
        (("python", "step"), "region", "", 4),
        (("phase",), "section", "", 4),
        (("python",), "region", "", 4),
    ]
    assert_spans_match_report(spans, result.trace)
