"""`kprof run --sample` with the fallback hook, on a real clock."""

from pathlib import Path

import pytest
from pyinstrument.session import Session

from support.helpers import MS, Result

PROGRAM = """
    import multiprocessing, os, sys, time, kprof
    def nap():
        with kprof.region("napping"):
            time.sleep(0.05)
    def doze():
        time.sleep(0.05)
    if __name__ == "__main__" and sys.argv[1:] == ["die"]:
        doze()
        os._exit(0)
    elif __name__ == "__main__":
        for method in ("fork", "spawn"):
            worker = multiprocessing.get_context(method).Process(target=nap)
            worker.start()
            worker.join()
        doze()
"""


@pytest.fixture(autouse=True)
def without_the_line_sampler(tmp_path, monkeypatch):
    """Make every Python process take the sampler's signal before kprof starts."""
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import signal; signal.signal(signal.SIGURG, lambda *_: None)"
    )
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")


def has_samples_of_doze(result):
    """Check the summary and not the text report, which omits `doze` when start-up is slow."""
    (untracked,) = [group for group in result["samples"] if group["kind"] == "untracked"]
    return ("sleep", "doze") in [(f["name"], f["caller"]) for f in untracked["functions"]]


def test_run_samples_workers_too_and_saves_a_session_that_pyinstrument_opens(script, cli, python):
    done = cli("run", "--sample", "-o", "t", script(PROGRAM))
    result = Result("t")
    (session,) = Path("t").glob("*.pyisession")
    assert f"pyinstrument --load {session}" in done.stderr and has_samples_of_doze(result)
    (napping,) = [group for group in result["samples"] if group["region"] == "napping"]
    assert result["processes"] == 3
    first = napping["functions"][0]
    assert (first["name"], first["caller"]) == ("sleep", "nap") and first["self_ns"] >= 90 * MS
    assert "doze" in python("-m", "pyinstrument", "--load", session, "--show-all").stdout
    assert Session.load(session).root_frame().time >= 0.05

    # A program that skips its exit handlers saves no session, but the trace has its samples.
    cli("run", "--sample", "--force", "-o", "t", "script.py", "die")
    assert list(Path("t").glob("*.pyisession")) == []
    assert has_samples_of_doze(Result("t"))


def test_a_forked_child_leaves_the_saving_of_the_session_to_its_parent(script, python):
    name = script("""
        import glob, os, sys, time, kprof
        with kprof.record("t", auto=False, sample=True):
            time.sleep(0.01)
            if not os.fork():
                sys.exit()
            os.wait()
            print(len(glob.glob("t/*.pyisession")))
        print(len(glob.glob("t/*.pyisession")))
    """)
    done = python(name)
    (notice,) = done.stderr.splitlines()
    assert done.stdout == "0\n1\n" and "sampling with pyinstrument" in notice
