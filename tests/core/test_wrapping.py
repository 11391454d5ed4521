"""Decorating functions, generators, coroutines, descriptors and other callables."""

import asyncio
import contextlib
import copy
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest

import kprof
from support.helpers import MS, kinds, next_line, recorded


@kprof.kernel
def scale(x: int, /, factor: int = 2, *, offset=0) -> int:
    """Multiply."""
    return x * factor + offset


def test_a_decorated_function_keeps_its_name_signature_and_source():
    assert scale(3, offset=1) == 7
    assert (scale.__name__, scale.__doc__, scale.__module__) == ("scale", "Multiply.", __name__)
    assert str(inspect.signature(scale)) == "(x: int, /, factor: int = 2, *, offset=0) -> int"
    assert inspect.isfunction(scale)
    assert "return x * factor" in inspect.getsource(scale)
    assert (
        pickle.loads(pickle.dumps(scale)) is copy.deepcopy(scale) is weakref.ref(scale)() is scale
    )
    with pytest.raises(TypeError, match="missing 1 required"):
        scale()


def test_a_decorated_function_holds_attributes_and_can_be_collected():
    function = kprof.region(lambda: None)
    function.itself = function
    assert vars(function)["itself"] is function
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None


def test_the_default_name_and_location_are_those_of_the_function():
    line = next_line() + 1

    @kprof.region
    @functools.cache
    def cached(n):
        return n

    with recorded() as result:
        scale(1), cached(1), cached(1)
    assert result.row(f"{__name__}.scale")["kind"] == "for"
    assert (result.row("cached")["file"], result.row("cached")["line"]) == (__file__, line)
    assert cached.cache_info().hits == 1


@pytest.mark.parametrize("above", [True, False])
def test_above_and_below_classmethod_staticmethod_and_property(above):
    def decorate(descriptor, name):
        if above:
            return lambda function: kprof.region(name)(descriptor(function))
        return lambda function: descriptor(kprof.region(name)(function))

    class Base:
        which = decorate(classmethod, "class")(lambda cls, n: (cls, n))
        double = decorate(staticmethod, "static")(lambda n: 2 * n)
        owner = decorate(property, "property")(lambda self: self)
        once = decorate(functools.cached_property, "cached")(lambda self: [self])
        plain = kprof.region("method")(lambda self, n: (self, n))

    class Sub(Base):
        pass

    base, sub = Base(), Sub()
    with recorded() as result:
        holders = [Base, base, Sub, sub]
        assert [h.which(1) for h in holders] == [(Base, 1), (Base, 1), (Sub, 1), (Sub, 1)]
        assert [h.double(2) for h in holders] == [4] * 4
        assert (base.owner, sub.owner) == (base, sub)
        assert sub.once is sub.once
        bound = sub.plain
        assert sub.plain(1) == Base.plain(sub, 1) == bound(1) == (sub, 1)
    assert result.calls == {"class": 4, "static": 4, "property": 2, "cached": 1, "method": 3}


def test_a_property_keeps_its_setter_and_its_doc():
    class Box:
        value = kprof.region("value")(
            property(lambda self: self.held, lambda self, v: setattr(self, "held", v), doc="Held.")
        )

    with recorded() as result:
        box = Box()
        box.value = 5
        assert (box.value, Box.value.__doc__) == (5, "Held.")
    assert result.calls == {"value": 2}


def test_implicit_class_and_static_methods_still_work():
    class Base:
        @kprof.region
        def __init_subclass__(cls, tag):
            cls.tag = tag

        @kprof.region
        def __class_getitem__(cls, item):
            return cls, item

        @kprof.region
        def __new__(cls):
            return object.__new__(cls)

    class Sub(Base, tag=1):
        pass

    assert (Sub.tag, Sub[2], type(Sub()), type(Sub().__new__(Base))) == (1, (Sub, 2), Sub, Base)


def test_a_callable_that_does_not_bind_as_a_method_still_does_not():
    class Holder:
        magnitude = kprof.region(abs)

    with recorded() as result:
        assert Holder().magnitude(-2) == 2
        assert kprof.region(functools.partial(max, 3))(1) == 3
    assert result.calls == {"builtins.abs": 1, "builtins.max": 1}


def test_a_generators_span_leaves_out_its_consumer(clock):
    @kprof.region("gen")
    def generator():
        for item in range(3):
            clock.advance(1)
            yield item
        return 7

    def consumer():
        return (yield from generator())

    with recorded() as result:
        items = consumer()
        for expected in range(3):
            assert next(items) == expected
            clock.advance(100)
        with pytest.raises(StopIteration) as stop:
            next(items)
    assert stop.value.value == 7
    assert inspect.isgeneratorfunction(generator)
    assert (result.row("gen")["total_ns"], result.calls, result.codes) == (3 * MS, {"gen": 4}, [])


def test_send_throw_and_close_reach_the_generator():
    log = []

    @kprof.region("gen")
    def generator():
        try:
            log.append((yield 1))
            try:
                yield 2
            except KeyError as error:
                yield error
        finally:
            log.append("closed")

    with recorded() as result:
        running = generator()
        error = KeyError()
        assert [next(running), running.send("sent"), running.throw(error)] == [1, 2, error]
        running.close()
    assert (log, result.calls, result.codes) == (["sent", "closed"], {"gen": 4}, [])


def test_it_works_under_contextmanager_and_over_a_generator_based_coroutine():
    @contextlib.contextmanager
    @kprof.region
    def manager():
        with contextlib.suppress(KeyError):
            yield "value"

    @kprof.region
    @types.coroutine
    def old_style():
        yield
        return 3

    async def main():
        with manager() as value:
            assert value == "value"
            raise KeyError
        return await old_style()

    assert asyncio.run(main()) == 3


def test_a_coroutines_span_covers_its_awaits(clock):
    @kprof.region("co")
    async def coroutine(a, b=1):
        asyncio.get_running_loop().call_soon(clock.advance, 50)
        await asyncio.sleep(0)
        return a + b

    with recorded() as result:
        assert asyncio.run(coroutine(1)) == 2
    assert inspect.iscoroutinefunction(coroutine)
    assert str(inspect.signature(coroutine)) == "(a, b=1)"
    assert result.row("co")["total_ns"] == 50 * MS


def test_an_async_generator_keeps_its_protocol(clock):
    log = []

    @kprof.region("agen")
    async def generator(first):
        try:
            await asyncio.sleep(0)
            clock.advance(50)
            log.append((yield first))
            try:
                yield 2
            except KeyError:
                yield 3
        finally:
            await asyncio.sleep(0)
            log.append("closed")

    async def main():
        running = generator(1)
        items = [await anext(running), await running.asend("sent")]
        clock.advance(1000)
        items.append(await running.athrow(KeyError()))
        await running.aclose()
        return items

    with recorded() as result:
        assert asyncio.run(main()) == [1, 2, 3]
    assert inspect.isasyncgenfunction(generator)
    assert str(inspect.signature(generator)) == "(first)"
    assert (log, result.row("agen")["total_ns"], result.codes) == (["sent", "closed"], 50 * MS, [])


def test_the_event_loop_closes_an_abandoned_async_generator_once(caplog):
    log, kept = [], []

    @kprof.region
    async def generator():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            log.append("closed")

    async def main():
        kept.append(generator())
        await anext(kept[0])

    asyncio.run(main())
    assert (log, caplog.text) == (["closed"], "")


def test_an_exception_closes_every_span_and_arrives_unchanged(received):
    error = ValueError()

    @kprof.kernel("fails")
    def fails():
        raise error

    with recorded() as result:
        with pytest.raises(ValueError) as caught, kprof.region("outer"):
            kprof.region("inner")(lambda: fails())()
        with kprof.kernel("next"):
            pass
    assert caught.value is error
    assert error.__context__ is None
    assert kinds(received)[3:6] == ["EndParallelFor", "PopRegion", "PopRegion"]
    assert result.shape == {"outer": {"inner": {"fails": {}}}, "next": {}}
    assert (set(result.calls.values()), result.codes) == ({1}, [])


def test_one_unnamed_decorator_gives_each_function_its_own_row():
    timed = kprof.region()

    class A:
        @timed
        def step(self): ...

    class B:
        @timed
        def step(self): ...

    @timed
    def f(): ...

    @timed
    def g(): ...

    solvers = []
    for module in ("north", "south"):
        namespace = {"__name__": module, "timed": timed}
        exec("@timed\ndef solve(): ...", namespace)
        solvers.append(namespace["solve"])
    with recorded() as result:
        for function in (f, g, A().step, B().step, *solvers):
            function()
    assert set(result.calls) == {"f", "g", "A.step", "B.step", "north.solve", "south.solve"}


def test_other_callables_keep_their_binding_and_their_state():
    class Table:
        factor = 1

        def __call__(self, x):
            return x * self.factor

        def __getitem__(self, key):
            return key

    class Holder:
        bound = kprof.region("bound")(Table().__call__)
        partial = kprof.region("partial")(functools.partialmethod(lambda self, a: a, 4))
        generic = kprof.region("generic")(functools.singledispatchmethod(lambda self, a: a))
        cached = kprof.region("cached")(functools.cache(lambda self: self))

    table = kprof.region("table")(Table())
    holder = Holder()
    table.factor = 5
    with recorded() as result:
        assert (table(2), table["key"], holder.bound(3)) == (10, "key", 3)
        assert (holder.partial(), holder.generic(5), holder.cached()) == (4, 5, holder)
    assert result.calls == dict.fromkeys(["table", "bound", "partial", "generic", "cached"], 1)


def test_a_generator_may_catch_a_thrown_generator_exit():
    @kprof.region
    def stubborn():
        with contextlib.suppress(GeneratorExit):
            yield 1
        yield 2

    running = stubborn()
    assert (next(running), running.throw(GeneratorExit())) == (1, 2)


def test_a_call_that_began_before_the_recording_does_not_end_a_later_calls_span():
    @kprof.region("co")
    async def wait(event):
        await event.wait()

    async def main():
        first, second = asyncio.Event(), asyncio.Event()
        early = asyncio.create_task(wait(first))
        await asyncio.sleep(0)
        with recorded() as result:
            late = asyncio.create_task(wait(second))
            await asyncio.sleep(0)
            first.set()
            await early
            second.set()
            await late
        return result

    result = asyncio.run(main())
    assert (result.calls, result.codes) == ({"co": 1}, [])
