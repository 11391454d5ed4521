"""The helpers that most tests share: recording a block, and looking into its summary."""

import contextlib
import sys
from pathlib import Path

import pytest

import kprof
from kprof.core.backend import engine
from kprof.tracefile import layout, packing

MS = 10**6
#: The codes of the findings that give advice. Many depend on how fast this machine is.
ADVICE = ("imbalance", "high-overhead", "tiny-kernels", "compile-heavy", "recompiled")
ADVICE += ("implicit-copy", "repeated-copy", "launch-only")
ADVICE += ("allocation-churn", "leak", "launch-heavy", "short-of-cores")
ADVICE += ("allocating-in-loop", "slow-math", "python-loop", "not-parallel")
ADVICE += ("unused-compile", "not-vectorised", "strided", "getting-slower")
ADVICE += ("double-precision", "import-heavy", "no-line-tables", "sampler-lockstep")
ADVICE += ("library-heavy",)
REPOSITORY = Path(__file__).parents[2]
TESTS = REPOSITORY / "tests"
SUPPORT = TESTS / "support"
c_engine_only = pytest.mark.skipif(engine.NAME != "c", reason="only the C engine does this")


class Result:
    """The summary of a recording or a trace, with shortcuts to its rows, findings and tree."""

    def __init__(self, source=None):
        if source is not None:
            self.read(source)

    def read(self, source):
        self.trace = source.trace() if isinstance(source, kprof.Recording) else kprof.load(source)
        self.data = self.trace.summary().to_dict()

    def __getitem__(self, key):
        return self.data[key]

    def row(self, name, kind=None):
        (row,) = [
            row
            for row in self["rows"]
            if row["name"].split(".<locals>.")[-1] == name
            and (row["kind"] == kind if kind else row["kind"] != "compile")
        ]
        return row

    @property
    def calls(self):
        rows = (row for row in self["rows"] if row["kind"] not in ("compile", "loop"))
        return {row["name"].split(".<locals>.")[-1]: row["calls"] for row in rows}

    @property
    def codes(self):
        """The codes of the findings that are not in `ADVICE`."""
        return [finding["code"] for finding in self["findings"] if finding["code"] not in ADVICE]

    @property
    def advice(self):
        return {
            finding["code"]: finding for finding in self["findings"] if finding["code"] in ADVICE
        }

    @property
    def shape(self):
        """The call tree as nested dictionaries of names, without compilations."""

        def shape(nodes):
            kept = (node for node in nodes if node["kind"] != "compile")
            return {n["name"].split(".<locals>.")[-1]: shape(n["children"]) for n in kept}

        return shape(self["tree"])


@contextlib.contextmanager
def recorded(*args, **options):
    """Record a block. The result is filled in when the block ends."""
    result = Result()
    with kprof.record(*args, **{"auto": False, **options}) as recording:
        yield result
    result.read(recording)


def kinds(events):
    return [type(event).__name__.removesuffix("Event") for event in events]


def next_line():
    return sys._getframe(1).f_lineno + 1


def only_file(folder):
    (path,) = Path(folder).glob("*.kpt")
    return path


def published_slots(path):
    """Return the slots of a file's first chunk."""
    chunk = path.read_bytes()[layout.BLOCK :]
    count = int.from_bytes(chunk[layout.COMMIT_OFFSET :][:8], "little") & layout.COUNT_MASK
    return chunk[layout.CHUNK_HEADER_SIZE :][: count * layout.SLOT.size]


def publish_slots(path, slots):
    """Replace the slots of a file's first chunk, and update its commit word to match."""
    with path.open("r+b") as file:
        file.seek(layout.BLOCK + layout.COMMIT_OFFSET)
        file.write(packing.commit_word(packing.hash_slots(slots), len(slots) // layout.SLOT.size))
        file.seek(layout.BLOCK + layout.CHUNK_HEADER_SIZE)
        file.write(slots)


def assert_one_line_error(done, *words):
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1, done.stderr
    for word in words:
        assert word in done.stderr
