"""Resolving stacks, and reading the files that a trace holds."""

import os

import pytest

from kprof.analysis.lines.frames import library_of
from kprof.analysis.lines.resolver import Activity, StackResolver
from kprof.analysis.lines.sources import saved_sources, source_lines
from kprof.analysis.parallel.map_reduce import read_files
from kprof.analysis.summary.build import summarize
from kprof.analysis.symbols import elf, saved
from kprof.analysis.symbols.compiled import USER, CompiledObject
from kprof.report.finish import finishing
from kprof.tracefile import layout as fmt
from kprof.tracefile.read import attachments
from kprof.tracefile.read.batch import PARENT, concatenate
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from support.forged_samples import (
    SampledFile,
    native,
    object_with_lines,
    object_without_lines,
    own,
    typical,
)


def resolved(folder):
    """Return the resolver of a trace's only file, and the stack of each sample."""
    reader = Reader(open_run(folder).processes[0])
    records = concatenate(list(reader.batches()))
    samples = records[records.kind == fmt.STACK_SAMPLE]
    resolver = StackResolver(reader)
    columns = (samples.label, samples.field(fmt.FIELD_NATIVE_STACK), samples.field(PARENT))
    return resolver, [
        resolver.resolve(python, native_stack, resolver.is_compiling(path))
        for python, native_stack, path in zip(*(each.tolist() for each in columns), strict=True)
    ]


def test_imports_compilation_and_idle_workers_are_told_apart():
    typical("t")
    _, stacks = resolved("t")
    assert [stacks[index].activity for index in (0, 20, 90, 95)] == [
        *(Activity.IMPORT, Activity.WORK, Activity.IDLE, Activity.COMPILE)
    ]
    assert [(frame.function, frame.line, frame.library) for frame in stacks[20].frames] == [
        *(("<module>", 6, ""), ("solve", 3, ""), ("dgemm", 0, "OpenBLAS"))
    ]


def test_a_parallel_loop_has_one_stack_on_its_launcher_and_its_workers():
    file = SampledFile("t")
    body = file.compiled(object_without_lines("kernel"))
    pool = native("GOMP_parallel", "/usr/lib/libgomp.so.1")
    file.sample([own("main", 3)], [body, pool, body])
    file.sample([own("main", 3)], [pool, body], flags=fmt.SAMPLE_BORROWED)
    file.end()
    _, (launcher, worker) = resolved("t")
    assert launcher == worker
    assert [frame.function for frame in worker.frames] == ["main", "kernel"]


@pytest.mark.slow
def test_compiled_code_has_its_own_line_under_its_python_caller():
    data = object_with_lines()
    compiled = CompiledObject(data)
    offset, frame = next(
        (offset, frame)
        for offset in range(200)
        for frame in compiled.frames_at(offset)
        if frame.role == USER and frame.line > frame.first_line
    )
    file = SampledFile("t")
    with open(frame.file, "rb") as source:
        file.source(frame.file, source.read())
    file.sample([own("main", 3)], [file.compiled(data, offset)])
    file.end()
    hottest, caller = summarize(open_run("t"))["lines"]
    assert (hottest["source"].strip(), hottest["compiled"]) == ("return 3 * x", True)
    assert (caller["self_ns"], caller["total_ns"]) == (0, hottest["self_ns"])


def test_a_summary_can_save_the_symbols_that_it_needed(monkeypatch):
    typical("t")
    expected, symbols = summarize(open_run("t")), saved.read("t")
    os.remove(f"t/{fmt.SYMBOLS_NAME}")

    def find_symbols(path, build_id, offsets, unchanged_since_ns):
        return {offset: symbols[build_id, offset] for offset in offsets}

    monkeypatch.setattr(elf, "find_symbols", find_symbols)
    assert (summarize(open_run("t")), saved.read("t")) == (expected, {})
    summarize(open_run("t"), read=finishing(read_files))
    assert saved.read("t") == symbols


def test_attachments_are_joined_and_the_first_copy_is_kept():
    file = SampledFile("t")
    file.attach(fmt.ATTACHMENT_SOURCE, 0, "a.py", b"first\nsecond\n", part_size=4)
    file.source("a.py", "edited")
    file.attach(9, 0, "b.py", b"a type from a later release")
    file.end()
    assert saved_sources(open_run("t")) == {"a.py": ["first", "second"]}


def test_samples_are_the_same_when_they_are_read_apart_from_events():
    file = SampledFile("t")
    with file.region("a"):
        file.sample([own("main", 3)], count=500)  # enough to fill chunks of their own
    file.end()
    (process,) = open_run("t").processes
    merged, apart = (list(Reader(process, samples_apart=flag).batches()) for flag in (False, True))
    assert len(apart) > len(merged)
    assert sorted(concatenate(apart).time) == concatenate(merged).time.tolist()


def test_attachments_are_bounded(monkeypatch):
    monkeypatch.setattr(attachments, "_MAX_TOTAL_BYTES", 100)
    file = SampledFile("t")
    file.source("large.py", "x" * 100)
    file.source("small.py", "x")
    file.end()
    assert list(saved_sources(open_run("t"))) == ["small.py"]


@pytest.mark.parametrize(
    ("data", "last_lines"),
    [
        (b"# coding: latin-1\ns = '\xe9'", ["s = 'é'"]),
        ("# coding: latin-1\ns = 'é'\n".encode(), ["s = 'é'"]),
        (b"\xef\xbb\xbfa\r\nb\x0cc\rd\n", ["a", "b\x0cc", "d"]),
        (b"# coding: rot13\n\xff", ["\ufffd"]),
    ],
)
def test_source_is_decoded_and_split_as_python_does(data, last_lines):
    assert source_lines(data)[-len(last_lines) :] == last_lines


def test_a_library_is_named_for_its_package_or_standard_module():
    paths = ["/v/lib/python3.11/site-packages/sklearn/base.py", "/usr/lib/python3.12/json/tool.py"]
    paths += ["/usr/lib/python3/dist-packages/six.py", "<frozen posixpath>", "<string>"]
    assert list(map(library_of, paths)) == ["sklearn", "json", "six", "posixpath", ""]


def test_a_weight_is_read_from_either_of_its_places():
    file = SampledFile("t")
    stack = file.define(fmt.Label(fmt.STACK, 0, "", "", 0))
    file.raw_sample(stack, 7, weight_ns=5 * 10**9)
    file.raw_sample(stack, (2**31 - 1) << 32 | 8, weight_ns=None)
    file.raw_sample(stack, 4000 << 32 | 9, weight_ns=None)
    file.end()
    samples = concatenate(list(Reader(open_run("t").processes[0]).batches()))
    assert samples.field(fmt.FIELD_WEIGHT).tolist() == [5 * 10**9, 2**31 - 1, 4000]
    assert samples.field(fmt.FIELD_NATIVE_STACK).tolist() == [7, 8, 9]
