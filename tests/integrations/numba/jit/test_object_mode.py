"""Annotations in object mode: numba lifts the same loops as without them, and they are recorded."""

import linecache
import re
import textwrap

import numba
import numpy as np
import pytest

import kprof
from kprof.core.backend import engine
from support.helpers import next_line, recorded
from support.spaces_helpers import unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")


@kprof.kernel("size")
@numba.njit
def size(a):
    return len(a)


# Each body has `a`, an array of ones, and `thing`, which nopython mode cannot take. With each are
# the calls that it records on the C engine.
BODIES = {
    "around a loop": (
        """
        with kprof.region("all"):
            total = 0.0
            for x in a:
                total += x
            label = str(thing)
        return total, label
        """,
        {"all": 1},
    ),
    "before a loop": (
        """
        with kprof.region("first"):
            total = 0.0
        label = str(thing)
        for i in range(size(a)):
            total += a[i]
        return total, label
        """,
        {"first": 1, "size": 1},
    ),
    "around two loops": (
        """
        total = 0.0
        with kprof.waiting("all"):
            with kprof.kernel("for", bytes=8):
                for x in a:
                    total += x
            kprof.push_region("second")
            for x in a:
                total *= 2 * x
            kprof.pop_region()
        return total, str(thing)
        """,
        {"all": 1, "for": 1, "second": 1},
    ),
    "around and inside a loop with two exits": (
        """
        total = 0.0
        with kprof.region("all"):
            for x in a:
                with kprof.region("step"):
                    total += x * size(a)
                    if total > 5:
                        return -1.0, "early"
        return total, str(thing)
        """,
        {"all": 1, "step": 2, "size": 2},
    ),
}


def without_annotations(body):
    """Return `body` with kprof's calls removed, and its `with` blocks unindented."""
    lines, open_blocks = [], []
    for line in body.splitlines():
        indent = len(line) - len(line.lstrip())
        open_blocks = [outer for outer in open_blocks if outer < indent]
        if "with kprof." in line:
            open_blocks.append(indent)
        elif "kprof." not in line:
            lines.append(re.sub(r"\bsize\(", "len(", line[4 * len(open_blocks) :]))
    return "\n".join(lines)


def in_object_mode(body):
    source = "def f(a, thing):" + textwrap.indent(textwrap.dedent(body), "    ")
    scope = {"kprof": kprof, "size": size}
    exec(source, scope)
    return numba.jit(forceobj=True, looplift=True)(scope["f"])


def lifted_loops(function):
    """Return, for each loop that numba lifted, whether it runs in nopython mode."""
    (result,) = function.overloads.values()
    return [not each.objectmode for loop in result.lifted for each in loop.overloads.values()]


@pytest.mark.parametrize(("body", "calls"), BODIES.values(), ids=BODIES)
def test_loops_are_lifted_as_they_are_without_annotations(body, calls):
    bare, annotated = in_object_mode(without_annotations(body)), in_object_mode(body)
    arguments = np.ones(3), object
    expected = bare(*arguments)
    with recorded() as result:
        assert annotated(*arguments) == expected
    assert set(lifted_loops(bare)) == {True}
    assert lifted_loops(annotated) == lifted_loops(bare)
    if engine.NAME != "c":  # annotations in the lifted loop then do nothing
        calls = {name: count for name, count in calls.items() if name not in ("step", "size")}
    assert (result.calls, result.codes) == (calls, [])


def test_a_region_around_a_lifted_loop_includes_what_follows_the_loop(clock):
    @numba.jit(forceobj=True, looplift=True)
    def f(a, advance):
        advance(1)
        with kprof.region("all"):
            advance(2)
            for i in range(len(a)):
                a[i] = i
            advance(4)
        advance(8)

    with recorded() as result:
        f(np.ones(2), clock.advance)
    assert (lifted_loops(f), result.row("all")["total_ns"]) == ([True], 6_000_000)


def every_form(n):
    kprof.push_region("pushed")
    with kprof.Section("section") as section, kprof.waiting("wait"):
        with kprof.copying("to", "from", 8), kprof.kernel("kernel", flops=n):
            kprof.mark(section.name)
        kprof.fence("fence")
    kprof.pop_region()
    kprof.pause()
    size("not recorded")
    kprof.resume()
    return size("four")


def every_form_in_an_objmode_block(n):
    with numba.objmode(length="int64"):
        kprof.push_region("pushed")
        with kprof.Section("section") as section, kprof.waiting("wait"):
            with kprof.copying("to", "from", 8), kprof.kernel("kernel", flops=n):
                kprof.mark(section.name)
            kprof.fence("fence")
        kprof.pop_region()
        length = size("four")
    return length  # noqa: RET504 (numba cannot return from inside the block)


@pytest.mark.parametrize(
    ("function", "options"),
    [(every_form, {"forceobj": True}), (every_form_in_an_objmode_block, {})],
)
def test_every_annotation_records_what_it_does_in_python(function, options):
    with recorded() as expected:
        assert every_form(2) == 4
    with recorded() as result:
        assert numba.jit(**options)(function)(2) == 4
    assert (result.shape, result.calls, result.codes) == (expected.shape, expected.calls, [])
    assert (result.row("kernel")["flops"], result["marks"][0]["name"]) == (2, "section")
    pushed = result.row("pushed")
    assert "push_region" in linecache.getline(pushed["file"], pushed["line"])
    assert pushed["file"] == __file__


def test_an_exception_ends_the_open_blocks():
    @numba.jit(forceobj=True)
    def f(n):
        with kprof.region("region"), kprof.waiting("wait"):
            return 1 // n

    with recorded() as result, pytest.raises(ZeroDivisionError):
        f(0)
    assert (result.shape, result.codes) == ({"region": {"wait": {}}}, [])


def test_an_annotated_global_function_can_be_replaced_after_compilation(monkeypatch):
    f = numba.jit(forceobj=True)(lambda: size("abc"))
    assert f() == 3
    monkeypatch.setitem(globals(), "size", str.upper)
    assert f() == "ABC"


def test_an_annotated_function_is_counted_once_however_it_is_named():
    same = size
    f = numba.jit(forceobj=True)(lambda a: size(a) + same(a))
    with recorded(auto=True) as result:
        assert f(np.ones(2)) == 4
    assert result.calls == {"<lambda>": 1, "size": 2}


def test_a_lifted_loop_is_a_kernel_of_its_own():
    line = next_line() + 3

    @numba.jit(forceobj=True, looplift=True)
    def f(a):
        for i in range(len(a)):
            a[i] = i
        return object()

    with recorded(auto=True) as result:
        f(np.ones(2)), f(np.ones(2))
    loop = f"f: loop at line {line}"
    assert (result.shape["f"], result.calls[loop]) == ({loop: {}}, 2)
    assert result.row(loop, "compile")["calls"] == 1
