"""Traces of many processes, written directly: plain ones, and random ones with every record."""

import json
import os
import random
from pathlib import Path
from unittest import mock

from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.packing import pack_slot
from kprof.tracefile.writer import FileWriter, Record

MS = 10**6
CUDA = 2 << 24


class File:
    """One process's file, with a clock of its own. All share an origin."""

    def __init__(self, folder, pid, start_ns=0, worker=False, **meta):
        os.makedirs(folder, exist_ok=True)
        self.ns, self.ids, self.thread = start_ns, {}, 1
        costs = dict.fromkeys([*fmt.ORIGINS, "array"], 50)
        meta = {"host": "node", "clock_domain": "one", "span_ns": costs, "memory": True} | meta
        prefix, flags = os.fsencode(f"{folder}/node"), fmt.FILE_WORKER * worker
        self.writer = FileWriter(prefix, json.dumps(meta).encode(), 1 << 30, flags, lambda: self.ns)
        with mock.patch("os.getpid", lambda: pid):
            self.writer.create()
        self.path = Path(os.fsdecode(self.writer._path))

    def id(self, label):
        return self.ids.setdefault(label, len(self.ids) + 1)

    def put(self, kind, label, flags=0, fields=(), mentioned=()):
        mentioned = tuple((self.id(one), one) for one in mentioned)
        fields, context = tuple(dict(fields).items()), self.thread << 32 | self.thread
        record = Record(kind, flags, self.id(label), label, self.ns, context, 0, fields, mentioned)
        self.writer.write(record)

    def span(self, label, ns, fields=(), mentioned=()):
        self.put(fmt.BEGIN, label, 0, fields, mentioned)
        self.ns += ns
        self.put(fmt.END, label)

    def loop(self, launcher, body, busy_ns):
        """A launch whose workers each run `body` for so long."""
        path, began = Label(fmt.PATH, 0, "", "", self.id(launcher)), self.ns
        self.put(fmt.BEGIN, launcher, mentioned=[path, body])
        self.writer._reserve(1024, self.ns)  # a context lasts only as long as its chunk
        for thread in range(10, 10 + len(busy_ns)):
            self._enter(thread, path)
            self.put(fmt.BEGIN, body, fmt.BEGIN_NATIVE)
        for thread, ns in enumerate(sorted(busy_ns), 10):
            self._enter(thread, path)
            self.ns = began + ns
            self.put(fmt.END, body)
        self.thread, self.ns = 1, self.ns + MS
        self.put(fmt.END, launcher)

    def _enter(self, thread, path):
        self.thread, self.writer._context = thread, thread << 32 | thread
        self.writer._put(pack_slot(fmt.CONTEXT, 0, 1, self.id(path), self.writer._context))

    def end(self, ending=fmt.EXITED):
        self.writer.set_ending(ending)
        self.writer.close()
        return self.path


def label(name, category=fmt.REGION, dev_id=0, file="app.py", line=1):
    return Label(category, dev_id, name, file, line)


def plain(folder, processes=3, calls=2, first_pid=100, start_ns=0):
    """Each process calls "step" so often, for 1 ms. Return the files."""
    files = [File(folder, first_pid + n, start_ns, rank=n) for n in range(processes)]
    for file in files:
        for _ in range(calls):
            file.span(label("step"), MS)
    return [file.end() for file in files]


def varied(folder, seed, processes, steps=25):
    """Names come in a different order in each process, and small choices make many ties."""
    pick = random.Random(seed)
    for number in range(processes):
        start_ns, worker = pick.randrange(20) * MS, pick.random() < 0.3
        file = File(folder, 100 + number, start_ns, worker, rank=number % 3)
        file.writer.write_meta(fmt.KOKKOS_FENCING, "0")
        file.writer.write_meta(f"{fmt.METADATA_NOTE}who", str(number))
        _Actor(file, pick).act(steps)
        file.end(pick.choice([fmt.EXITED] * 5 + [fmt.RUNNING]))


class _Actor:
    def __init__(self, file, pick):
        self.file, self.pick, self.open, self.address = file, pick, [], 0

    def act(self, steps):
        verbs = [self.begin, self.begin, self.end, self.end, self.instant, self.section, self.loop]
        verbs += [self.block, self.pile, self.launch, self.copy, self.sample, self.thread]
        self.file.span(label("a"), MS)
        self.file.span(label("a"), MS)
        self.file.span(label("axpy", fmt.FOR), MS, {fmt.FIELD_BYTES: 8, fmt.FIELD_FLOPS: 2})
        for verb in self.pick.choices(verbs, k=steps):
            self.file.ns += self.time()
            verb()

    def time(self):
        return self.pick.choice([0, 1, 1, 2, 30]) * MS

    def label(self, category, dev_id=0, file="app.py"):
        return label(self.pick.choice("abc"), category, dev_id, file, self.pick.randint(1, 3))

    def begin(self):
        self.open.append(self.label(self.pick.choice([fmt.REGION] * 3 + [fmt.FOR, fmt.COMPILE])))
        declared = (
            {fmt.FIELD_BYTES: 1 << 61, fmt.FIELD_FLOPS: 7} if self.pick.random() < 0.6 else {}
        )
        self.file.put(fmt.BEGIN, self.open[-1], self.pick.randrange(2), declared)

    def end(self):
        if self.open:
            flags = self.pick.choice([0, 0, fmt.END_FORCED, fmt.END_CACHED])
            self.file.put(fmt.END, self.open.pop(), flags)

    def instant(self):
        kind = self.pick.choice([fmt.MARK, fmt.MARK, fmt.STRAY_POP, fmt.PAUSE, fmt.RESUME])
        self.file.put(kind, self.label(fmt.INSTANT))

    def section(self):
        name, fields = self.label(fmt.SECTION), {fmt.FIELD_SECTION: 1}
        self.file.put(fmt.SECTION_START, name, 0, fields)
        fields[fmt.FIELD_STARTED] = self.file.ns
        self.file.ns += self.time()
        self.file.put(fmt.SECTION_STOP, name, 0, fields)

    def loop(self):
        name, began = self.label(fmt.LOOP), self.file.ns
        if not self.open:
            self.file.loop(self.label(fmt.FOR), self.label(fmt.REGION), [MS, self.time()])
        self.file.put(
            fmt.LOOP_END, name, 0, {fmt.FIELD_STARTED: began, fmt.FIELD_IDLE: self.time()}
        )
        self.file.put(fmt.LOOP_WORKER, name, 0, {fmt.FIELD_THREAD: 10, fmt.FIELD_BUSY: MS})

    def block(self):
        name = self.label(fmt.MEMORY, file=self.pick.choice(["Host", "Cuda"]))
        fields = {fmt.FIELD_ADDRESS: self.pick.randint(1, 3), fmt.FIELD_BYTES: 1000}
        self.file.put(self.pick.choice([fmt.ALLOCATE] * 2 + [fmt.DEALLOCATE]), name, 12, fields)

    def pile(self):
        name = self.label(fmt.MEMORY, file="Host")
        for _ in range(10):
            self.address += 16
            self.file.ns += 300 * MS
            fields = {fmt.FIELD_ADDRESS: self.address, fmt.FIELD_BYTES: 10**6}
            self.file.put(fmt.ALLOCATE, name, 0, fields)

    def launch(self):
        name, began = self.label(fmt.FOR, CUDA), self.file.ns
        self.file.span(label("native", fmt.FOR, CUDA, "", 0), MS)
        shape = fmt.pack_shape([self.pick.randint(1, 2)])
        self.file.span(name, MS, {fmt.FIELD_GRID: shape, fmt.FIELD_BLOCK: shape})
        self.file.put(fmt.DEVICE_TIME, name, 0, {fmt.FIELD_STARTED: began, fmt.FIELD_BUSY: 500})

    def copy(self):
        sides = [self.label(fmt.MEMORY, file=self.pick.choice(["Host", "Cuda"])) for _ in "12"]
        fields = dict(zip([fmt.FIELD_DST, fmt.FIELD_SRC], map(self.file.id, sides), strict=True))
        fields |= {fmt.FIELD_IMPLICIT: 1} if self.pick.random() < 0.3 else {}
        self.file.span(self.label(fmt.COPY, CUDA), MS, fields | {fmt.FIELD_BYTES: 8}, sides)

    def sample(self):
        frames = [label("1 library thread", fmt.FRAME)]
        number = self.pick.randint(2, 3)
        frames.append(label(f"{number} own caller{number}", fmt.FRAME, 1))
        frames.append(label(f"{number + 2} own leaf", fmt.FRAME, number))
        for _ in range(2):
            self.file.put(fmt.SAMPLE, frames[-1], mentioned=frames)
            self.file.ns += 2 * MS

    def thread(self):
        self.file.thread = 2
        self.file.span(self.label(fmt.REGION), self.time())
        self.file.thread = 1
