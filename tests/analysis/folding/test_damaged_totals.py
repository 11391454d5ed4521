"""A folded file that is cut, corrupt or forged is reported as damaged, and never misread."""

import shutil
from pathlib import Path

import pytest

import kprof
from fuzz import cases, routes
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import read_header
from kprof.tracefile.read.chunks import list_all_chunks
from support.forged_totals import EditableTotals
from support.helpers import only_file


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folded")
    cases.totals_only(folder)
    return folder


@pytest.fixture(scope="module")
def totals(original):
    return EditableTotals(original)


def summary_of(path):
    return kprof.load(path).summary(jobs=1).to_dict()


def problems(summary):
    return [each["data"]["problem"] for each in summary["findings"] if each["code"] == "damaged"]


def test_totals_that_are_written_again_unchanged_read_the_same(original, totals):
    cases.write(totals.case_with(None), Path())
    summary = summary_of("t")
    assert summary["complete"] and summary["rows"] == summary_of(original)["rows"] != []


@pytest.mark.parametrize(
    ("entry_type", "columns"),
    [
        (fold.NODE, {}),
        (fold.NODE, {"parent": 17}),
        (fold.NODE, {"label": 4000}),
        (fold.SPANS, {"node": fold.ROOT_NODE}),
        (fold.SPANS, {"count": 2**62}),
        (fold.HISTOGRAM, {"first_bucket": -8}),
        (fold.HISTORY, {"interval": 2**40}),
        (fold.OPEN_SPAN, {"depth": 2**40}),
        (fold.OPEN_SPAN, {"start_ns": 2**61}),
        (fold.SPACE, {}),
        (fold.LIVE_BLOCK, {"stack": 77}),
        (fold.STACK_SAMPLES, {"stack": 4000}),
    ],
    ids=lambda value: getattr(value, "name", None) or ",".join(value) or "removed",
)
def test_an_impossible_entry_is_damage(totals, entry_type, columns):
    cases.write(totals.case_with(entry_type, **columns), Path())
    summary = summary_of("t")
    assert (summary["complete"], summary["rows"]) == (False, [])
    assert problems(summary) == [f"{Path.cwd()}/t/0.kpt has damaged totals"]


@pytest.mark.slow
def test_an_extreme_value_in_any_column_gives_a_result_or_a_clear_error(totals):
    for entry_type, entries in totals.entries.items():
        for index, column in enumerate(entry_type.columns if entries else ()):
            case = totals.case_with(entry_type, index % len(entries), **{column: 2**62 - 1})
            routes.check(case, [routes.viewer if index % 2 else routes.summary])


def test_a_flipped_bit_or_a_cut_in_any_chunk_is_harmless_or_reported(original):
    expected = summary_of(original)["rows"]
    shutil.copytree(original, "t")
    path = only_file("t")
    data, reported = path.read_bytes(), 0
    for chunk in list_all_chunks(str(path), read_header(str(path)))[0]:
        slot = chunk.offset + fmt.CHUNK_HEADER_SIZE + 8
        for changed in (data[:slot] + bytes([data[slot] ^ 1]) + data[slot + 1 :], data[:slot]):
            path.write_bytes(changed)
            summary = summary_of("t")
            reported += bool(problems(summary))
            assert problems(summary) or summary["rows"] == expected
    assert reported > 3
