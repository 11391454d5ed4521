"""Running the programs of sampler_programs.py, and reading their samples without the analysis."""

import functools
import itertools
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from kprof.core.backend import engine
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import PARENT
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import open_run
from support.helpers import SUPPORT

PROGRAMS = SUPPORT / "sampler_programs.py"
_trace_numbers = itertools.count()


class Sample(NamedTuple):
    """One STACK_SAMPLE record. Its stacks and spans are innermost first."""

    process: object  # the path of its process's file
    flags: int
    weight_ns: int
    frames: tuple[tuple[str, int], ...]  # each Python function's name, and its line
    libraries: tuple[str, ...]  # the file name of each native frame's library
    spans: tuple[str, ...]

    @property
    def is_waiting(self):
        return bool(self.flags & fmt.SAMPLE_WAITING)

    @property
    def functions(self):
        return [name.rpartition(".")[2] for name, _ in self.frames]


class Sampled(NamedTuple):
    """What a trace holds, over all of its processes."""

    samples: list[Sample]
    metadata: dict[str, str]

    def running(self, function):
        """Return the samples of CPU time that have this function on their stack."""
        return [one for one in self.samples if function in one.functions and not one.is_waiting]


def _chain(labels, number):
    """Yield the labels of a STACK's frames or a PATH's spans, innermost first."""
    while number > 0 and labels[number].last_label:
        yield labels[labels[number].last_label]
        number = labels[number].parent


def _raw_records(reader):
    """Yield each sample's flags, weight, Python stack, native stack and path, as numbers."""
    for batch in reader.batches():
        found = batch[batch.kind == fmt.STACK_SAMPLE]
        weight, native, path = map(found.field, (fmt.FIELD_WEIGHT, fmt.FIELD_NATIVE_STACK, PARENT))
        columns = (found.flags, weight, found.label, native, path)
        yield from zip(*(column.tolist() for column in columns), strict=True)


def _samples_of(process, reader):
    """Return one process's samples. Each distinct stack is looked up once."""
    records = list(_raw_records(reader))
    labels = reader.labels

    @functools.cache
    def frames(stack):
        return tuple((labels[frame.parent].name, frame.line) for frame in _chain(labels, stack))

    @functools.cache
    def libraries(stack):
        modules = (frame.parent for frame in _chain(labels, stack))
        return tuple(os.path.basename(labels[module].file) if module else "" for module in modules)

    @functools.cache
    def spans(path):
        return tuple(span.name for span in _chain(labels, path))

    return [
        Sample(process.path, flags, weight_ns, frames(python), libraries(native), spans(path))
        for flags, weight_ns, python, native, path in records
    ]


def read_samples(trace):
    """Return the samples and metadata of the trace in this folder."""
    sampled = Sampled([], {})
    for process in open_run(trace).processes:
        reader = Reader(process)
        sampled.samples.extend(_samples_of(process, reader))
        sampled.metadata.update(reader.metadata)
    return sampled


def sample_program(name, until, *, rate=250, status=0, arguments=()):
    """Run a program of sampler_programs.py, for longer each time, until `until(sampled)` is true.

    Every run must end with `status`, and print nothing. Warnings are errors. Returns the last run's
    `Sampled`.
    """
    for scale in (1, 2, 4, 8, 16):
        trace = f"trace{next(_trace_numbers)}"
        command = [sys.executable, "-W", "error", "-W", "always::DeprecationWarning", PROGRAMS]
        command += [name, trace, str(rate), str(scale), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stdout, done.stderr) == (status, "", ""), done
        sampled = read_samples(trace)
        if until(sampled):
            return sampled
    raise AssertionError(f"{name} never gave the expected samples: {sampled.samples[-5:]}")


def line_of(marker):
    """Return the number of the line of sampler_programs.py that ends with `# marker`."""
    lines = PROGRAMS.read_text().splitlines()
    (number,) = [number for number, text in enumerate(lines, 1) if text.endswith(f"# {marker}")]
    return number


needs_sampler = pytest.mark.skipif(
    engine.NAME != "c" or not hasattr(engine, "start_sampler"), reason="needs the line sampler"
)
