"""The stored traces cover the whole format, and say nothing of the machine that recorded them.

`test_promises.py` compares each with what its own release read in it. To store more, see
`tests/stored/store.py`.
"""

import json
import re

import pytest
from llvmlite import binding as llvm

from kprof.analysis.timeline.stream import SpanStream
from kprof.common.compiled_code import BITCODE_MARKER
from kprof.launcher.tools import _called_library
from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import finished
from kprof.tracefile.header import read_header
from kprof.tracefile.read.run import open_run
from support.helpers import Result
from support.stored_contents import STORED, TRACE_FILES, records_in, stored_records, texts_of

# The text constants of layout.py that look like keys of metadata, but are not.
NOT_METADATA_KEYS = r"KEEP_\w+|GPU_(IMPORTED|USED|UNUSED)|JAX_\w+|DASK_GRAPH"
METADATA_KEYS = {
    value
    for name, value in vars(fmt).items()
    if name.isupper() and not re.fullmatch(NOT_METADATA_KEYS, name)
    if isinstance(value, str) and re.fullmatch(r"[a-z-]+:?", value)
}
HEADER_KEYS = {"only", "exclude", "pausable", "attached", "native", "next_tool", "lines", "sample"}
# The folders in which people and their programs keep files, unlike the system's /usr and /lib.
LOCAL_PATH = rb"/(?:home|root|Users|tmp|var|work|mnt|opt|srv|scratch)/[\w./-]*"


def test_every_kind_of_record_is_stored():
    stored = {record.kind for record in stored_records()}
    assert [kind.name for kind in fmt.KINDS if kind.number not in stored] == []


def test_every_field_is_stored():
    stored = {tag for record in stored_records(*fmt.TIMED_KINDS) for tag in record.tags}
    assert [field.name for field in fmt.FIELDS if field.tag not in stored] == []


def test_every_type_of_folded_entry_is_stored():
    stored = {record.flags for record in stored_records(fmt.ENTRY)}
    assert [each.name for each in fold_layout.ENTRY_TYPES if each.number not in stored] == []


def test_every_category_of_label_and_type_of_attachment_is_stored():
    categories = {record.flags for record in stored_records(fmt.LABEL)}
    assert categories == set(range(max(fmt.SAMPLER_CATEGORIES) + 1))
    types = {value for name, value in vars(fmt).items() if name.startswith("ATTACHMENT_")}
    assert {record.flags for record in stored_records(fmt.ATTACHMENT)} == types


def test_every_key_of_metadata_is_stored():
    keys = (texts_of(record)[0].decode() for record in stored_records(fmt.META))
    assert {"".join(key.partition(":")[:2]) for key in keys} == METADATA_KEYS


def test_every_metadata_key_is_documented():
    page = (STORED.parents[1] / "docs/reference/trace-format.md").read_text()
    assert [key for key in METADATA_KEYS if f"\n| `{key}" not in page] == []


def test_the_optional_header_keys_and_side_files_are_stored():
    assert HEADER_KEYS - {key for path in TRACE_FILES for key in read_header(path).meta} == set()
    names = (fmt.SYMBOLS_NAME, finished.REMARKS_NAME, "pauses-*.json", f"*.errno-*{fmt.SUFFIX}")
    assert [name for name in names if not any(STORED.rglob(name))] == []


def readable_parts(path):
    """Yield a file's bytes and, for a trace file, the texts that it splits up or encodes."""
    yield path.read_bytes()
    if str(path) not in TRACE_FILES:
        return
    yield from (bytes(record.text) for record in records_in(str(path)))
    objects = b"".join(
        texts_of(record)[1]
        for record in records_in(str(path))
        if (record.kind, record.flags) == (fmt.ATTACHMENT, fmt.ATTACHMENT_OBJECT)
    )
    yield objects
    for part in objects.split(BITCODE_MARKER)[1:]:  # bitcode packs its strings into odd bits
        description, _, rest = part.partition(b"\0")
        yield str(llvm.parse_bitcode(rest[: json.loads(description)["size"]])).encode()


def test_no_stored_file_names_a_real_folder_or_host():
    for path in (path for path in STORED.glob("[0-9a-f]*/**/*") if path.is_file()):
        for data in readable_parts(path):
            assert re.findall(LOCAL_PATH, data) == [], path
            assert set(re.findall(rb'"host": ?"([^"]*)"', data)) <= {b"node1"}, path
    assert {path.name.split("-")[0] for path in STORED.rglob(f"*{fmt.SUFFIX}")} == {"node1"}


def test_patterns_a_pause_and_a_renamed_array_are_read():
    result = Result(STORED / "11ba84b/selected")
    assert result.calls == {"step": 1, "step around the pause": 1}
    assert result["selection"] == {
        "only": ["step*", "typo"],
        "exclude": ["*skipped"],
        "unmatched": ["typo"],
        "left_out": ["other", "step skipped"],
    }
    assert result["marks"] == [{"name": "step after resume", "count": 1}]
    log = json.loads((STORED / "11ba84b/selected/pauses-node1.json").read_text())
    ((start_ns, end_ns),) = log["pauses"]
    assert result["paused_ns"] == end_ns - start_ns
    assert "field" in {block["name"] for block in result["memory"][0]["at_peak"]}


@pytest.mark.parametrize("first", ["nvtx", "kokkos"])
def test_nvtx_ranges_and_the_next_kokkos_tool_are_read(first):
    result = Result(STORED / "11ba84b" / first)
    assert result.calls == {"library:range": 3, "functor": 3, "started": 1}
    assert result.shape == {"library:range": {"functor": {}}}
    assert "unbalanced" in result.codes
    (process,) = open_run(str(STORED / "11ba84b" / first)).processes
    assert ("next_tool" in process.header.meta) == (first == "kokkos")
    assert _called_library(process).endswith("/libcount.so")


def test_each_item_of_metadata_about_a_gap_gives_its_finding():
    codes = {"subinterpreters", "unrecorded-gpu", "unrecorded-graph", "launch-only", "damaged"}
    codes |= {"not-sampled", "sampler-lockstep", "sampler-rate"}
    found = {finding["code"] for finding in Result(STORED / "11ba84b/notices")["findings"]}
    assert codes - found == set()
    assert "unrecorded-workers" in Result(STORED / "11ba84b/attached").codes


def test_llvms_remark_is_read_from_its_side_file():
    result = Result(STORED / "aa34176/totals")
    remarks = {loop["line"]: loop["remark"] for loop in result["compiled_loops"]}
    assert remarks[105] == "cannot prove it is safe to reorder floating-point operations"


def test_the_name_of_a_thread_is_read():
    stream = SpanStream(open_run(str(STORED / "6f828ea/threads")))
    assert sum(len(batch.spans.track) for batch in stream) == 1
    assert list(stream.thread_names.values()) == ["loader"]


def test_the_samplers_stacks_and_frames_are_not_labels_of_the_timeline():
    stream = SpanStream(open_run(str(STORED / "a434a32/lines")))
    assert sum(len(batch.spans.track) for batch in stream) > 0
    assert "other" not in {label.kind for label in stream.labels}
