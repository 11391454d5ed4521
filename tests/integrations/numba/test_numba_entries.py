"""The less common ways from Python into compiled code. Each is a kernel, under its user's name."""

import ctypes
import math

import numba
import pytest
from numba import _dynfunc
from numba.experimental import jitclass, structref
from numba.typed import List

import kprof
from support.helpers import MS, next_line, recorded
from support.spaces_helpers import unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_each_member_of_a_jitclass_before_and_after_its_box_is_made():
    line = next_line() + 1

    @jitclass([("side", numba.int64)])
    class Square:
        def __init__(self, side):
            self.side = side

        @property
        def area(self):
            """The side squared."""
            return self.side**2

        @area.setter
        def area(self, value):
            self.side = int(value**0.5)

        @staticmethod
        def corners():
            return 4

        def __len__(self):
            return self.side

    with recorded(auto=True) as first:
        square = Square(2)
        square.side = 3
        assert (square.area, square.corners(), Square.corners(), len(square)) == (9, 4, 4, 3)
        square.area = 16
        assert (square.side, type(square).area.__doc__) == (4, "The side squared.")
    assert first.calls == {
        "Square.__init__": 1,
        "Square.side.setter": 1,
        "Square.corners": 2,
        "Square.area": 1,
        "Square.area.setter": 1,
        "Square.__len__": 1,
    }
    places = [first.row(f"Square.{name}", "for") for name in ("area", "area.setter", "corners")]
    assert [(row["file"], row["line"] - line) for row in places] == [
        (__file__, offset) for offset in (5, 10, 14)
    ]
    assert type(type(square).area.fget) is type(len)  # numba's own getter is back
    with recorded(auto=True) as second:
        assert square.area + square.area == 32
    assert second.calls == {"Square.area": 2}


@structref.register
class PointType(numba.types.StructRef):
    pass


class Point(structref.StructRefProxy):
    pass


def test_a_structrefs_constructor_and_a_typed_containers_methods():
    structref.define_proxy(Point, PointType, ["x"])
    with recorded(auto=True) as result:
        assert isinstance(Point(1), Point)
        items = List.empty_list(numba.int64)
        items.append(5)
        assert len(items) == 1
    assert result.calls == {
        f"{__name__}.Point.__new__": 1,
        **{f"numba.typed.List.{name}": 1 for name in ("__init__", "append", "__len__")},
    }
    assert result.row(f"{__name__}.Point.__new__", "for")["file"] == __file__


def test_each_resumption_of_a_generator_is_timed_and_its_consumer_is_not(clock):
    @ctypes.CFUNCTYPE(None)
    def work():
        clock.advance(1)

    @numba.njit
    def count(n):
        for i in range(n):
            work()
            yield i

    made_earlier = count(1)
    flags = _dynfunc._Generator.__flags__
    with recorded(auto=True) as result:
        for _ in count(3):
            clock.advance(10)
        assert (made_earlier.__next__(), type(made_earlier)) == (0, _dynfunc._Generator)
    # One call makes the generator, and four resume it. The last is for `made_earlier`.
    assert (result.calls, result.row("count")["total_ns"]) == ({"count": 6}, 4 * MS)
    version_tag_is_valid = 1 << 19  # which Python sets and clears as it caches attributes
    assert (_dynfunc._Generator.__flags__ ^ flags) & ~version_tag_is_valid == 0
    events = []
    with kprof.register(events.append):
        assert list(count(2)) == [0, 1]
    assert events == []


def test_a_cfunc_is_timed_when_python_calls_its_ctypes_function_and_keeps_its_address():
    @numba.cfunc("f8(f8)")
    def half(x):
        return x / 2

    function, address = half.ctypes, half.address
    same_prototype = type(function)(math.sqrt)
    with recorded(auto=True) as result:
        assert (half.ctypes(1), function(3), same_prototype(4), half(5)) == (0.5, 1.5, 2, 2.5)
        assert (half.ctypes, half.address) == (function, address)
    assert result.calls == {"half": 2}
    assert "__call__" not in vars(type(function))
