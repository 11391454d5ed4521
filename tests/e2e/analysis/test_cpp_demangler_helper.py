"""The helper process that demangles C++ symbols which could expand without limit."""

import os

import pytest

from kprof.analysis.symbols import cpp_demangler
from kprof.analysis.symbols.demangle import function_name


def doubling_symbol(levels):
    """Return the symbol of a function each of whose parameters holds the one before it twice."""
    earlier = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:levels]
    return "_Z5solve1PIiiE" + "".join(f"S_IS{n}_S{n}_S{n}_S{n}_E" for n in earlier)


@pytest.fixture
def helper():
    cpp_demangler._helper.cache_clear()
    helper = cpp_demangler._helper(os.getpid())
    yield helper
    helper._stop(os.getpid())
    cpp_demangler._helper.cache_clear()


def test_the_helper_demangles(helper):
    assert helper.demangle("_ZN4Mesh4stepEi") == "Mesh::step(int)"
    assert helper.demangle("_Zwrong") == ""
    assert helper.demangle(doubling_symbol(1)).count("P<int, int>") == 5


def test_a_symbol_that_would_expand_to_terabytes_is_named_by_its_start(helper):
    assert function_name(doubling_symbol(30)).short == "solve"
    assert helper.demangle("_ZN4Mesh4stepEi") == ""  # its time limit killed it
    assert cpp_demangler.demangle_cpp("_ZN4Mesh4stepEi") == "Mesh::step(int)"
