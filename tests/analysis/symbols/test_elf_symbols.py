"""Finding the function at an address in a library's file."""

import os
import random

import pytest
from elftools.elf.elffile import ELFFile
from numpy.linalg import _umath_linalg

from kprof.analysis.symbols import elf
from support.forged_library import (
    BUILD_ID,
    GLOBAL_DATA,
    LOCAL_FUNCTION,
    Symbol,
    library_bytes,
    write_library,
)


def names_at(path, *addresses, build_id=BUILD_ID):
    found = elf.find_symbols(path, build_id, addresses)
    return found and [found[address] for address in addresses]


def test_an_address_must_lie_within_a_functions_size(tmp_path):
    symbols = [
        Symbol("f", 100, 10),
        Symbol("label", 120, 0),
        Symbol("table", 130, 10, GLOBAL_DATA),
        Symbol("imported", 140, 10, section=0),
    ]
    path = write_library(tmp_path / "a.so", symbols)
    assert names_at(path, 100, 109) == ["f", "f"]
    assert names_at(path, 99, 110, 120, 130, 140, -1, 1 << 70) == [None] * 7


def test_a_function_inside_another_does_not_hide_the_rest_of_it(tmp_path):
    path = write_library(tmp_path / "a.so", [Symbol("outer", 100, 100), Symbol("inner", 110, 10)])
    assert names_at(path, 105, 115, 150, 200) == ["outer", "inner", "outer", None]


def test_the_public_alias_is_chosen_without_its_version(tmp_path):
    symbols = [Symbol("e", 8, 4, LOCAL_FUNCTION), Symbol("__exp", 8, 4), Symbol("exp@@V2", 8, 4)]
    symbols += [Symbol("expf64", 8, 4), Symbol("hidden", 16, 4)]
    path = write_library(tmp_path / "a.so", symbols, dynsym=[Symbol("exported", 16, 4)])
    assert names_at(path, 8, 16) == ["exp", "exported"]


def test_an_openblas_worker_function_is_qualified_only_by_its_own_driver(tmp_path):
    names = ["inner_thread", "gemm_driver.isra.0", "dgemm_thread_nn"]
    names += ["inner_thread", "inner_thread", "zherk_thread_UN"]
    path = write_library(tmp_path / "a.so", [Symbol(n, 8 * i, 8) for i, n in enumerate(names)])
    assert names_at(path, 0, 24, 32) == [
        "dgemm_thread_nn::inner_thread",
        "inner_thread",
        "zherk_thread_UN::inner_thread",
    ]


def test_a_debug_file_names_what_was_stripped(tmp_path, monkeypatch):
    monkeypatch.setattr(elf, "DEBUG_FOLDER", str(tmp_path))
    path = write_library(tmp_path / "a.so", dynsym=[Symbol("public", 8, 4)])
    assert names_at(path, 8, 16) == ["public", None]
    write_library(tmp_path / "ab" / f"{BUILD_ID[2:]}.debug", [Symbol("private", 16, 4)])
    assert names_at(path, 8, 16) == ["public", "private"]
    assert names_at("/no/such/library.so", 16) == ["private"]


@pytest.mark.parametrize(("has", "wanted"), [(BUILD_ID, "cd" * 20), (BUILD_ID, ""), ("", BUILD_ID)])
def test_another_build_is_not_used(tmp_path, has, wanted):
    path = write_library(tmp_path / "a.so", [Symbol("f", 8, 4)], build_id=has)
    assert names_at(path, 8, build_id=wanted) is None


def test_only_a_regular_file_at_an_absolute_path_is_opened(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "fifo")
    write_library(tmp_path / "relative.so", [Symbol("f", 8, 4)])
    paths = [str(tmp_path / "fifo"), str(tmp_path), "relative.so", "/a\0b", "/\ud800", ""]
    opened = []
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setattr(os, "open", lambda path, flags: opened.append(path))
        assert [names_at(path, 8) for path in paths] == [None] * len(paths)
    assert opened == []


@pytest.mark.parametrize("name", ["\x1b[2J", "x" * (elf.MAX_SYMBOL_LENGTH + 1)], ids=len)
def test_a_name_that_is_unsafe_to_show_is_missing(tmp_path, name):
    assert names_at(write_library(tmp_path / "a.so", [Symbol(name, 8, 4)]), 8) == [None]


def test_a_damaged_file_never_raises(tmp_path):
    whole = library_bytes([Symbol("f", 8, 4), Symbol("g", 16, 4)], [Symbol("f", 8, 4)])
    path, generator, outcomes = tmp_path / "a.so", random.Random(0), set()
    for attempt in range(300):
        data = bytearray(whole)
        for _ in range(4):
            data[generator.randrange(len(data))] = generator.choice([0, 1, 0x7F, 0xFF])
        path.write_bytes(data if attempt % 10 else data[: generator.randrange(len(data))])
        outcomes.add(str(names_at(str(path), 8, 16)))
    assert {"None", "['f', 'g']"} <= outcomes


def test_a_real_library_gives_what_pyelftools_reads():
    with open(_umath_linalg.__file__, "rb") as file:
        library = ELFFile(file)
        segments = library.iter_segments("PT_NOTE")
        notes = [note for segment in segments for note in segment.iter_notes()]
        build_id = next((n.n_desc for n in notes if n.n_type == "NT_GNU_BUILD_ID"), "")
        [symbol] = library.get_section_by_name(".dynsym").get_symbol_by_name("PyInit__umath_linalg")
    last_byte = symbol["st_value"] + symbol["st_size"] - 1
    assert names_at(_umath_linalg.__file__, last_byte, build_id=build_id) == [symbol.name]
