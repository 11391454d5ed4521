import csv
import io
import json
import os
import shutil
import signal
import struct
import warnings
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof.tracefile import layout, packing
from support.helpers import Result, assert_one_line_error, only_file, publish_slots, recorded


def events_in(path):
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        events = [(type(e), attrs.astuple(e)) for e in kprof.load(path).events()]
    return events, [str(notice.message) for notice in notices]


@pytest.fixture
def sample():
    """A file of two chunks, with records of every length, and its events."""
    with recorded("t"), kprof.Section("section"):
        for number in range(40):
            with kprof.region(f"region {number % 3}"), kprof.kernel("k", bytes=number):
                kprof.mark("m")
    return only_file("t").read_bytes(), events_in("t")[0]


@pytest.mark.parametrize(
    ("death", "status", "words"),
    [
        ("os._exit(0)", 0, "os._exit"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "SIGKILL"),
        ("ctypes.string_at(0)", -signal.SIGSEGV, "SIGSEGV"),
    ],
)
def test_a_killed_program_loses_nothing_that_it_emitted(death, status, words, script, cli):
    name = script(f"""
        import ctypes, os, resource, kprof
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in range(101):
            with kprof.kernel("k"):
                if number == 100:
                    {death}
    """)
    done = cli("run", "-o", "t", name)
    assert done.returncode == status
    assert words in done.stderr
    for result in (Result("t"), Result(only_file("t"))):
        row = result.row("k")
        assert (row["calls"], row["unfinished"], result["complete"]) == (100, 1, False)


def test_a_file_cut_at_any_byte_gives_every_whole_event_and_a_notice(sample):
    data, events = sample
    ends = []  # where each event's last slot ends, found without the reader
    for chunk in range(layout.BLOCK, len(data), layout.BLOCK):
        for at in range(chunk + layout.CHUNK_HEADER_SIZE, chunk + layout.BLOCK, 16):
            if data[at] and layout.is_event(data[at], data[at + 1]):
                ends.append(at + 16 * int.from_bytes(data[at + 2 : at + 4], "little"))
    assert len(ends) == len(events) == 203

    header_end = data.index(b"}\0") + 1
    Path("cut.kpt").write_bytes(data)
    near_a_chunks_edge = [edge + d for edge in (4096, 8192) for d in range(-40, 160)]
    sizes = {*range(0, len(data), 23), *near_a_chunks_edge, header_end - 1, header_end}
    for size in sorted(sizes, reverse=True):
        os.truncate("cut.kpt", size)
        if size < header_end:
            with pytest.raises(kprof.TraceError, match=r"cut|empty"):
                kprof.load("cut.kpt")
            continue
        found, notices = events_in("cut.kpt")
        assert found == events[: sum(end <= size for end in ends)]
        assert f"is cut at byte {size:,}" in notices[0]


def test_any_damage_gives_a_prefix_or_a_clear_error(sample):
    data, events = sample
    last_used = len(data.rstrip(b"\0"))
    places = st.integers(0, 400) | st.integers(layout.BLOCK, last_used)

    @settings(max_examples=400)
    @given(places, st.sampled_from(["flip", "zero", "noise", "insert", "remove"]), st.data())
    def check(at, how, draw):
        size, damaged = draw.draw(st.integers(1, 300)), bytearray(data)
        if how == "flip":
            damaged[at] ^= size % 255 + 1
        else:
            new = {"zero": bytes(size), "remove": b""}.get(how)
            new = (
                draw.draw(st.randoms(use_true_random=True)).randbytes(size) if new is None else new
            )
            damaged[at : at + size * (how != "insert")] = new
        Path("damaged.kpt").write_bytes(damaged)
        try:
            summary = kprof.load("damaged.kpt").summary()
        except kprof.TraceError as error:
            assert at < layout.BLOCK
            assert "damaged.kpt" in str(error)
            return
        found, notices = events_in("damaged.kpt")
        assert found == events[: len(found)]
        assert found == events or (notices and not summary.to_dict()["complete"])
        assert all(row["self_ns"] >= 0 for row in summary.to_dict()["rows"])
        assert str(summary)

    check()


slots = st.tuples(
    st.sampled_from([1, 2, 3, 4, 9, 16, 16, 16, 17, 17, *range(18, 29), 254, 255]),
    st.sampled_from([0, 0, 1, 2, 6, 7, 8, 9, 10, 255]),
    st.sampled_from([1, 1, 1, 1, 1, 1, 1, 1, 2]),
    st.integers(1, 4),
    st.integers(0, 3) | st.integers(0, 2**64 - 1),
)


@given(st.lists(slots, max_size=60))
def test_records_that_pass_their_checks_but_make_no_sense_never_raise(nonsense):
    with recorded("t", force=True):
        kprof.mark("m")
    labels = [
        packing.pack_texts(layout.LABEL, c, n, 0, b"x", b"") for n, c in enumerate([0, 1, 6, 7], 1)
    ]
    body = b"".join(labels + [packing.pack_slot(*slot) for slot in nonsense])
    publish_slots(only_file("t"), body)
    summary = kprof.load("t").summary()
    times = [values[0] for _, values in events_in("t")[0]]
    assert times == sorted(times)
    assert json.dumps(summary.to_dict(), allow_nan=False)
    assert str(summary)


@pytest.mark.parametrize("cause", ["size limit", "could not grow"])
def test_when_the_file_is_full_the_program_runs_on_and_every_view_shows_the_loss(
    cause, script, cli
):
    name = script(f"""
        import resource, signal, kprof
        if {cause != "size limit"}:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with kprof.region("all"):
            for _ in range(5000):
                with kprof.kernel("k"):
                    kprof.mark("m")
        print("finished")
    """)
    done = cli("run", "-o", "t", "--max-size", "64K" if cause == "size limit" else "1G", name)
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert 40_000 < only_file("t").stat().st_size <= 65536

    result, (kept, notices) = Result("t"), events_in("t")
    dropped = result["dropped_events"]
    assert (len(kept) + dropped, result["complete"]) == (15002, False)
    assert "unbalanced" not in result.codes
    assert cause in notices[0]
    as_csv = cli("report", "t", "--format", "csv")
    assert {row["dropped_events"] for row in csv.DictReader(io.StringIO(as_csv.stdout))} == {
        str(dropped)
    }
    for text in (done.stderr, as_csv.stderr, cli("events", "t").stderr):
        assert f"{dropped:,} events were dropped" in text


@pytest.mark.parametrize("command", ["report", "events"])
def test_a_path_that_is_no_trace_is_one_line(command, sample, cli):
    data, _ = sample
    os.mkdir("empty")
    os.mkdir("photos")
    os.mkfifo("pipe")
    Path("photos/cat.jpg").write_bytes(b"\xff\xd8")
    Path("blank").touch()
    Path("other.json").write_text('{"traceEvents": []}')
    Path("newer.kpt").write_bytes(data[:8] + struct.pack("<I", 2) + data[12:])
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
        assert_one_line_error(cli(command, path), path, cause)


def test_a_trace_opens_however_it_was_kept(sample):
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


@pytest.mark.parametrize("harm", ["garble", "delete", "manifest"])
def test_one_bad_file_among_many_is_named_and_the_rest_are_read(harm, script, cli):
    cli(
        "run",
        "-o",
        "t",
        script("import os, kprof; kprof.fence('f'); os.fork() and os.wait(); kprof.fence('f')"),
    )
    victim = Path("t/run.json") if harm == "manifest" else next(Path("t").glob("*.kpt"))
    victim.unlink() if harm == "delete" else victim.write_bytes(b"garbled")
    result = Result("t")
    assert (result["complete"], result.codes, list(result.calls)) == (False, ["damaged"], ["f"])
    assert ("1 of the 2 files" if harm == "delete" else victim.name) in result["findings"][0][
        "message"
    ]


def test_a_damaged_end_time_is_not_believed(sample):
    data, wall_ns = bytearray(sample[0]), Result("t")["wall_ns"]
    data[layout.STATE_OFFSET + 32 + 6] ^= 0x10
    Path("damaged.kpt").write_bytes(data)
    assert 0 < Result("damaged.kpt")["wall_ns"] <= wall_ns


@pytest.mark.parametrize("draft", ["", '{"kprof_format": 1}'])
def test_a_run_that_was_killed_as_it_claimed_its_folder_can_be_replaced(draft, tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/run.json.new").write_text(draft)
    with recorded("t", force=True) as result, kprof.region("again"):
        pass
    assert result.calls == {"again": 1}
