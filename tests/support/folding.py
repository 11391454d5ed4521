"""Writing one program both folded and whole, and comparing the two."""

import random

from kprof.tracefile import layout as fmt
from kprof.tracefile.read.folded import folding_of
from kprof.tracefile.read.run import open_run
from support import forged
from support.forged_compilations import CONTIGUOUS, STRIDED, CompilingFile
from support.forged_samples import TYPICAL_SOURCE, SampledFile, blas, own

# The options of a forged file, for each way of folding it.
TOTALS_ONLY = {"flags": fmt.FILE_TOTALS_ONLY}
SIZE_LIMIT = {"max_size": 256 << 10}
CALLS_TO_FILL = SIZE_LIMIT["max_size"] // (2 * fmt.SLOT.size)


class BusyFile(SampledFile, CompilingFile):
    """A forged file that can have every kind of record."""


class BusyProgram(forged.RandomProgram):
    """Adds to the actions of `forged.varied`: samples, signatures, renames, counters and more."""

    def __init__(self, file, seed):
        super().__init__(file, random.Random(seed))
        self.section_starts = {}
        self.signatures = []
        self.live_addresses = set()
        file.source("app.py", TYPICAL_SOURCE)

    def actions(self):
        more = [self.stack_samples, self.call, self.rename, self.switch_section, self.unwind]
        return super().actions() + more

    def random_ns(self):
        return super().random_ns() + 1  # so that no compilation ends just as a section does

    def stack_samples(self):
        python = [own("<module>", 6), own("solve", self.pick.randint(3, 5), first_line=2)]
        native = self.pick.choice([[], [blas("dgemm_")]])
        flags = self.pick.choice([0, fmt.SAMPLE_MAIN_THREAD, fmt.SAMPLE_WAITING])
        self.file.sample(python, native, 2, flags, self.open_labels)

    def call(self):
        if len(self.signatures) < 2:
            array = (CONTIGUOUS, STRIDED)[len(self.signatures)]
            self.signatures.append(self.file.compile("total", array))
        self.file.call("total", self.pick.choice(self.signatures), self.pick.randint(1, 9))

    def rename(self):
        fields = {fmt.FIELD_ADDRESS: self.pick.randint(1, 3)}
        self.file.put(fmt.RENAME, self.random_block(), 0, fields)

    def leak(self):
        if self.address < 500:  # each live block takes space in the totals
            super().leak()

    def switch_section(self):
        number = self.pick.randint(2, 3)
        name, fields = forged.label(f"long {number}", fmt.SECTION), {fmt.FIELD_SECTION: number}
        if number in self.section_starts:
            fields[fmt.FIELD_STARTED] = self.section_starts.pop(number)
            self.file.put(fmt.SECTION_STOP, name, 0, fields)
        else:
            self.section_starts[number] = self.file.ns
            self.file.put(fmt.SECTION_START, name, 0, fields)

    def switch_block(self):
        """Allocate or free a block. Unlike `allocate_or_free`, this never misses a deallocation."""
        address = self.pick.randint(4, 7)
        self.live_addresses ^= {address}
        kind = fmt.ALLOCATE if address in self.live_addresses else fmt.DEALLOCATE
        fields = {fmt.FIELD_ADDRESS: address, fmt.FIELD_BYTES: 10**address}
        self.file.put(kind, forged.label("block", fmt.MEMORY, file="Host"), 0, fields)

    def unwind(self):
        while self.open_labels:
            self.end()

    def filler(self, calls):
        """Write many spans that add few entries to the totals."""
        for _ in range(calls):
            self.file.span(forged.label("filler"), 1000)


def write_busy(folder, seed, pid=100, steps=100, filler=0, **options):
    """Write a process that takes random steps, calls "filler" many times, and takes some more."""
    program = BusyProgram(BusyFile(folder, pid, start_ns=pid * 1000, **options), seed)
    program.run(steps)
    program.filler(filler)
    program.run(steps)
    return program.file.end(program.pick.choice([fmt.EXITED, fmt.RUNNING]))


def released_spans(trace):
    """Return how many spans a trace's only file has in its totals, and no longer as records."""
    (process,) = open_run(str(trace)).processes
    return folding_of(process).spans


def comparable(summary):
    """Return a summary's data without what only a folded trace has."""
    data = summary if isinstance(summary, dict) else summary.to_dict()
    rows = [row | {"history": None, "slowest_calls": None} for row in data["rows"]]
    findings = [each for each in data["findings"] if each["code"] != "getting-slower"]
    return data | {"rows": rows, "findings": findings, "folded_spans": 0, "folding": None}


def differences(left, right, path=""):
    """Yield the path and both values of each difference between two JSON documents."""
    if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
        for key in left:
            yield from differences(left[key], right[key], f"{path}.{key}")
    elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        for index, pair in enumerate(zip(left, right, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif left != right:
        yield path, left, right


def assert_same_summary(folded, whole):
    found = list(differences(comparable(folded), comparable(whole)))
    assert not found, found[:5]
