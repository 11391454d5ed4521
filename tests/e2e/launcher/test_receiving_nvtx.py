"""Receiving NVTX from the `nvtx` package. tests/slow/test_nvtx_programs.py has C programs."""

import pytest

from kprof.core import kokkos
from kprof.integrations import nvtx
from support.helpers import MS, Result, c_engine_only

STOPPED_CLOCK = """
        import kprof, nvtx
        from kprof.core.backend import engine
        now = engine.now() + 10**9
        def advance(ms):
            global now
            now += ms * 10**6
            engine.set_time(now)
        advance(0)
"""


@pytest.fixture
def run(script, run_main):
    """A function that runs a program under `kprof run`. It returns the process and the result."""

    def run(program, *flags, env=None):
        done = run_main("run", "-o", "t", "--no-lines", *flags, script(program), env=env)
        assert done.returncode == 0, done.stderr
        return done, Result("t")

    return run


def marks(result):
    return {mark["name"]: mark["count"] for mark in result["marks"]}


@c_engine_only
def test_ranges_and_marks_become_regions_sections_and_marks(run):
    _, result = run(f"""{STOPPED_CLOCK}
        import threading
        @nvtx.annotate(domain="lib")
        def step():
            advance(2)
        with nvtx.annotate("solve"):
            transfer = nvtx.start_range("transfer", domain="lib")
            with kprof.region("own"):
                step()
                nvtx.push_range("求解")
                advance(3)
                nvtx.pop_range()
            nvtx.mark("done")
        def finish():
            with nvtx.annotate("other thread"):
                advance(4)
            nvtx.end_range(transfer)
        (thread := threading.Thread(target=finish)).start()
        thread.join()
    """)
    assert result.shape["solve"] == {"own": {"lib:step": {}, "求解": {}}}
    assert {row["name"]: (row["kind"], row["total_ns"] / MS) for row in result["rows"]} == {
        "solve": ("region", 5),
        "own": ("region", 5),
        "lib:step": ("region", 2),
        "求解": ("region", 3),
        "other thread": ("region", 4),
        "lib:transfer": ("section", 9),
    }
    assert result.row("lib:step")["file"].endswith("script.py")
    assert marks(result) == {"done": 1}
    assert result.codes == []


@c_engine_only
def test_ranges_that_overlap_across_domains_keep_their_own_times(run):
    _, result = run(f"""{STOPPED_CLOCK}
        nvtx.push_range("first", domain="a")
        advance(1)
        nvtx.push_range("second", domain="b")
        advance(2)
        with kprof.region("own"):
            advance(4)
            nvtx.pop_range(domain="a")
            advance(8)
        advance(16)
        nvtx.pop_range(domain="b")
    """)
    rows = {row["name"]: (row["calls"], row["total_ns"] / MS) for row in result["rows"]}
    assert rows == {"a:first": (1, 7), "b:second": (1, 30), "own": (1, 12)}
    assert result.codes == []


@c_engine_only
def test_a_pushed_region_can_be_popped_before_a_range_that_began_inside_it(run):
    """A timer class that calls two profilers often stops them in the order that it started them."""
    _, result = run(f"""{STOPPED_CLOCK}
        import ctypes
        library = ctypes.CDLL({kokkos.library()!r})
        for push, pop, name in 2 * [
            (kprof.push_region, kprof.pop_region, "python"),
            (library.kokkosp_push_profile_region, library.kokkosp_pop_profile_region, b"kokkos"),
        ]:
            push(name)
            advance(1)
            nvtx.push_range("range")
            advance(2)
            pop()
            advance(4)
            nvtx.pop_range()
    """)
    rows = {row["name"]: (row["calls"], row["total_ns"] / MS) for row in result["rows"]}
    assert rows == {"python": (2, 6), "kokkos": (2, 6), "range": (4, 24)}
    assert result.codes == []


@c_engine_only
def test_unbalanced_calls_are_reported_and_end_no_other_span(run):
    _, result = run(f"""{STOPPED_CLOCK}
        kprof.push_region("own")
        nvtx.pop_range()
        with nvtx.annotate("outer"):
            nvtx.pop_range(domain="another")
            with kprof.region("block"):
                nvtx.push_range("escapes")
            nvtx.pop_range()
            advance(1)
        advance(2)
        kprof.pop_region()
        nvtx.push_range("forgotten")
    """)
    assert [result.row(name)["total_ns"] for name in ("outer", "own")] == [MS, 3 * MS]
    findings = [each for each in result["findings"] if each["code"] == "unbalanced"]
    assert sorted((each["name"], each["data"]["count"]) for each in findings) == [
        ("", 2),
        ("escapes", 1),
        ("forgotten", 1),
    ]
    assert all("NVTX" in each["message"] and each["file"] is None for each in findings)


@c_engine_only
def test_workers_are_recorded_and_patterns_apply(run):
    program = """
        import multiprocessing, nvtx
        def work():
            with nvtx.annotate("left out"), nvtx.annotate("work", domain="lib"):
                nvtx.end_range(nvtx.start_range("left out"))
        if __name__ == "__main__":
            with nvtx.annotate("main", domain="lib"):
                for method in ("fork", "spawn"):
                    (process := multiprocessing.get_context(method).Process(target=work)).start()
                    process.join()
    """
    _, result = run(program, "--only", "lib:*")
    assert result.calls == {"lib:main": 1, "lib:work": 2}
    assert result.codes == []


@c_engine_only
def test_what_the_nvtx_tool_sends_is_not_recorded_again(run):
    program = """
        import kprof, nvtx
        from kprof.listeners.nvtx import NvtxTool
        with kprof.register(NvtxTool(domain=None)):
            with nvtx.annotate("program"), kprof.region("own"), kprof.Section("section"):
                kprof.mark("mark")
    """
    _, result = run(program, "--tool", "nvtx")
    assert result.calls == {"program": 1, "own": 1, "section": 1}
    assert marks(result) == {"mark": 1}
    assert result.codes == []


@c_engine_only
def test_a_program_that_works_without_a_tool_still_works(run, python):
    """With a tool attached, the package itself raises an error or warns for each of these."""
    program = r"""
        import copy, functools, inspect, pickle, sys, warnings
        import numba, nvtx
        warnings.simplefilter("error")
        with nvtx.annotate(7, color="no such colour", category=-1, payload="text"):
            nvtx.mark("\ud800", payload=2**70)
        domain = nvtx.get_domain("lib")
        domain.mark(domain.get_event_attributes("old"), message="new", color="no such colour")
        domain.get_counter("count", int).sample("not a number")
        domain.get_category_id(7), domain.get_registered_string(7)
        class Unprintable:
            __str__ = None
        nvtx.mark(Unprintable())
        attributes = domain.get_event_attributes("copied")
        kept = domain, attributes, domain.get_registered_string("s"), domain.get_event_attributes()
        domain, attributes, *_ = pickle.loads(pickle.dumps(copy.deepcopy(kept)))
        domain.mark(attributes)
        @nvtx.annotate()
        async def coroutine(): pass
        @nvtx.annotate()
        class Class: pass
        @numba.njit
        @nvtx.annotate("below")
        def inner(x): return x + 1
        @nvtx.annotate("above")
        @numba.njit
        def middle(x): return inner(x)
        outer = numba.njit(lambda x: middle(x))
        print(outer(1), nvtx.annotate("partial")(functools.partial(abs, -3))())
        print("kprof_v1" in outer.inspect_llvm(outer.signatures[0]), "matplotlib" in sys.modules)
        print(inspect.iscoroutinefunction(coroutine), inspect.isclass(Class))
    """
    done, result = run(program)
    assert done.stdout == python("script.py").stdout == "2 3\nFalse False\nTrue True\n"
    assert (result.calls["7"], result.calls["partial"]) == (1, 1)
    assert marks(result) == {"?": 1, "lib:new": 1, "Unprintable": 1, "lib:copied": 1}


@c_engine_only
def test_a_function_that_is_pickled_by_value_also_runs_where_kprof_is_missing(run, python, script):
    _, result = run("""
        import cloudpickle, nvtx
        @nvtx.annotate("double")
        def double(x):
            return 2 * x
        @nvtx.annotate("count")
        def count():
            yield 1
        data = cloudpickle.dumps((double, count))
        with open("functions.pickle", "wb") as file:
            file.write(data)
        double, count = cloudpickle.loads(data)
        double(next(count()))
    """)
    assert result.calls["double"] == 1
    assert result.calls["count"] >= 1  # closing the generator resumes it too
    without_kprof = """
        import cloudpickle, sys
        sys.modules["kprof"] = None
        with open("functions.pickle", "rb") as file:
            functions = cloudpickle.load(file)
        double, count = cloudpickle.loads(cloudpickle.dumps(functions))  # as a scheduler does
        print(double(*count()))
    """
    assert python(script(without_kprof, "worker.py")).stdout == "2\n"


@c_engine_only
def test_the_package_does_not_keep_every_message(run):
    program = f"""
        import gc, nvtx
        for number in range({2 * nvtx.MAX_CACHED_MESSAGES}):
            nvtx.mark(f"item {{number}}")
        print(sum(type(each) is nvtx._lib.RegisteredString for each in gc.get_objects()))
    """
    done, _ = run(program, "--exclude", "item*")
    assert int(done.stdout) == nvtx.MAX_CACHED_MESSAGES


PRINT_VARIABLE = f"""
    import os, nvtx
    nvtx.mark("mark")
    print(os.environ.get("{nvtx.VARIABLE}"))
"""


def test_another_tools_variable_is_left_alone(run):
    done, result = run(PRINT_VARIABLE, env={nvtx.VARIABLE: "/opt/tool.so"})
    assert done.stdout == "/opt/tool.so\n"
    assert done.stderr.count(f"go to the tool in {nvtx.VARIABLE}") == 1
    assert marks(result) == {}


@pytest.mark.parametrize("value", ["", "./.", "/opt/tool.so"])
def test_any_value_but_kprofs_own_counts_as_taken(value):
    assert nvtx.variables({nvtx.VARIABLE: value}) == {}
    replaced = nvtx.variables({nvtx.VARIABLE: "/elsewhere/libkprof.so"})
    assert replaced.get(nvtx.VARIABLE) == kokkos.library()


def test_no_auto_leaves_nvtx_off(run):
    done, result = run(PRINT_VARIABLE, "--no-auto")
    assert (done.stdout, marks(result)) == ("None\n", {})
    assert "NVTX" not in done.stderr


def test_the_python_engine_says_that_it_records_no_ranges(run):
    done, result = run(PRINT_VARIABLE, env={"KPROF_ENGINE": "python"})
    assert (done.stdout, marks(result)) == ("None\n", {})
    assert done.stderr.count("NVTX ranges are not recorded without the C engine") == 1
    assert len(result["meta"]["processes"]) == 1
