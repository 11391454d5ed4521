"""`--totals-only` reaches every process of a recording, however it is asked for."""

import pytest

import kprof
from kprof.tracefile.read.run import open_run
from support.helpers import Result

PROGRAM = """
    import contextlib, multiprocessing, subprocess, sys
    import kprof

    def work(name):
        for _ in range(700):
            kprof.fence(name)

    if __name__ == "__main__":
        records_itself = sys.argv[1:] == ["record"]
        with kprof.record("t", totals_only=True) if records_itself else contextlib.nullcontext():
            work("main")
            for method in ("fork", "spawn"):
                worker = multiprocessing.get_context(method).Process(target=work, args=[method])
                worker.start()
                worker.join()
            subprocess.run([sys.executable, "-c", "import kprof; kprof.fence('child')"], check=True)
"""


@pytest.mark.parametrize("way", ["flag", "variable", "record"])
def test_workers_keep_only_totals_too(way, script, cli, python):
    name = script(PROGRAM)
    if way == "flag":
        done = cli("run", "-o", "t", "--totals-only", "--no-lines", name)
        assert "There is no timeline" in done.stderr
    elif way == "variable":
        done = python(name, env={"KPROF_OUTPUT": "t", "KPROF_TOTALS_ONLY": "1"})
    else:
        done = python(name, "record")
    assert done.returncode == 0, done.stderr
    result = Result("t")
    assert result.calls == {"main": 700, "fork": 700, "spawn": 700, "child": 1}
    assert (result["complete"], result["folded_spans"]) == (True, 2101)
    assert all(process.header.is_totals_only for process in open_run("t").processes)


def test_the_totals_survive_when_the_file_cannot_grow(script, python):
    program = """
        import resource, signal, kprof
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with kprof.record("t", totals_only=True, auto=False):
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
            for number in range(5000):
                with kprof.region(f"name {number // 2}"):
                    pass
    """
    done = python(script(program))
    assert done.returncode == 0 and "the file could not grow" in done.stderr
    summary = kprof.load("t").summary().to_dict()
    kept = sum(2 * row["calls"] + row["unfinished"] for row in summary["rows"])
    assert 0 < kept == 10_000 - summary["dropped_events"] < 10_000


def test_an_outer_recording_keeps_its_timeline():
    with kprof.record("outer", auto=False), kprof.record("inner", auto=False, totals_only=True):
        kprof.fence("f")
    assert kprof.load("outer").spans()["name"].tolist() == ["f"]
    assert (Result("inner").calls, Result("inner")["folding"]["totals_only"]) == ({"f": 1}, True)
