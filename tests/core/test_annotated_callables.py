"""What the table in test_invisible_annotations.py cannot express as one kind and one way."""

import asyncio
import functools
import gc
import inspect
import pickle
import textwrap
import warnings
import weakref

import pytest

import kprof
from support.callable_kinds import passing_through
from support.helpers import MS, recorded


@kprof.region("above")
@pytest.fixture
def above(received):
    yield "a"


@pytest.fixture
@kprof.region("below")
def below(above):
    return above + "b"


def test_pytest_finds_annotated_fixtures_and_they_are_timed(below, received):
    names = [event.name for event in received if type(event).__name__ == "PushRegionEvent"]
    assert (below, names) == ("ab", ["above", "below"])


@pytest.mark.parametrize("has_a_file", [True, False])
def test_joblib_notices_that_the_function_has_changed(has_a_file, tmp_path):
    import joblib

    results = []
    for step in (1, 100):
        source = f"@memory.cache\n@kprof.region\ndef f(x):\n    return x + {step}\n"
        if has_a_file:
            (tmp_path / "job.py").write_text(source)
        namespace = {"__name__": "job", "kprof": kprof, "memory": joblib.Memory("cache", verbose=0)}
        exec(compile(source, str(tmp_path / "job.py"), "exec"), namespace)
        with warnings.catch_warnings(action="ignore"):  # it warns that the two may be confused
            results.append(namespace["f"](1))
    assert results == [2, 101]


def lines(text):
    yield from text.splitlines()


@pytest.mark.parametrize("bare", [textwrap.dedent, lines, "\n".join, functools.partial(max, "")])
def test_a_pickled_copy_is_still_timed(bare):
    copied = pickle.loads(pickle.dumps(kprof.region("sent")(bare)))
    with recorded() as result:
        assert list(copied("a")) == list(bare("a"))
    assert list(result.calls) == ["sent"]


def test_annotating_a_descriptor_leaves_the_original_untimed():
    class Base:
        value = functools.cached_property(lambda self: 1)
        kind = functools.singledispatchmethod(lambda self, x: 2)

    class Sub(Base):
        value = kprof.region("value")(vars(Base)["value"])
        kind = kprof.region("kind")(vars(Base)["kind"])

    with recorded() as result:
        for instance in (Base(), Sub()):
            assert (instance.value, instance.kind(0)) == (1, 2)
    assert result.calls == {"value": 1, "kind": 1}


def test_a_class_with_nothing_to_time_or_from_a_library_is_refused():
    import joblib

    with pytest.raises(TypeError, match="Empty, which defines no __init__"):
        kprof.region(type("Empty", (), {}))
    with pytest.raises(TypeError, match="Memory, which belongs to a library"):
        kprof.region(joblib.Memory)


def test_work_behind_a_decorator_is_declared_once(clock):
    @kprof.kernel("fetch", bytes=5 * 10**7)
    @passing_through
    async def fetch():
        clock.advance(50)

    with recorded() as result:
        asyncio.run(fetch())
    row = result.row("fetch")
    assert (row["calls"], row["min_ns"], row["gb_per_s"]) == (1, 50 * MS, 1.0)


def test_a_coroutine_behind_a_decorator_warns_as_the_bare_one_would():
    @kprof.region
    @passing_through
    async def fetch(): ...

    with recorded(), warnings.catch_warnings(record=True, action="always") as caught:
        closed = fetch()
        assert inspect.iscoroutine(closed)
        closed.close()
        del closed
        assert caught == []
        fetch()
    (warning,) = caught
    assert str(warning.message).endswith("fetch' was never awaited")


def test_a_suspended_wrapper_does_not_keep_the_arguments_alive():
    class Large:
        pass

    @kprof.region
    def consume(large):
        del large
        yield

    argument = Large()
    reference, running = weakref.ref(argument), consume(argument)
    del argument
    next(running)
    gc.collect(0)
    assert reference() is None


@pytest.mark.slow
def test_a_recording_times_a_compiled_function_and_says_what_it_leaves_out(script, cli):
    source = """
        import kprof, torch

        @torch.compile(backend="aot_eager", fullgraph=True)
        @kprof.region("outside")
        def step(x):
            with kprof.kernel("inside", flops=1), kprof.waiting("w"), kprof.copying("a", "b", 1):
                return kprof.region("late")(lambda: x + 1)()

        print([step(torch.ones(())).item() for _ in range(3)])
    """
    done = cli("run", "--no-lines", "-o", "trace", script(source))
    assert done.stdout == "[2.0, 2.0, 2.0]\n"
    assert done.stderr.count("annotations inside code that torch.compile compiles") == 1
    rows = kprof.load("trace").summary().to_dict()["rows"]
    assert {row["name"]: row["calls"] for row in rows} == {"outside": 3}


def test_a_generator_that_its_function_keeps_is_returned_as_it_is():
    @kprof.region
    @functools.cache
    def serial_numbers():
        yield from range(10)

    with recorded() as result:
        assert [next(serial_numbers(), None) for _ in range(3)] == [0, 1, 2]
        assert serial_numbers() is serial_numbers.__wrapped__()
    assert list(result.calls.values()) == [4]
