"""`--sample`. pyinstrument's timer is kprof's held clock, so that the figures are exact."""

import functools
import itertools
import json
import re
import sys
import threading
from pathlib import Path

import pytest
from pyinstrument import Profiler, stack_sampler
from pyinstrument.low_level import stat_profile
from pyinstrument.session import Session

import kprof
from kprof.core.backend import engine
from kprof.integrations.sampling import stacks
from kprof.tracefile.read import reader
from support.helpers import MS, Result, recorded


@pytest.fixture
def at(clock, monkeypatch):
    """`at(ms * MS)` moves the clock as a line that calls nothing would, such as `a @ b`."""

    def with_our_clock(target, interval=0.0, **_):
        # A little early, so that rounding never makes a sample late.
        timer = {"timer_type": "timer_func", "timer_func": lambda: engine.now() / 1e9}
        stat_profile.setstatprofile(target, interval * 0.9999, **timer)

    monkeypatch.setattr(stack_sampler, "setstatprofile", with_our_clock)
    engine.set_time(0)
    return functools.partial(engine.set_time)  # the profile hook is not told of a partial's call


def spent(result):
    """On the Python engine `set_time` is seen, as a library's function that the test's called."""
    found = {}
    for group in result["samples"]:
        times = found[group["region"] or group["kind"]] = {}
        for function in group["functions"]:
            name = function["caller"] if function["name"] == "set_time" else function["name"]
            if function["self_ns"]:
                times[name] = function["self_ns"] / MS
        assert sum(times.values()) * MS == group["sampled_ns"]
    return found


def test_regions_and_untracked_time_show_their_functions_and_kernels_do_not(at):
    def parse():
        at(30 * MS)

    def plot():
        at(175 * MS)

    with recorded(sample=True) as result:
        with kprof.region("load"):
            parse()
            with kprof.kernel("k"):
                at(130 * MS)
        plot()
    assert spent(result) == {"untracked": {"plot": 45}, "load": {"parse": 30}}
    assert (result["untracked_ns"], result.row("load")["self_ns"]) == (45 * MS, 30 * MS)
    assert len(list(result.trace.events())) == 4
    assert "Python functions" in str(result.trace.summary())


@pytest.mark.parametrize("batch_size", [1, 1 << 16])
def test_one_sample_is_shared_among_the_regions_that_it_spans(at, monkeypatch, batch_size):
    monkeypatch.setattr(reader, "BATCH_SIZE", batch_size)
    a, b = kprof.region("a"), kprof.region("b")

    def solve():
        for step in range(0, 3000, 10):  # several chunks of records, and no call among them
            with a:
                at((step + 2) * MS)
            with b:
                at((step + 9) * MS)
            at((step + 10) * MS)

    with recorded(sample=True) as result:
        solve()
    assert spent(result) == {"b": {"solve": 2100}, "a": {"solve": 600}, "untracked": {"solve": 300}}


def test_a_function_is_never_listed_under_a_region_that_it_did_not_run_in(at):
    ticks = itertools.count(130_000, 130_000)  # far shorter than the interval

    def left():
        at(next(ticks))

    def right():
        at(next(ticks))

    with recorded(sample=True) as result:
        for step in range(300):
            for name, function in (("l", left), ("r", right), ("r", right))[: 2 + step % 2]:
                with kprof.region(name):
                    function()
    assert {name: set(times) for name, times in spent(result).items()} == {
        "l": {"left"},
        "r": {"right"},
    }


def test_a_librarys_time_counts_for_the_function_of_it_that_was_called(at):
    def decode():
        json.loads("7", parse_int=functools.partial(next, map(at, [7 * MS])))

    with recorded(sample=True) as result:
        decode()
    first, *others = result["samples"][0]["functions"]
    assert (first["name"], first["caller"], first["self_ns"]) == ("loads", "decode", 7 * MS)
    assert first["file"] == json.__file__
    assert re.search(r"json/__init__.py:\d+, called by decode", str(result.trace.summary()))
    assert {(f["name"], f["self_ns"], f["total_ns"]) for f in others} >= {("decode", 0, 7 * MS)}


def test_a_package_from_another_environment_is_a_library_too(at):
    library = {"at": at}
    source = "def inner(): at(7_000_000)\ndef front(): inner()"
    exec(compile(source, "/other/lib/site-packages/solver/core.py", "exec"), library)
    with recorded(sample=True) as result:
        library["front"]()
    assert spent(result) == {"untracked": {"front": 7}}


def test_new_threads_are_sampled_apart_from_the_untracked_time_and_then_let_go(at):
    recording_ended, hooks = threading.Event(), []

    def work():
        with kprof.region("task"):
            at(5 * MS)
        at(8 * MS)

    def linger():
        recording_ended.wait()
        at(20 * MS)
        hooks.append(sys.getprofile())

    with recorded(sample=True) as result:
        threads = [threading.Thread(target=target) for target in (work, linger)]
        threads[0].start()
        threads[0].join()
        threads[1].start()
    recording_ended.set()
    threads[1].join()
    found = spent(result)
    assert (found["task"], found["background"]) == ({"work": 5}, {"work": 3})
    assert (hooks, sys.getprofile(), threading.getprofile()) == ([None], None, None)


def test_a_pause_is_not_sampled(at):
    def work():
        at(2 * MS)
        kprof.pause()
        at(50 * MS)
        kprof.resume()
        at(51 * MS)
        abs(0)
        at(54 * MS)

    with recorded(sample=True) as result:
        work()
    assert spent(result) == {"untracked": {"work": 5}}


def test_past_the_limit_a_new_stack_counts_for_its_caller(at, monkeypatch):
    def outer(then):
        at(engine.now() + MS)
        then()

    def inner():
        at(9 * MS)

    with recorded(sample=True) as result:
        for then in (int, inner):
            outer(then)
            monkeypatch.setattr(stacks, "MAX_STACKS", 0)
    assert {
        function["name"]: function["total_ns"] / MS
        for function in result["samples"][0]["functions"]
        if function["name"] in ("outer", "inner")
    } == {"outer": 9}


def test_a_profiler_that_holds_the_hook_keeps_it_and_kprof_says_so(capsys):
    def other(*_):
        pass

    sys.setprofile(other)
    try:
        with recorded(sample=True) as result, kprof.region("r"):
            pass
        assert sys.getprofile() is other
    finally:
        sys.setprofile(None)
    assert (result.codes, result.calls, result["samples"]) == (["not-sampled"], {"r": 1}, [])
    assert "<locals>.other) holds Python's profile hook" in capsys.readouterr().err


def test_a_profiler_that_takes_the_hook_keeps_it_and_the_next_recording_samples(at, capsys):
    with recorded(sample=True) as result:
        sys.setprofile(lambda *_: None)
    kept = sys.getprofile()
    sys.setprofile(None)
    assert kept and result.codes == ["not-sampled"] and "took" in capsys.readouterr().err
    with recorded(sample=True) as result:
        at(5 * MS)
    assert (result.codes, result["samples"][0]["sampled_ns"]) == ([], 5 * MS)


def test_the_programs_own_pyinstrument_works_beside_kprofs(at):
    with recorded(sample=True) as result, Profiler() as profiler:
        at(5 * MS)
    assert (result.codes, result["samples"][0]["sampled_ns"]) == ([], 5 * MS)
    assert profiler.last_session.sample_count == 1


PROGRAM = """
    import multiprocessing, os, sys, time, kprof
    def nap():
        with kprof.region("napping"):
            time.sleep(0.05)
    def doze():
        time.sleep(0.05)
    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            worker = multiprocessing.get_context(method).Process(target=nap)
            worker.start()
            worker.join()
        doze()
        if sys.argv[1:]:
            os._exit(0)
"""


def test_run_samples_workers_too_and_saves_a_session_that_pyinstrument_opens(script, cli, python):
    def main_thread_dozed():  # the report leaves it out when start-up is slow
        (untracked,) = [group for group in Result("t")["samples"] if group["kind"] == "untracked"]
        return ("sleep", "doze") in [(f["name"], f["caller"]) for f in untracked["functions"]]

    done = cli("run", "--sample", "-o", "t", script(PROGRAM))
    (session,) = Path("t").glob("*.pyisession")
    assert f"pyinstrument --load {session}" in done.stderr and main_thread_dozed()
    (napping,) = [group for group in Result("t")["samples"] if group["region"] == "napping"]
    assert Result("t")["processes"] == 3
    first = napping["functions"][0]
    assert (first["name"], first["caller"]) == ("sleep", "nap") and first["self_ns"] >= 90 * MS
    assert "doze" in python("-m", "pyinstrument", "--load", session, "--show-all").stdout
    assert Session.load(session).root_frame().time >= 0.05

    cli("run", "--sample", "--force", "-o", "t", "script.py", "die")
    assert list(Path("t").glob("*.pyisession")) == []
    assert main_thread_dozed()


def test_a_narrowed_summary_has_the_samples_of_its_regions(at):
    def work(until_ms):
        at(until_ms * MS)

    with kprof.record(auto=False, sample=True) as recording:
        for name, until_ms in (("a", 10), ("b", 30), ("a", 70)):
            with kprof.region(name):
                work(until_ms)
        work(150)
    summary = recording.trace().summary(within="a", skip_first=1).to_dict()
    assert spent(summary) == {"a": {"work": 40}}


def test_a_sample_that_falls_due_while_the_recording_stops_does_no_harm(monkeypatch):
    seconds, stopping = itertools.count(1.0), False

    def with_a_racing_clock(target, interval=0.0, **_):
        timer = {"timer_type": "timer_func", "timer_func": lambda: next(seconds) * stopping}
        stat_profile.setstatprofile(target, interval, **timer)

    monkeypatch.setattr(stack_sampler, "setstatprofile", with_a_racing_clock)
    monkeypatch.setattr(stacks.Stacks, "write", lambda *_: 0)  # its own calls would be sampled
    with Profiler() as own, kprof.record(auto=False, sample=True):
        stopping = True  # from here, every call is sampled
    assert own.last_session.sample_count and sys.getprofile() is None


def test_slow_samples_of_a_deep_stack_leave_the_program_time_to_run(at, monkeypatch):
    write, taken = stacks.Stacks.write, []

    def slow_write(*args):
        taken.append(at(engine.now() + 2 * MS))
        return write(*args)

    def descend(depth):
        if depth:
            return descend(depth - 1)
        monkeypatch.setattr(stacks.Stacks, "write", slow_write)
        for _ in range(3):
            at(engine.now() + MS)
            for number in range(100):
                abs(number)
        return monkeypatch.setattr(stacks.Stacks, "write", write)

    with recorded(sample=True) as result:
        descend(200)
    assert (len(taken), result.codes) == (3, [])


def test_an_exception_during_a_sample_is_not_blamed_on_a_profiler_alone(at, monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(stacks.Stacks, "write", interrupted)
    with recorded(sample=True) as result, pytest.raises(KeyboardInterrupt):
        at(5 * MS)
        abs(0)
    assert result.codes == ["not-sampled"] and "Ctrl-C" in capsys.readouterr().err


def test_a_profiler_that_holds_new_threads_keeps_them_and_kprof_says_so(capsys):
    threading.setprofile(other := lambda *_: None)
    try:
        with recorded(sample=True) as result:
            pass
        assert threading.getprofile() is other
    finally:
        threading.setprofile(None)
    assert result.codes == ["not-sampled"] and "new threads" in capsys.readouterr().err
