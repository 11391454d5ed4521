"""The fallback hook, with kprof's manual clock as pyinstrument's timer, so that times are exact."""

import functools
import itertools
import json
import re
import sys
import threading

import pytest
from pyinstrument import Profiler, stack_sampler
from pyinstrument.low_level import stat_profile

import kprof
from kprof.core.backend import engine
from kprof.integrations import lines
from kprof.integrations.sampling import stacks
from kprof.tracefile.read import reader
from support.helpers import MS, recorded


@pytest.fixture(autouse=True)
def without_the_line_sampler(monkeypatch):
    monkeypatch.setattr(lines.SOURCE, "_start_sampler", lambda *_: "this system forbids it")


@pytest.fixture
def run_until(clock, monkeypatch):
    """Return a function that sets the clock. It acts like a slow line with no call, as `a @ b`."""

    def with_manual_clock(target, interval=0.0, **_):
        # A little early, so that rounding never makes a sample late.
        timer = {"timer_type": "timer_func", "timer_func": lambda: engine.now() / 1e9}
        stat_profile.setstatprofile(target, interval * 0.9999, **timer)

    monkeypatch.setattr(stack_sampler, "setstatprofile", with_manual_clock)
    engine.set_time(0)
    return functools.partial(engine.set_time)  # calling a partial does not trigger the hook


def self_ms(result):
    """Return the sampled self time in milliseconds, by region and then by function.

    On the Python engine `set_time` is itself sampled, so its time is counted for its caller.
    """
    by_region = {}
    for group in result["samples"]:
        times = by_region[group["region"] or group["kind"]] = {}
        for function in group["functions"]:
            name = function["caller"] if function["name"] == "set_time" else function["name"]
            if function["self_ns"]:
                times[name] = function["self_ns"] / MS
        assert sum(times.values()) * MS == group["sampled_ns"]
    return by_region


def test_regions_and_untracked_time_show_their_functions_and_kernels_do_not(run_until):
    def parse():
        run_until(30 * MS)

    def plot():
        run_until(175 * MS)

    with recorded(sample=True) as result:
        with kprof.region("load"):
            parse()
            with kprof.kernel("k"):
                run_until(130 * MS)
        plot()
    assert self_ms(result) == {"untracked": {"plot": 45}, "load": {"parse": 30}}
    assert (result["untracked_ns"], result.row("load")["self_ns"]) == (45 * MS, 30 * MS)
    assert len(list(result.trace.events())) == 4
    assert "Python functions" in str(result.trace.summary())


@pytest.mark.parametrize("batch_size", [1, 1 << 16])
def test_one_sample_is_shared_among_the_regions_that_it_spans(run_until, monkeypatch, batch_size):
    monkeypatch.setattr(reader, "BATCH_SIZE", batch_size)
    a, b = kprof.region("a"), kprof.region("b")

    def solve():
        for step in range(0, 3000, 10):  # several chunks of records, and no call among them
            with a:
                run_until((step + 2) * MS)
            with b:
                run_until((step + 9) * MS)
            run_until((step + 10) * MS)

    with recorded(sample=True) as result:
        solve()
    assert self_ms(result) == {
        "b": {"solve": 2100},
        "a": {"solve": 600},
        "untracked": {"solve": 300},
    }


def test_a_function_is_never_listed_under_a_region_that_it_did_not_run_in(run_until):
    ticks = itertools.count(130_000, 130_000)  # far shorter than the interval

    def left():
        run_until(next(ticks))

    def right():
        run_until(next(ticks))

    with recorded(sample=True) as result:
        for step in range(300):
            calls = [("l", left), ("r", right)]
            if step % 2:
                calls.append(("r", right))
            for name, function in calls:
                with kprof.region(name):
                    function()
    assert {name: set(times) for name, times in self_ms(result).items()} == {
        "l": {"left"},
        "r": {"right"},
    }


def test_a_librarys_time_counts_for_the_entry_point_that_the_program_called(run_until):
    def decode():
        json.loads("7", parse_int=functools.partial(next, map(run_until, [7 * MS])))

    with recorded(sample=True) as result:
        decode()
    first, *others = result["samples"][0]["functions"]
    assert (first["name"], first["caller"], first["self_ns"]) == ("loads", "decode", 7 * MS)
    assert first["file"] == json.__file__
    assert re.search(r"json/__init__.py:\d+, called by decode", str(result.trace.summary()))
    assert {(f["name"], f["self_ns"], f["total_ns"]) for f in others} >= {("decode", 0, 7 * MS)}


def test_a_librarys_function_is_named_for_itself_and_not_for_its_wrapper(run_until):
    library = {"run_until": run_until}
    source = "def fit(): run_until(7_000_000)\ndef wrapper(): fit()"
    exec(compile(source, "/lib/site-packages/learn/base.py", "exec"), library)
    with recorded(sample=True) as result:
        library["wrapper"]()
    assert self_ms(result) == {"untracked": {"fit": 7}}


def test_one_line_says_why_the_hook_is_used(capsys):
    with recorded(sample=True):
        pass
    (notice,) = capsys.readouterr().err.splitlines()
    assert "sampling with pyinstrument" in notice
    assert notice.endswith("this system forbids it" if engine.NAME == "c" else "the C engine")


def test_a_package_from_another_environment_is_a_library_too(run_until):
    library = {"run_until": run_until}
    source = "def inner(): run_until(7_000_000)\ndef front(): inner()"
    exec(compile(source, "/other/lib/site-packages/solver/core.py", "exec"), library)
    with recorded(sample=True) as result:
        library["front"]()
    assert self_ms(result) == {"untracked": {"front": 7}}


def test_new_threads_are_sampled_apart_from_the_untracked_time_and_unhooked_afterwards(run_until):
    recording_ended = threading.Event()
    hooks = []

    def work():
        with kprof.region("task"):
            run_until(5 * MS)
        run_until(8 * MS)

    def linger():
        recording_ended.wait()
        run_until(20 * MS)
        hooks.append(sys.getprofile())

    with recorded(sample=True) as result:
        threads = [threading.Thread(target=target) for target in (work, linger)]
        threads[0].start()
        threads[0].join()
        threads[1].start()
    recording_ended.set()
    threads[1].join()
    times = self_ms(result)
    assert (times["task"], times["background"]) == ({"work": 5}, {"work": 3})
    assert (hooks, sys.getprofile(), threading.getprofile()) == ([None], None, None)


def test_a_pause_is_not_sampled(run_until):
    def work():
        run_until(2 * MS)
        kprof.pause()
        run_until(50 * MS)
        kprof.resume()
        run_until(51 * MS)
        abs(0)
        run_until(54 * MS)

    with recorded(sample=True) as result:
        work()
    assert self_ms(result) == {"untracked": {"work": 5}}


def test_past_the_limit_a_new_stack_counts_for_its_caller(run_until, monkeypatch):
    def outer(then):
        run_until(engine.now() + MS)
        then()

    def inner():
        run_until(9 * MS)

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


def test_a_profiler_that_takes_the_hook_keeps_it_and_the_next_recording_samples(run_until, capsys):
    with recorded(sample=True) as result:
        sys.setprofile(lambda *_: None)
    kept = sys.getprofile()
    sys.setprofile(None)
    assert kept and result.codes == ["not-sampled"] and "took" in capsys.readouterr().err
    with recorded(sample=True) as result:
        run_until(5 * MS)
    assert (result.codes, result["samples"][0]["sampled_ns"]) == ([], 5 * MS)


def test_the_programs_own_pyinstrument_works_beside_kprofs(run_until):
    with recorded(sample=True) as result, Profiler() as profiler:
        run_until(5 * MS)
    assert (result.codes, result["samples"][0]["sampled_ns"]) == ([], 5 * MS)
    assert profiler.last_session.sample_count == 1


def test_a_filtered_summary_has_the_samples_of_its_regions(run_until):
    def work(until_ms):
        run_until(until_ms * MS)

    with kprof.record(auto=False, sample=True) as recording:
        for name, until_ms in (("a", 10), ("b", 30), ("a", 70)):
            with kprof.region(name):
                work(until_ms)
        work(150)
    summary = recording.trace().summary(within="a", skip_first=1).to_dict()
    assert self_ms(summary) == {"a": {"work": 40}}


def test_a_sample_that_is_taken_while_the_recording_stops_does_no_harm(monkeypatch):
    seconds = itertools.count(1.0)
    stopping = False

    def racing_clock():
        return next(seconds) if stopping else 0.0

    def with_a_racing_clock(target, interval=0.0, **_):
        timer = {"timer_type": "timer_func", "timer_func": racing_clock}
        stat_profile.setstatprofile(target, interval, **timer)

    monkeypatch.setattr(stack_sampler, "setstatprofile", with_a_racing_clock)
    monkeypatch.setattr(stacks.StackTable, "write", lambda *_: 0)  # its own calls would be sampled
    with Profiler() as profiler, kprof.record(auto=False, sample=True):
        stopping = True  # from here, every call is sampled
    assert profiler.last_session.sample_count and sys.getprofile() is None


def test_slow_samples_of_a_deep_stack_leave_the_program_time_to_run(run_until, monkeypatch):
    write = stacks.StackTable.write
    taken = []

    def slow_write(*args):
        taken.append(run_until(engine.now() + 2 * MS))
        return write(*args)

    def descend(depth):
        if depth:
            return descend(depth - 1)
        monkeypatch.setattr(stacks.StackTable, "write", slow_write)
        for _ in range(3):
            run_until(engine.now() + MS)
            for number in range(100):
                abs(number)
        return monkeypatch.setattr(stacks.StackTable, "write", write)

    with recorded(sample=True) as result:
        descend(200)
    assert (len(taken), result.codes) == (3, [])


def test_an_exception_during_a_sample_is_not_blamed_on_a_profiler_alone(
    run_until, monkeypatch, capsys
):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(stacks.StackTable, "write", interrupted)
    with recorded(sample=True) as result, pytest.raises(KeyboardInterrupt):
        run_until(5 * MS)
        abs(0)
    assert result.codes == ["not-sampled"] and "Ctrl-C" in capsys.readouterr().err


def test_a_profiler_that_holds_the_hook_of_new_threads_keeps_it_and_kprof_says_so(capsys):
    def other(*_):
        pass

    threading.setprofile(other)
    try:
        with recorded(sample=True) as result:
            pass
        assert threading.getprofile() is other
    finally:
        threading.setprofile(None)
    assert result.codes == ["not-sampled"] and "new threads" in capsys.readouterr().err


def call_at_depth(depth, function):
    return call_at_depth(depth - 1, function) if depth else function()


def test_a_program_at_its_recursion_limit_runs_and_is_sampled(run_until):
    def leaf():
        run_until(1000 * MS)

    depth = sys.getrecursionlimit()
    while True:  # find the greatest depth from which an unrecorded program can make that call
        try:
            call_at_depth(depth, lambda: abs(1))
            break
        except RecursionError:
            depth -= 1
    with recorded(sample=True) as result:
        call_at_depth(depth, leaf)
    assert (self_ms(result), result.codes) == ({"untracked": {"leaf": 1000}}, [])


def test_the_program_sees_and_keeps_its_own_recursion_limit(run_until):
    get_real_limit, limit = sys.getrecursionlimit, sys.getrecursionlimit()
    try:
        with recorded(sample=True):
            assert sys.getrecursionlimit() == limit < get_real_limit()
            sys.setrecursionlimit(limit + 1)
            assert sys.getrecursionlimit() == limit + 1 < get_real_limit()
            with pytest.raises(ValueError, match="greater or equal than 1"):
                sys.setrecursionlimit(0)
        assert (sys.getrecursionlimit, get_real_limit()) == (get_real_limit, limit + 1)
    finally:
        sys.setrecursionlimit(limit)


def test_a_sample_at_depth_50_000_reads_only_the_innermost_frames(run_until, monkeypatch):
    write, depths = stacks.StackTable.write, []

    def measuring_write(table, frames, *args):
        depths.append(len(frames))
        return write(table, frames, *args)

    def leaf():
        run_until(10 * MS)

    monkeypatch.setattr(stacks.StackTable, "write", measuring_write)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(60_000)
    try:
        with recorded(sample=True) as result:
            call_at_depth(50_000, leaf)
    finally:
        sys.setrecursionlimit(limit)
    assert depths == [257]  # with the thread's name
    assert self_ms(result) == {"untracked": {"leaf": 10}}
