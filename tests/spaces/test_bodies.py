"""A body is compiled once, and always runs with the current values of what it captures."""

import dis
import functools
import gc
import re
import types
import weakref

import numba
import numpy as np
import pytest
from numba.extending import overload, register_jitable

import kprof
from kprof import CompileError, View, parallel_for, parallel_reduce, parallel_scan
from kprof.spaces import plans, shortcuts
from kprof.spaces.bodies import rewrite
from kprof.spaces.bodies.bytecode import Listing
from kprof.spaces.bodies.captures import Captures
from support.helpers import c_engine_only, recorded
from support.spaces_helpers import frozen_heap, results_on_one_engine, unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")
SCALE, TABLE = 1.0, np.zeros(2)
settings = types.ModuleType("settings")
# Leaves the rewritten functions uncompiled, so that Python runs their bytecode.
INTERPRETED = rewrite.CompileTarget(lambda function, *_: function, lambda value, _: value)


def compilations(events):
    return [event.name for event in events if isinstance(event, kprof.events.BeginCompileEvent)]


def lookup(i, shift=0.0):
    return TABLE[i % 2] * SCALE + settings.offset + shift


@register_jitable
def jitable(i):
    return SCALE * i


@numba.njit
def jitted(i):
    return jitable(i) + SCALE


def test_nothing_that_is_captured_goes_stale_or_compiles_again(received, monkeypatch):
    for step in range(1, 5):
        monkeypatch.setitem(globals(), "SCALE", step / 2)
        monkeypatch.setitem(globals(), "TABLE", np.array([step, 1.0]))
        monkeypatch.setattr(lookup, "__defaults__", (step * 3.0,))
        settings.offset = step * 7.0
        array, view = np.full(4, step), View.wrap("v", np.full(4, -2.0 * step))
        options, owner = {"gain": step}, types.SimpleNamespace(rate=np.float64(step))

        def body(i, default=step, *, word=-step / 4):
            captured = step * array[i] + view[i] + options["gain"] * owner.rate  # noqa: B023
            return captured + default + word + lookup(i) + lookup(i, shift=1.0) + jitted(i)

        for _ in range(2):
            expected = sum(body(i) - jitted(i) + jitted.py_func(i) for i in range(4))
            assert parallel_reduce("all", 4, body) == expected
            array[0] += 1
            TABLE[0] += 1
    assert compilations(received) == ["all"]


def test_spaces_names_and_extents_share_one_compilation(received):
    x = np.arange(10.0)
    for n, space in enumerate([kprof.Serial(), kprof.Threads(), kprof.Threads(1), None] * 2):
        for extent in (n, np.int64(n), np.int32(n), range(n), (n,), [range(n - 1, -1, -1)]):
            assert parallel_reduce(f"k{n}", extent, lambda i: x[i], space=space) == x[:n].sum()
    assert compilations(received) == ["k0"]


def test_another_helper_or_type_compiles_once_each(received):
    def run(function, value, dtype=None):
        return parallel_reduce("k", 4, lambda i: function(i) * value, dtype=dtype)

    def same(i):
        return i

    for _ in range(2):
        results = run(same, 2), run(abs, 2), run(same, 0.25), run(same, 2, np.dtype(float))
        assert [(type(r), r) for r in results] == [
            (np.int64, 12),
            (np.int64, 12),
            (np.float64, 1.5),
            (np.float64, 12),
        ]
    assert len(compilations(received)) == 4


def test_an_integer_that_must_be_a_constant_is_one_and_is_not_stale():
    mixed = (1, 2.5)
    for index in (0, 1):
        assert parallel_reduce("k", 2, lambda i: mixed[index]) == 2 * mixed[index]  # noqa: B023


@pytest.mark.usefixtures("frozen_heap")
def test_no_array_is_kept_alive():
    captured, passed, out = np.ones(3), View("passed", 3), np.zeros(3)
    references = [weakref.ref(each) for each in (captured, passed, out)]

    def launch(captured, passed, out):
        for _ in range(2):
            parallel_scan(
                "k", 3, lambda i, x, y=captured: x[i] + y[i] + captured[i], passed, out=out
            )

    launch(captured, passed, out)
    assert out.tolist() == [0, 2, 4]
    del captured, passed, out
    gc.collect()
    assert [ref() for ref in references] == [None] * 3


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(plans, "plans", {})
    monkeypatch.setattr(plans, "MAX_BODIES", 1)
    for body in (lambda i: None, lambda j: None):
        parallel_for("k", 1, body)
    assert list(plans.plans) == list(shortcuts.shortcuts_by_body) == [id(body.__code__)]
    for number in range(2 * shortcuts.MAX_NAMES):
        parallel_for(f"k{number}", 1, body)
    (shortcut,) = shortcuts.shortcuts_by_body[id(body.__code__)]
    assert 0 < len(shortcut.__globals__["calls"]) <= shortcuts.MAX_NAMES


def triple(value):
    raise NotImplementedError("only compiled code has this")


@overload(triple)
def _triple(value):
    return lambda value: 3 * value


def test_overloads_recursion_and_inner_functions_compile():
    def factorial(n):
        return base if n < 2 else n * factorial(n - 1)

    def body(i):
        def inner(value):
            return value * SCALE + base

        return triple(factorial(i)) + inner(1) + sum([k * base for k in range(3)])

    base = 2
    assert parallel_reduce("k", range(3, 4), body) == 36 + 3 + 6


@c_engine_only
def test_annotations_in_a_body_and_on_its_helpers_are_recorded():
    @kprof.region("helper")
    def helper(i):
        return i * gain

    def body(i):
        with kprof.region("block"):
            return helper(i)

    gain = 2
    with recorded() as result:
        assert parallel_reduce("k", 5, body) == 20
    assert result.shape == {"k": {"block": {"helper": {}}}}
    assert result.calls == {"k": 1, "block": 5, "helper": 5}


class Model:
    rate = 2.0

    def __init__(self):
        self.field = np.arange(3.0)

    def flux(self, i, gain=1.0):
        return self.field[i] * self.rate * gain

    def step(self, i):
        return self.flux(i) + self.flux(gain=SCALE, i=i)

    __call__ = step


def varied_bodies():
    """Return bodies of one index, covering the patterns of bytecode that rewriting must handle."""
    a, b, data, model = 2.0, 3, np.arange(5.0), Model()

    def helper(x, y=b):
        return x * a + y

    def apply(function, x):
        return function(x)

    def branches(i):
        return helper(i if i > 1 else -i, 1 if i else 2)

    def reassigns(i, a=a):
        for _ in range(b):
            a += data[i]
        return a

    def guarded(i):
        try:
            return helper(data[i] / 1) + int("x" if i else "1")
        except ValueError:
            return a
        finally:
            helper(a)

    scope = {"g": 1.0, "data": data}
    sums = "".join(f"\n        t{k} = t{k - 1} + g * data[i]" for k in range(1, 300))
    exec(f"def long(i):\n    t0 = t299 = 0\n    for _ in range(i):{sums}\n    return t299", scope)
    return [
        branches,
        reassigns,
        guarded,
        scope["long"],
        model,
        model.step,
        functools.partial(Model.flux, model, gain=a),
        lambda i: helper(helper(i), y=helper(data[i], a)),
        lambda i: (helper if i else abs)(-i) + helper(*(i, i)) + apply(helper, i),
        lambda i: data.sum() + data.shape[0] + len(data) * np.sqrt(a) + np.pi,
        lambda i: sum([helper(k) * a for k in range(i)]) + (lambda: b + SCALE)(),
        lambda *i: i[0] + a,
    ]


@pytest.mark.parametrize("body", varied_bodies())
def test_a_rewritten_body_computes_what_the_original_does(body):
    captures = Captures(body, 1)
    rewritten = rewrite.build(captures, INTERPRETED)
    assert [rewritten(*captures.read(body), i) for i in range(3)] == [body(i) for i in range(3)]


def test_bytecode_survives_a_round_trip():
    def summarise(code):
        ops = Listing(code).ops
        return [(op.name, op.line, op.target and ops.index(op.target)) for op in ops]

    for module in (dis, functools, weakref):
        for function in vars(module).values():
            if isinstance(function, types.FunctionType):
                listing = Listing(code := function.__code__)
                again = listing.assemble(listing.ops)
                assert summarise(again) == summarise(code)
                assert len(dis.Bytecode(again).exception_entries) == len(listing._handlers)


def test_what_is_compiled_in_is_checked_at_each_launch():
    def helper(value):
        return value * gain

    def body(i):
        return (helper if i else abs)(i) + len(word) + round(1.5)

    gain, word = 0.0, "a"
    read = Captures(body, 1).read
    assert read(body) == ()
    gain = -0.0
    assert read(body) is None
    gain, word = 0.0, "b"
    assert read(body) is None
    word = "a"
    assert read(body) == ()
    body.__globals__["round"] = abs
    try:
        assert read(body) is None
    finally:
        del body.__globals__["round"]


def invalid_bodies():
    """Return bodies that cannot be compiled, each with its options and its expected error."""
    data, items, total = np.zeros(3), [1, 2], 0

    def accumulates(i):
        nonlocal total
        total += i

    def reads(i):
        return data[i]

    return [
        (accumulates, {}, "assigns to the outer variable 'total'"),
        (lambda i: (yield i), {}, "no yield"),
        (lambda i: items.append(i), {}, "items.append is a method of a list"),
        (lambda i: items[i], {}, "items is a list"),
        (lambda i: missing, {}, "'missing' is not defined"),  # noqa: F821
        (lambda i: settings.nothing, {}, "settings.nothing does not exist"),
        (lambda i: max(map(reads, (i, i))), {}, "the array data .* would be frozen"),
        (lambda i: kprof.parallel_for("inner", 1, reads), {}, "cannot launch a kernel"),
        (lambda i, x: 0, {}, r"takes \(i, x\), but is given 1 argument$"),
        (lambda i: None, {}, "must return its contribution"),
        (lambda i: i, {"op": ("min", "max")}, "op is a tuple of 2, but the body returns one"),
        (lambda i: 1j, {"op": "min"}, "complex numbers have no min"),
        (lambda i: 0.5, {"out": np.zeros(1, int)}, "the sum is float64, but out holds int64"),
        (lambda i: kprof.atomic_add(data, (0, 0), 1), {}, "an integer for each axis"),
    ]


@pytest.mark.parametrize(("body", "options", "message"), invalid_bodies())
def test_a_refusal_names_the_cause_and_the_line(body, options, message):
    with pytest.raises(CompileError) as raised:
        parallel_reduce("k", 3, body, **options)
    # Only the first line, since the quoted source could match too.
    assert re.search(message, str(raised.value).splitlines()[0])
    assert f'File "{__file__}", line ' in str(raised.value)
    assert len(str(raised.value).splitlines()) == 3
