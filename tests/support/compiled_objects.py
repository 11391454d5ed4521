"""Collects what kprof registers with the sampler while numba compiles.

As a program, it runs the named kernels of line_kernels.py, with or without line tables, and prints
a hash of the machine code of each object, then each kernel's result.
"""

import contextlib
import hashlib
import io
import sys
from typing import NamedTuple
from unittest import mock

from elftools.elf.elffile import ELFFile

from kprof.analysis.symbols.compiled import CompiledObject
from kprof.integrations.numba import lines
from kprof.integrations.numba.lines import objects, sources
from kprof.integrations.patches import Patches


class Registered(NamedTuple):
    data: bytes
    address: int
    size: int
    unwind_entries: bytes


class RecordingEngine:
    """Stands in for the engine, and keeps what it is given."""

    def __init__(self):
        self.objects = []
        self.sources = []

    def add_compiled_object(self, *arguments):
        self.objects.append(Registered(*arguments))

    def save_source(self, path, text):
        self.sources.append((path.decode(), text.decode()))

    def frames(self):
        """Return the distinct lists of frames, each as a tuple, at every offset of every object."""
        stacks = set()
        for each in self.objects:
            compiled = CompiledObject(each.data)
            stacks |= {tuple(compiled.frames_at(offset)) for offset in range(each.size)}
        return stacks

    def frames_calling(self, callee):
        """Return the distinct lists of frames, each as a tuple, at the calls of `callee`."""
        stacks = set()
        for each in self.objects:
            if callee.encode() + b"\0" in each.data:
                compiled = CompiledObject(each.data)
                offsets = (at for at in range(each.size) if compiled.callee_at(at) == callee)
                stacks |= {tuple(compiled.frames_at(offset)) for offset in offsets}
        return stacks


@contextlib.contextmanager
def installed(recompile=False, earlier_objects=False):
    """Install the patches for the block, and yield a RecordingEngine.

    Without `earlier_objects`, what other tests have compiled in this process is not registered.
    """
    engine, patches = RecordingEngine(), Patches()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(objects, "engine", engine))
        stack.enter_context(mock.patch.object(sources, "engine", engine))
        if not earlier_objects:
            stack.enter_context(mock.patch.object(objects, "_earlier_objects", return_value=[]))
        stack.callback(patches.undo)
        lines.install(patches, recompile)
        yield engine


def code_sections(data):
    """Return the contents of each section of an object that has code."""
    sections = ELFFile(io.BytesIO(data)).iter_sections()
    return [each.data() for each in sections if each["sh_flags"] & 4 and each["sh_size"]]


def print_machine_code(with_lines, names):
    from numba.core.codegen import CPUCodeLibrary

    numba_hook = CPUCodeLibrary._object_compiled_hook

    def print_hashes(module, data):
        assert (b".debug_line" in data) <= (with_lines or "debug" in names)
        print("code", *(hashlib.sha256(code).hexdigest() for code in code_sections(data)))
        numba_hook(module, data)

    CPUCodeLibrary._object_compiled_hook = staticmethod(print_hashes)
    with installed() if with_lines else contextlib.nullcontext():
        from support.line_kernels import KERNELS

        for name in names:
            print(name, KERNELS[name]())


if __name__ == "__main__":
    print_machine_code(sys.argv[1] == "lines", sys.argv[2:])
