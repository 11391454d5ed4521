"""Forged traces that have the line sampler's samples.

    file = SampledFile(folder)
    file.source("app.py", "import numpy\\nx = a @ b\\n")
    with file.region("solve"):
        file.sample([own("<module>", 2)], [blas("dgemm_")], count=30)
    file.end()

`typical` writes a whole trace that has a little of everything.
"""

import contextlib
import functools
import struct
import zlib

from kprof.analysis.symbols import saved
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.packing import pack_slot, pack_texts
from support.forged import MS, File, label

SAMPLE_NS = 4 * MS
SITE_PACKAGES = "/venv/lib/python3.11/site-packages"
_THREAD_ID = 4321  # a sample has the operating system's id for its thread


def own(function, line, file="app.py", first_line=1):
    """Return a Python frame in the program's own code."""
    return Label(fmt.FUNCTION, fmt.FUNCTION_OWN, function, file, first_line), line


def library(function, file, line=10):
    """Return a Python frame in an installed package. `file` is like "sklearn/base.py"."""
    return Label(fmt.FUNCTION, 0, function, f"{SITE_PACKAGES}/{file}", 1), line


def importing():
    """Return a frame of Python's import system."""
    file = "<frozen importlib._bootstrap>"
    return Label(fmt.FUNCTION, fmt.FUNCTION_IMPORTS, "_find_and_load", file, 1), 10


def native(symbol, path):
    """Return a native frame in the library at `path`. Its symbol is saved in the trace."""
    return symbol, path


def blas(symbol):
    return native(symbol, "/usr/lib/libopenblas.so.0")


#: The native stack of an OpenMP worker that is spinning.
IDLE_WORKER = [
    native("start_thread", "/usr/lib/libc.so.6"),
    native("gomp_thread_start", "/usr/lib/libgomp.so.1"),
]


def object_without_lines(function):
    """Return an ELF object such as numba caches, whose one function covers the offsets 0 to 63."""
    symbol = f"_ZN8__main__{len(function)}{function}B2v1Ed".encode()
    names = b"\0.text\0.symtab\0.strtab\0" + symbol + b"\0"
    symbols = bytes(24) + struct.pack("<IBBHQQ", 23, 0x12, 0, 1, 0, 64)
    code_at, symbols_at, names_at = 64, 128, 128 + len(symbols)
    sections = [  # name, type, flags, address, offset, size, link, info, alignment, entry size
        (0,) * 10,
        (1, 1, 6, 0, code_at, 64, 0, 0, 16, 0),
        (7, 2, 0, 0, symbols_at, len(symbols), 3, 1, 8, 24),
        (15, 3, 0, 0, names_at, len(names), 0, 0, 1, 0),
    ]
    fields = (1, 62, 1, 0, 0, names_at + len(names), 0, 64, 0, 0, 64, len(sections), 3)
    header = b"\x7fELF\2\1\1".ljust(16, b"\0") + struct.pack("<HHIQQQIHHHHHH", *fields)
    table = b"".join(struct.pack("<IIQQQQIIQQ", *section) for section in sections)
    return header + b"\x90" * 64 + symbols + names + table


@functools.cache
def object_with_lines():
    """Return the ELF object of a small function, `triple`, that numba compiles with line tables."""
    import numba

    from support import compiled_objects

    def triple(x):
        return 3 * x

    with compiled_objects.installed() as engine:
        numba.njit("float64(float64)")(triple)
    return next(each.data for each in engine.objects if b"triple" in each.data)


class SampledFile(File):
    """One process's trace file, to which samples can be added. Stacks are outermost first."""

    def __init__(self, folder, pid=100, start_ns=0, worker=False, **meta):
        super().__init__(folder, pid, start_ns, worker, **{"lines": True, "engine": "c"} | meta)
        self._folder = str(folder)
        self._open = []  # the labels of the open spans
        self._symbols = {}
        self._object_count = 0

    @contextlib.contextmanager
    def region(self, name, category=fmt.REGION, **place):
        """Write a span around the samples of the block. `place` can have its file and line."""
        span = label(name, category, **place)
        self.put(fmt.BEGIN, span)
        self._open.append(span)
        yield
        self.put(fmt.END, self._open.pop())

    def source(self, path, text):
        """Save a source file, given as a string or as bytes."""
        data = text.encode() if isinstance(text, str) else text
        self.attach(fmt.ATTACHMENT_SOURCE, 0, path, data)

    def compiled(self, data, offset=0):
        """Save a compiled object, and return the native frame at `offset` in its code."""
        self._object_count += 1
        module = self.define(Label(fmt.MODULE, 0, "", "", self._object_count))
        self.attach(fmt.ATTACHMENT_OBJECT, module, "", data)
        return Label(fmt.NATIVE_FRAME, module, "", "", offset)

    def attach(self, file_type, label_id, name, data, part_size=60000):
        for offset in range(0, len(data), part_size):
            texts = name.encode(), data[offset : offset + part_size]
            record = pack_texts(fmt.ATTACHMENT, file_type, label_id, offset, *texts)
            self.writer._put_definition(record, self.ns)

    def sample(self, python=(), native=(), count=1, flags=0, spans=None, weight_ns=SAMPLE_NS):
        """Write `count` samples, and advance the time by their weight.

        They are under the labels `spans`, which by default are those of the open `region` blocks.
        """
        stack = self.chain(fmt.STACK, map(self._python_frame, python))
        stack = stack or self.define(Label(fmt.STACK, 0, "", "", 0))
        native_stack = self.chain(fmt.STACK, map(self._native_frame, native))
        path = self.chain(fmt.PATH, self._open if spans is None else spans)
        for _ in range(count):
            self.ns += weight_ns // 2
            self.raw_sample(stack, native_stack, path, flags, weight_ns)
            self.ns += weight_ns - weight_ns // 2

    def wait(self, python, ns):
        """Write that a thread was off the CPU for `ns`."""
        self.sample(python, flags=fmt.SAMPLE_WAITING, weight_ns=ns)

    def raw_sample(self, stack, native_stack=0, path=0, flags=0, weight_ns=SAMPLE_NS):
        """Write a sample, given the ids of its labels, which need not make sense."""
        fields = {fmt.FIELD_WEIGHT: weight_ns, fmt.FIELD_NATIVE_STACK: native_stack}
        if weight_ns is None:
            del fields[fmt.FIELD_WEIGHT]
        data = pack_slot(fmt.CONTEXT, 0, 1, path, _THREAD_ID << 32)
        data += pack_slot(fmt.STACK_SAMPLE, flags, 1 + len(fields), stack, self.ns)
        data += b"".join(pack_slot(fmt.FIELD, 0, 0, *field) for field in fields.items())
        self.writer._put_definition(data, self.ns)
        self.writer._context = 0  # so that the next event writes its own

    def define(self, new):
        """Write a label's definition, if that is not done yet, and return its id."""
        label_id = self.id(new)
        if label_id not in self.writer._defined_labels:
            self.writer._defined_labels.add(label_id)
            value, texts = new.dev_id | new.line << 32, (new.name.encode(), new.file.encode())
            record = pack_texts(fmt.LABEL, new.category, label_id, value, *texts)
            self.writer._put_definition(record, self.ns)
        return label_id

    def chain(self, category, labels):
        """Return the id of the STACK or PATH that links `labels`, or 0 if there are none."""
        link = 0
        for each in labels:
            link = self.define(Label(category, link, "", "", self.define(each)))
        return link

    def end(self, ending=fmt.EXITED):
        saved.add(self._folder, self._symbols)
        return super().end(ending)

    def _python_frame(self, frame):
        function, line = frame
        return Label(fmt.PYTHON_FRAME, self.define(function), "", "", line)

    def _native_frame(self, frame):
        if isinstance(frame, Label):
            return frame
        symbol, path = frame
        build_id, offset = f"{zlib.crc32(path.encode()):08x}", zlib.crc32(symbol.encode())
        self._symbols[build_id, offset] = symbol
        module = self.define(Label(fmt.MODULE, 0, build_id, path, 0))
        return Label(fmt.NATIVE_FRAME, module, "", "", offset)


TYPICAL_SOURCE = """\
import numpy as np
def solve(a):
    b = a @ a
    total = sum(x * x for x in b.flat)
    return cached(total)
solve(data)
KMeans().fit(data)
time.sleep(0.2)
"""


def typical(folder, pid=100, **meta):
    """Write a process that ran TYPICAL_SOURCE as app.py, and return the path of its file.

    Its 125 CPU samples are: 50 in dgemm on line 3, 20 on line 4, 15 in `cached`, which has no line
    tables, 5 in KMeans.fit on line 7, 20 in an import, 10 in a compilation and 5 of an idle worker.
    Line 8 waits for 200 ms.
    """
    file = SampledFile(folder, pid, **meta)
    file.source("app.py", TYPICAL_SOURCE)
    file.sample([own("<module>", 1), importing()], count=20)

    def in_solve(line):
        return [own("<module>", 6), own("solve", line, first_line=2)]

    with file.region("solve"):
        file.sample(in_solve(3), [blas("dgemm_"), blas("dgemm_kernel_HASWELL")], count=50)
        file.sample(in_solve(4), count=20)
        file.sample(in_solve(4), IDLE_WORKER, count=5, flags=fmt.SAMPLE_BORROWED)
        with file.region("cached", fmt.COMPILE):
            file.sample(in_solve(5), count=10)
        with file.region("cached", fmt.FOR):
            file.sample(in_solve(5), [file.compiled(object_without_lines("cached"))], count=15)
    wrapper = library("_fit_context.<locals>.wrapper", "sklearn/base.py")
    fit = library("KMeans.fit", "sklearn/cluster/_kmeans.py")
    file.sample([own("<module>", 7), wrapper, fit], count=5)
    file.wait([own("<module>", 8)], 200 * MS)
    return file.end()


def with_a_finding(folder):
    """Write a process whose line 3 gets a `slow-math` finding. Its source has two markers."""
    file = SampledFile(folder)
    code = "import numpy as np\n# marker_cold\ny = marker_line**3\nz = np.dot(first, second)\n"
    file.source("app.py", code)
    umath = f"{SITE_PACKAGES}/numpy/_core/_multiarray_umath.cpython-311-x86_64-linux-gnu.so"
    file.sample([own("<module>", 3)], [native("DOUBLE_power", umath)], count=250)
    file.sample([own("<module>", 4)], [blas("dgemm_")], count=50)
    file.sample([own("<module>", 1)])
    return file.end()


def tangled(folder):
    """Write 7 samples whose labels form cycles, are missing, or are of the wrong category."""
    file = SampledFile(folder)
    frame = file.define(file._python_frame(own("main", 2)))
    file.source("app.py", b"# coding: unknown\nx = '\xff'\n")
    missing, region = 4000, file.define(label("a"))

    def link(category, parent, item):
        return file.define(Label(category, parent, "", "", item))

    def next_id():
        return len(file._label_ids) + 1

    stack = link(fmt.STACK, 0, frame)
    file.raw_sample(link(fmt.STACK, next_id(), frame))  # its own caller
    cycle = link(fmt.STACK, link(fmt.STACK, next_id() + 1, frame), frame)
    file.raw_sample(cycle, cycle, link(fmt.PATH, next_id(), region))
    file.raw_sample(link(fmt.STACK, missing, frame), missing, missing)
    file.raw_sample(stack, link(fmt.STACK, 0, link(fmt.NATIVE_FRAME, missing, 5)), region)
    file.raw_sample(stack, link(fmt.STACK, 0, file.define(file.compiled(b"not an object"))))
    file.raw_sample(link(fmt.STACK, region, link(fmt.PYTHON_FRAME, region, 1)), 2**63 - 1)
    file.raw_sample(region, frame)
    for weight_ns in (0, 2**62, 2**64 - 1):  # these do not count
        file.raw_sample(stack, weight_ns=weight_ns)
    return file.end()


def compact(folder):
    """Write stacks in the short forms that the sampler uses: SOURCE_FILE labels, STACKS records.

    There is one sample at each depth of a recursion in app.py, whose lines are 1 to 12.
    """
    file = SampledFile(folder)
    path = file.define(Label(fmt.SOURCE_FILE, 0, "", "app.py", 0))
    flags = path << fmt.FUNCTION_FILE_SHIFT | fmt.FUNCTION_OWN
    function = Label(fmt.FUNCTION, flags, "descend", "", 1)
    frames = [file.define(file._python_frame((function, line))) for line in range(1, 13)]
    caller, first = file.define(Label(fmt.STACK, 0, "", "", frames[0])), 70_000
    ids = b"".join(frame.to_bytes(fmt.FRAME_ID_BYTES, "little") for frame in frames[2:])
    record = pack_slot(fmt.STACKS, 0, 3, first, caller | frames[1] << 32)
    record += bytes([fmt.TEXT]) + ids[:15] + bytes([fmt.TEXT]) + ids[15:]
    file.writer._put_definition(record, file.ns)
    for stack in [caller, *range(first, first + 11)]:
        file.ns += SAMPLE_NS
        file.raw_sample(stack)
    return file.end()
