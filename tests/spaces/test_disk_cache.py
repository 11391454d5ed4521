"""`cache=True` loads a kernel only if everything that was compiled into it is the same.

Each run here executes the program's source again. Its bodies are then new code objects, so only the
disk can have their kernels. e2e/numba/test_spaces_programs.py uses separate processes.
"""

import pathlib
import runpy
import sys

import numba
import pytest

from kprof.spaces.cpu import disk_cache
from support.helpers import recorded
from support.spaces_helpers import results_on_one_engine  # noqa: F401

HELPERS = """
import enum, numba
Mode = enum.IntEnum("Mode", {"FAST": 100})
FROZEN = 1000

def plain(i):
    return deep(i) + Mode.FAST.value

@numba.njit
def deep(i):
    return 2 * i

@numba.njit("int64()")
def declared():
    return FROZEN
"""
PROGRAM = """
import kprof, numpy as np
from cached_helpers import plain, declared
PASSED, INNER, TYPE = 10_000, 100_000, np.int64

def body(i):
    def inner():
        return INNER
    return TYPE(abs(plain(i)) + PASSED + inner() + 0.5)

result = kprof.parallel_reduce("sum", range(1, 2), body, space=kprof.Serial(), cache=True)
"""


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Return a function that runs a program, and gives its result and its kernel's compilation."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def run_program(program=PROGRAM, helpers=HELPERS):
        (tmp_path / "cached_helpers.py").write_text(helpers)
        (tmp_path / "program.py").write_text(program)
        try:
            with recorded() as trace:
                result = runpy.run_path(str(tmp_path / "program.py"))["result"]
        finally:
            sys.modules.pop("cached_helpers", None)
        (entry,) = (each for each in trace["compilations"] if each["name"] == "sum")
        return result, entry["cache"], entry["cache_reason"]

    return run_program


def saved_files():
    return sorted(pathlib.Path("__pycache__").glob("*.kernel"))


def test_each_change_to_a_body_a_helper_or_a_constant_is_compiled(run):
    assert run() == (110_102, "miss", "first-run")
    for old, new, expected in [
        ("+ PASSED", "- PASSED", 90_102),  # the body
        ("2 * i", "3 * i", 110_103),  # a helper's helper, in another file
        ('"FAST": 100', '"FAST": 200', 110_202),
        ("100_000", "300_000", 310_102),  # compiled into the inner function
        ("np.int64\n", "np.float64\n", 110_102.5),
        ("cache=True", "cache=True, op='maxloc'", (110_102, 1)),
    ]:
        changed = PROGRAM.replace(old, new), HELPERS.replace(old, new)
        assert run(*changed) == (expected, "miss", "kernel-changed"), new
    assert run(*changed) == (expected, "hit", None)
    assert run() == (110_102, "hit", None)
    # A captured number is an argument, and a comment is not compiled.
    assert run(PROGRAM.replace("10_000", "20_000") + "# a note") == (120_102, "hit", None)


def test_the_frozen_global_of_a_function_with_a_signature_is_part_of_the_key(run):
    program = PROGRAM.replace("plain(i)", "declared()")
    assert run(program)[0] == 111_000
    assert run(program, HELPERS.replace("1000", "2000"))[:2] == (112_000, "miss")


def test_a_setting_that_a_body_reads_from_a_library_is_part_of_the_key(run, monkeypatch):
    program = short("numba.config.NUMBA_DEFAULT_NUM_THREADS")
    for count in (3, 5):
        monkeypatch.setattr(numba.config, "NUMBA_DEFAULT_NUM_THREADS", count)
        assert run(program)[:2] == (count, "miss")


SHORT = """
import kprof, numba, numpy as np, operator, ctypes
from numba.extending import overload, overload_method
x = np.ones(1)
{}
result = kprof.parallel_reduce("sum", 1, lambda i: {}, space=kprof.Serial(), cache={})
"""


def short(expression, definitions="", cache=True):
    return SHORT.format(definitions, expression, cache)


@pytest.mark.parametrize(
    ("definitions", "expression", "reason"),
    [
        ("def f(i): pass\noverload(f)(lambda i: lambda i: 7)", "f(i)", "untracked-code"),
        (
            "overload_method(numba.types.Array, 'seven_')(lambda a: lambda a: 7)",
            "x.seven_()",
            "untracked-code",
        ),
        (
            "f = ctypes.CDLL(None).abs\nf.argtypes, f.restype = [ctypes.c_int], ctypes.c_int",
            "f(-7)",
            "untracked-code",
        ),
        (
            "N = 1\nf = numba.njit('int64()', inline='always')(lambda: N)\nN = 7",
            "f()",
            "untracked-code",
        ),
    ],
    ids=["overload", "method", "C function", "inlined with a signature"],
)
def test_what_could_change_unseen_is_not_cached(run, capfd, definitions, expression, reason):
    assert run(short(expression, definitions)) == (7, "miss", reason)
    assert "is not cached, because it uses " in capfd.readouterr().err
    assert not saved_files()


def test_the_report_knows_of_an_obstacle_before_the_cache_is_on(run, capfd):
    definitions = "def f(i): pass\noverload(f)(lambda i: lambda i: 7)"
    assert run(short("f(i)", definitions, False)) == (7, "off", "untracked-code")
    assert run(short("7", "", False)) == (7, "off", None)
    assert not capfd.readouterr().err and not pathlib.Path("__pycache__").exists()


def test_a_damaged_file_is_replaced_and_old_files_are_deleted(run, monkeypatch):
    run(short("1"))
    (path,) = saved_files()
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert run(short("1"))[:2] == (1, "miss")
    assert run(short("1"))[:2] == (1, "hit")
    monkeypatch.setattr(disk_cache, "MAX_FILES", 1)
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)  # a setting is part of the key
    assert run(short("1"))[:2] == (1, "miss")
    assert len(saved_files()) == 1 and not path.exists()
