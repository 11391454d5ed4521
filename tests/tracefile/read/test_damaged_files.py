"""Reading files that are truncated, corrupt, meaningless, or not traces at all."""

import itertools
import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof.tracefile import layout, packing
from support.helpers import Result, assert_one_line_error, only_file, publish_slots, recorded
from support.reading_helpers import events_and_warnings


@pytest.fixture
def sample():
    """Record the trace "t", whose file has two chunks and records of every length.

    Returns the file's bytes, and its events.
    """
    with recorded("t"), kprof.Section("section"):
        for number in range(40):
            with kprof.region(f"region {number % 3}"), kprof.kernel("k", bytes=number):
                kprof.mark("m")
    return only_file("t").read_bytes(), events_and_warnings("t")[0]


def test_a_file_cut_at_any_byte_gives_every_whole_event_and_a_warning(sample):
    data, events = sample
    ends = []  # where each event's last slot ends, found without the reader
    for chunk in range(layout.BLOCK, len(data), layout.BLOCK):
        for offset in range(chunk + layout.CHUNK_HEADER_SIZE, chunk + layout.BLOCK, 16):
            if data[offset] and layout.is_event(data[offset], data[offset + 1]):
                ends.append(offset + 16 * int.from_bytes(data[offset + 2 : offset + 4], "little"))
    assert len(ends) == len(events) == 203

    header_end = data.index(b"}\0", layout.META_OFFSET) + 1
    Path("cut.kpt").write_bytes(data)
    near_chunk_starts = [edge + distance for edge in (4096, 8192) for distance in range(-40, 160)]
    sizes = {*range(0, len(data), 23), *near_chunk_starts, header_end - 1, header_end}
    for size in sorted(sizes, reverse=True):
        os.truncate("cut.kpt", size)
        if size < header_end:
            with pytest.raises(kprof.TraceError, match=r"cut|empty"):
                kprof.load("cut.kpt")
            continue
        read_events, messages = events_and_warnings("cut.kpt")
        assert read_events == events[: sum(end <= size for end in ends)]
        assert f"is cut at byte {size:,}" in messages[0]


def test_any_damage_gives_a_prefix_of_the_events_or_a_clear_error(sample):
    data, events = sample
    last_used = len(data.rstrip(b"\0"))
    offsets = st.integers(0, 400) | st.integers(layout.BLOCK, last_used)
    damages = st.sampled_from(["flip", "zero", "noise", "insert", "remove"])

    @settings(max_examples=400)
    @given(offsets, damages, st.integers(1, 300), st.randoms(use_true_random=True))
    def check(offset, damage, size, random):
        damaged = bytearray(data)
        if damage == "flip":
            damaged[offset] ^= size % 255 + 1
        elif damage == "zero":
            damaged[offset : offset + size] = bytes(size)
        elif damage == "noise":
            damaged[offset : offset + size] = random.randbytes(size)
        elif damage == "insert":
            damaged[offset:offset] = random.randbytes(size)
        else:
            del damaged[offset : offset + size]
        Path("damaged.kpt").write_bytes(damaged)
        try:
            summary = kprof.load("damaged.kpt").summary()
        except kprof.TraceError as error:
            assert offset < layout.BLOCK
            assert "damaged.kpt" in str(error)
            return
        read_events, messages = events_and_warnings("damaged.kpt")
        summary_data = summary.to_dict()
        assert read_events == events[: len(read_events)]
        assert read_events == events or (messages and not summary_data["complete"])
        assert all(row["self_ns"] >= 0 for row in summary_data["rows"])
        assert str(summary)

    check()


# Repeated entries are drawn more often. One draw from the product is faster than four draws.
KINDS = [1, 2, 3, 4, 9, 16, 16, 16, 17, 17, *range(18, 29), 254, 255]
FLAGS = [0, 0, 1, 2, 6, 7, 8, 9, 10, 255]
LENGTHS = [1, 1, 1, 1, 1, 1, 1, 1, 2]
HEADS = st.sampled_from(list(itertools.product(KINDS, FLAGS, LENGTHS, range(1, 5))))
SLOTS = st.tuples(HEADS, st.integers(0, 3) | st.integers(0, 2**64 - 1))


def test_meaningless_records_with_valid_checksums_never_raise():
    with recorded("t"):
        kprof.mark("m")
    path = only_file("t")
    categories = [layout.REGION, layout.FOR, layout.COMPILE, layout.SECTION]
    labels = [
        packing.pack_texts(layout.LABEL, category, label_id, 0, b"x", b"")
        for label_id, category in enumerate(categories, 1)
    ]

    @given(st.lists(SLOTS, max_size=60))
    def check(slots):
        records = [packing.pack_slot(*head, value) for head, value in slots]
        publish_slots(path, b"".join(labels + records))
        summary = kprof.load("t").summary()
        times = [values[0] for _, values in events_and_warnings("t")[0]]
        assert times == sorted(times)
        assert json.dumps(summary.to_dict(), allow_nan=False)
        assert str(summary)

    check()


@pytest.mark.parametrize("command", ["report", "events"])
def test_a_path_that_is_not_a_trace_gives_a_one_line_error(command, sample, run_main):
    data, _ = sample
    os.mkdir("empty")
    os.mkdir("photos")
    os.mkfifo("pipe")
    Path("photos/cat.jpg").write_bytes(b"\xff\xd8")
    Path("blank").touch()
    Path("other.json").write_text('{"traceEvents": []}')
    Path("newer.kpt").write_bytes(data[:8] + struct.pack("<I", 3) + data[12:])
    shutil.copytree("t", "newer")
    Path("newer/run.json").write_text('{"kprof_format": 2}')
    causes = {
        "missing": "does not exist",
        "empty": "is empty",
        "blank": "is empty",
        "photos": "holds no kprof trace",
        "pipe": "not a file or a folder",
        "other.json": "not a kprof trace",
        "newer.kpt": "upgrade kprof",
        "newer": "upgrade kprof",
    }
    for path, cause in causes.items():
        assert_one_line_error(run_main(command, path), path, cause)


@pytest.mark.parametrize("content", [b"", b"not a trace", layout.MAGIC + struct.pack("<II", 2, 0)])
def test_an_error_about_a_file_survives_pickling(content):
    Path("file").write_bytes(content)
    with pytest.raises(kprof.TraceError) as raised:
        kprof.load("file")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, kprof.TraceError) and str(copy) == str(raised.value)


def test_a_trace_opens_when_renamed_copied_read_only_or_beside_junk(sample):
    expected = Result("t").data
    os.rename("t", "renamed with spaces é")
    shutil.copytree("renamed with spaces é", "copy")
    for junk in (".DS_Store", "._host-1-2.kpt", "Thumbs.db"):
        Path("copy", junk).write_bytes(b"\0\5")
    shutil.copy(only_file("renamed with spaces é"), "alone")
    for path in [*Path("copy").iterdir(), Path("copy")]:
        path.chmod(0o500)
    for path in ("renamed with spaces é", "copy/", Path("copy"), "alone"):
        assert Result(path).data == expected


def test_a_damaged_end_time_is_ignored(sample):
    data, wall_ns = bytearray(sample[0]), Result("t")["wall_ns"]
    data[layout.STATE_OFFSET + 32 + 6] ^= 0x10
    Path("damaged.kpt").write_bytes(data)
    assert 0 < Result("damaged.kpt")["wall_ns"] <= wall_ns
