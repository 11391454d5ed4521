"""Traces whose samples are forged, but in the loops of code that numba has really compiled."""

import functools
import importlib.util
import itertools
import json
import sys
from pathlib import Path

import numba

import kprof
from kprof.analysis.loops.control_flow import ControlFlow
from kprof.analysis.loops.instructions import disassemble
from kprof.analysis.symbols.compiled import USER, CompiledObject
from kprof.analysis.symbols.object_file import ObjectFile
from kprof.common.compiled_code import LOCATIONS_MARKER
from kprof.tracefile import layout as fmt
from support import compiled_objects
from support.forged_samples import SampledFile, own

_modules = itertools.count()


class Kernel:
    """A function of a source file, compiled with line tables for some arguments, but never run."""

    def __init__(self, path, function, *arguments):
        self.path, self.function = str(path), function
        with compiled_objects.installed() as engine:
            function.compile(tuple(map(numba.typeof, arguments)))
        self.data = engine.objects[-1].data

    @classmethod
    def from_text(cls, folder, text, *arguments):
        """Save `text` as a module, and compile the function in it that is called `kernel`."""
        name = f"kernels_{next(_modules)}"
        path = Path(folder, f"{name}.py")
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return cls(path, module.kernel, *arguments)

    @functools.cached_property
    def loops(self):
        """The instructions of each innermost loop, longest first."""
        compiled, loops = CompiledObject(self.data), []
        for symbol in ObjectFile(self.data)._functions:
            if compiled.frames_at(symbol.value)[-1].role == USER:
                code = compiled.machine_code_at(symbol.value)
                flow = ControlFlow(disassemble(code.code, code.offset))
                loops += [loop.instructions for loop in flow.loops if not loop.children]
        return sorted(loops, key=len, reverse=True)

    @property
    def vector_loops(self):
        """The loops that store a whole vector, or add or multiply one."""
        return [loop for loop in self.loops if any(map(_is_vector, loop))]

    @property
    def scalar_loops(self):
        return [loop for loop in self.loops if not any(map(_is_vector, loop))]

    @property
    def main_loop(self):
        """The loop in which a call with long arrays that do not overlap would spend its time."""
        return (self.vector_loops or self.loops)[0]

    def as_cached(self):
        """Return the object as kprof would save it if an ordinary run had cached it."""
        file, place = ObjectFile(self.data), (self.path, self.function.__code__.co_firstlineno)
        places = dict.fromkeys(map(file.name_of, file._functions), place)
        data = self.data.replace(b".debug_info", b".other_info")
        return data + LOCATIONS_MARKER + json.dumps(places).encode()

    def write(self, folder, offsets, calls=10, pid=100, data=None, samples=400, has_place=False):
        """Write a process whose samples go through `offsets` in turn.

        With `has_place`, its calls have the function's file and line, as those from Python do.
        """
        file = SampledFile(folder, pid)
        file.source(self.path, Path(self.path).read_text())
        frame, offsets = file.compiled(data or self.data), itertools.cycle(offsets)
        line = self.function.__code__.co_firstlineno
        place = {"file": self.path, "line": line} if has_place else {}
        for call in range(calls):
            with file.region(self.function.__name__, fmt.FOR, **place):
                for offset in itertools.islice(offsets, len(range(call, samples, calls))):
                    file.sample([own("<module>", 1)], [frame._replace(line=offset)])
        file.end()

    def summary(self, folder, offsets=None, **options):
        """Return the summary of such a process. By default, its main loop is `computing`."""
        self.write(folder, offsets or computing(self.main_loop), **options)
        return kprof.load(folder).summary().to_dict()


def _is_vector(instruction):
    destination = instruction.operands.partition(",")[0]
    is_store = "mmword ptr" in destination and "rsp" not in destination
    names = ("addpd", "addps", "mulpd", "mulps", "paddq", "231pd", "divpd")
    return is_store or instruction.mnemonic.endswith(names)


def _is_load(instruction):
    return " ptr " in instruction.operands.partition(",")[2]


def computing(loop):
    """Return the offsets at which samples fall in a loop that never waits for a load."""
    pairs = list(itertools.pairwise(loop))
    sums = [
        after.offset for before, after in pairs if "add" in before.mnemonic and _is_load(before)
    ]
    return [after.offset for before, after in pairs if not _is_load(before)] + (
        sums if len(sums) > 3 else []
    )


def waiting_for_memory(loop):
    """Return the offsets at which samples fall in a loop that mostly waits for its first load."""
    return [next(after.offset for before, after in itertools.pairwise(loop) if _is_load(before))]
