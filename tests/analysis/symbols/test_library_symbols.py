"""Resolving library frames, and saving their symbols so that a trace stands alone."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import kprof
from kprof.analysis.symbols import elf, libraries, saved
from kprof.analysis.symbols.libraries import LibraryFrame, LibrarySymbols
from kprof.tracefile.directory import finished
from kprof.tracefile.layout import SYMBOLS_NAME
from support.forged_library import BUILD_ID, Symbol, write_library


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "t").mkdir()
    return tmp_path / "t"


@pytest.fixture
def frame(tmp_path):
    """A frame in the function `f`."""
    return LibraryFrame(write_library(tmp_path / "a.so", [Symbol("f", 8, 4)]), BUILD_ID, 8)


def resolve(folder, *frames, save=False):
    symbols = LibrarySymbols([str(folder)])
    found = symbols.symbols(frames)
    if save:
        libraries.save_symbols(str(folder), symbols.needed())
    return [found[frame] for frame in frames]


def test_saved_symbols_outlive_their_library(folder, frame):
    assert resolve(folder, frame, save=True) == ["f"]
    os.unlink(frame.path)
    assert resolve(folder, frame, frame._replace(offset=9)) == ["f", None]
    assert os.listdir(folder) == [SYMBOLS_NAME]
    assert stat.S_IMODE((folder / SYMBOLS_NAME).stat().st_mode) == 0o600


def test_saved_symbols_come_before_the_disk(folder, frame, tmp_path):
    stripped, new = frame._replace(offset=16), frame._replace(offset=17)
    resolve(folder, frame, stripped, save=True)
    write_library(tmp_path / "a.so", [Symbol("renamed", 8, 4), Symbol("g", 16, 4)])
    assert resolve(folder, frame, stripped, new) == ["f", None, "g"]


def test_a_missing_library_is_left_for_a_host_that_has_it(folder, frame):
    assert resolve(folder, frame._replace(path="/no/such.so"), save=True) == [None]
    assert os.listdir(folder) == []
    assert resolve(folder, frame) == ["f"]


def test_a_library_is_not_read_again_for_the_same_frames(frame, monkeypatch):
    symbols = LibrarySymbols([])
    frames = [frame, frame._replace(offset=99), LibraryFrame("/no/such.so", "cd", 8)]
    first = symbols.symbols(frames)
    monkeypatch.delattr(elf, "find_symbols")
    assert symbols.symbols(frames) == first == dict(zip(frames, ["f", None, None], strict=True))


def test_without_a_build_id_a_file_must_be_unchanged_on_the_same_host(tmp_path, monkeypatch):
    path = write_library(tmp_path / "a.so", [Symbol("f", 8, 4)], build_id="")
    frame, folder = LibraryFrame(path, "", 8), tmp_path / "t"
    with kprof.record(folder):
        pass
    assert resolve(folder, frame) == ["f"]
    with monkeypatch.context() as patch:
        patch.setattr(libraries, "host_name", lambda: "another host")
        assert resolve(folder, frame) == [None]
    recorded_ns = LibrarySymbols([str(folder)])._recorded_here_ns
    while os.stat(path).st_ctime_ns <= recorded_ns:  # file times advance only at the kernel's tick
        write_library(tmp_path / "a.so", [Symbol("rebuilt", 8, 4)], build_id="")
    assert resolve(folder, frame) == [None]


def test_the_hash_in_a_bundled_librarys_name_stands_for_a_build_id(folder, tmp_path):
    path = tmp_path / "numpy.libs/libscipy_openblas64_-32a4b2a6.so"
    frame = LibraryFrame(write_library(path, [Symbol("f", 8, 4)], build_id=""), "", 8)
    assert resolve(folder, frame, save=True) == ["f"]
    path.unlink()
    assert resolve(folder, frame) == ["f"]


def file_with(libraries):
    return json.dumps({"kprof_symbols": 1, "libraries": libraries})


DAMAGED = ["", "{", "[]", "[" * 10**5, file_with([]), file_with({BUILD_ID: 1})]
DAMAGED += [file_with({BUILD_ID: symbols}) for symbols in ({"x": "g"}, {"8": 1}, {"8": "\x1b"})]


@pytest.mark.parametrize("text", DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_file_is_ignored_and_replaced(folder, frame, text):
    (folder / SYMBOLS_NAME).write_text(text)
    assert resolve(folder, frame, save=True) == ["f"]
    assert saved.read(str(folder)) == {(BUILD_ID, 8): "f"}


def test_a_fifo_in_place_of_the_file_does_not_block(folder, frame):
    os.mkfifo(folder / SYMBOLS_NAME)
    assert resolve(folder, frame) == ["f"]


def test_a_failed_save_is_silent_and_leaves_nothing(folder, frame, monkeypatch):
    def exceed_quota(descriptor):
        raise OSError("Disk quota exceeded")

    monkeypatch.setattr(os, "fsync", exceed_quota)
    assert resolve(folder, frame, save=True) == resolve(folder / "gone", frame, save=True) == ["f"]
    assert os.listdir(folder) == []


def test_concurrent_saves_lose_nothing(folder):
    parts = [{(f"{rank:02x}", 8): f"f{rank}"} for rank in range(16)]
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(lambda part: saved.add(str(folder), part), parts))
    assert saved.read(str(folder)) == {key: name for part in parts for key, name in part.items()}
    assert os.listdir(folder) == [SYMBOLS_NAME]


def test_the_draft_of_a_killed_process_is_removed(folder, frame, monkeypatch):
    monkeypatch.setattr(finished, "_ABANDONED_AFTER_SECONDS", 0)
    (folder / f"{SYMBOLS_NAME}.new").write_text("{")
    resolve(folder, frame, save=True)
    assert os.listdir(folder) == [SYMBOLS_NAME]
