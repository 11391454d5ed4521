"""Forged trace files with numba's signatures and compilations."""

import itertools
import json

from kprof.common.compilations import CompilationRecord, SignatureRecord
from kprof.tracefile import layout as fmt
from support.forged import File, label
from support.helpers import MS

CONTIGUOUS, STRIDED = "array(float64, 1d, C)", "array(float64, 1d, A)"


class CompilingFile(File):
    """A file in which each function is in app.py, on a line of its own."""

    def __init__(self, folder, pid=100, *args, **options):
        super().__init__(folder, pid, *args, **options)
        self._serial_numbers = itertools.count()
        self._lines, self._numbers = {}, {}

    def label(self, name, category):
        return label(name, category, line=self._lines.setdefault(name, 10 * len(self._lines) + 1))

    def compile(self, name, *types, ms=200, numbered=True, inside=None, **fields):
        """Compile a signature for `ms`, and return its number. `inside` compiles its callees."""
        span = self.label(name, fmt.COMPILE)
        numbers = self._numbers.setdefault(name, {})
        number = numbers.setdefault(types, len(numbers))
        self.put(fmt.BEGIN, span)
        if inside:
            inside()
        self.ns += ms * MS
        signature = SignatureRecord(span.file, span.line, ", ".join(types), numbered)
        self.writer.write_meta(f"signature:{number}:{name}", json.dumps(signature._asdict()))
        defaults = {"kind": "function", "calls_recorded": True, "arguments": ["x", "y"]}
        defaults |= {"typing_ns": ms * MS // 5, "lowering_ns": ms * MS // 5}
        defaults |= {"llvm_ns": ms * MS * 3 // 5, "caller_file": "main.py", "caller_line": 7}
        record = CompilationRecord(
            name, self.ns, signature=number, types=types, **defaults | fields
        )
        key = f"compilation:{next(self._serial_numbers)}"
        self.writer.write_meta(key, json.dumps(record._asdict()))
        self.put(fmt.END, span, fmt.END_CACHED if record.cache == "hit" else 0)
        return number

    def call(self, name, number=0, ms=1, origin=fmt.BEGIN_HOOK):
        span = self.label(name, fmt.FOR)
        self.put(fmt.BEGIN, span, origin)
        self.ns += ms * MS
        self.put(fmt.END, span, min(number, fmt.MAX_SIGNATURE) << fmt.END_SIGNATURE_SHIFT)


def typical(folder):
    """Write a trace that has every finding about compilation."""
    file = CompilingFile(folder)
    file.compile("spare", "int64", eager=True, importing="shapes")
    file.compile("helper", "int64", eager=True, cache="hit", ms=5)
    file.writer.write_meta("linked:0:helper", "")
    for array, ms in ((CONTIGUOUS, 1), (STRIDED, 9), ("array(float32, 1d, C)", 2)):
        file.call("total", file.compile("total", array, "int64"), ms)
    file.call("step", file.compile("step", cache="miss", cache_reason="source-changed"))
    file.end()
