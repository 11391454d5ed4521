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


def test_an_outer_recording_keeps_its_timeline():
    with kprof.record("outer", auto=False), kprof.record("inner", auto=False, totals_only=True):
        kprof.fence("f")
    assert kprof.load("outer").spans()["name"].tolist() == ["f"]
    assert (Result("inner").calls, Result("inner")["folding"]["totals_only"]) == ({"f": 1}, True)
