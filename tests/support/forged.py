"""Traces that are written directly, with made-up times and any number of processes.

`plain` writes a simple one, and `varied` a random one that has every kind of record.
"""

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
CUDA = 2 << 24  # a `dev_id` in the space "Cuda"
_FIRST_WORKER_THREAD = 10


class File:
    """One process's trace file. `meta` is added to the JSON of its header.

    Records get the time `ns` and the thread `thread`, which a test sets as it likes. All files
    claim to share one clock.
    """

    def __init__(self, folder, pid, start_ns=0, worker=False, max_size=1 << 30, flags=0, **meta):
        os.makedirs(folder, exist_ok=True)
        self.ns = start_ns
        self.thread = 1
        self._label_ids = {}
        costs = dict.fromkeys([*fmt.ORIGINS, "array"], 50)
        meta = {"host": "node", "clock_domain": "one", "span_ns": costs, "memory": True} | meta
        prefix = os.fsencode(f"{folder}/node")
        flags |= fmt.FILE_WORKER if worker else 0
        meta_json = json.dumps(meta).encode()
        self.writer = FileWriter(prefix, meta_json, max_size, flags, lambda: self.ns)
        with mock.patch("os.getpid", lambda: pid):
            self.writer.create()
        self.path = Path(os.fsdecode(self.writer._path))

    def id(self, label):
        """Return the id of a label in this file."""
        return self._label_ids.setdefault(label, len(self._label_ids) + 1)

    def put(self, kind, label, flags=0, fields=(), mentioned=()):
        """Write a record. `fields` maps tags to values. `mentioned` has other labels to define."""
        mentioned = tuple((self.id(other), other) for other in mentioned)
        fields = tuple(dict(fields).items())
        context = self.thread << 32 | self.thread
        record = Record(kind, flags, self.id(label), label, self.ns, context, 0, fields, mentioned)
        self.writer.write(record)

    def span(self, label, ns, fields=(), mentioned=()):
        """Write a span that lasts `ns`, whose begin has the `fields`."""
        self.put(fmt.BEGIN, label, 0, fields, mentioned)
        self.ns += ns
        self.put(fmt.END, label)

    def loop(self, launching, body, busy_ns):
        """Write a span `launching`, in which a worker runs `body` for each time in `busy_ns`."""
        path = Label(fmt.PATH, 0, "", "", self.id(launching))
        start_ns = self.ns
        self.put(fmt.BEGIN, launching, mentioned=[path, body])
        self.writer._reserve(1024, self.ns)  # a context lasts only as long as its chunk
        workers = list(enumerate(sorted(busy_ns), _FIRST_WORKER_THREAD))
        for thread, _ in workers:
            self._switch_to_worker(thread, path)
            self.put(fmt.BEGIN, body, fmt.BEGIN_NATIVE)
        for thread, ns in workers:
            self._switch_to_worker(thread, path)
            self.ns = start_ns + ns
            self.put(fmt.END, body)
        self.thread = 1
        self.ns += MS
        self.put(fmt.END, launching)

    def _switch_to_worker(self, thread, path):
        """Write a context that has a parent path, which the Python writer never does itself."""
        self.thread = thread
        self.writer._context = thread << 32 | thread
        self.writer._put(pack_slot(fmt.CONTEXT, 0, 1, self.id(path), self.writer._context))

    def end(self, ending=fmt.EXITED):
        """Close the file, and return its path."""
        self.writer.set_ending(ending)
        self.writer.close()
        return self.path


def label(name, category=fmt.REGION, dev_id=0, file="app.py", line=1):
    return Label(category, dev_id, name, file, line)


def plain(folder, processes=3, calls=2, first_pid=100, start_ns=0):
    """Write ranks that each call "step" `calls` times, for 1 ms. Return the paths of the files."""
    files = [File(folder, first_pid + rank, start_ns, rank=rank) for rank in range(processes)]
    for file in files:
        for _ in range(calls):
            file.span(label("step"), MS)
    return [file.end() for file in files]


def varied(folder, seed, processes, steps=25):
    """Write processes that each take `steps` random actions.

    Names first occur in a different order in each process, and there are so few values to choose
    from that ties are common.
    """
    pick = random.Random(seed)
    for number in range(processes):
        start_ns = pick.randrange(20) * MS
        worker = pick.random() < 0.3
        file = File(folder, 100 + number, start_ns, worker, rank=number % 3)
        file.writer.write_meta(fmt.KOKKOS_FENCING, "0")
        file.writer.write_meta(f"{fmt.METADATA_KEY_PREFIX}who", str(number))
        RandomProgram(file, pick).run(steps)
        file.end(pick.choice([fmt.EXITED] * 5 + [fmt.RUNNING]))


class RandomProgram:
    """Writes random records to `file`. Each method after `random_label` is one action."""

    def __init__(self, file, pick):
        self.file, self.pick = file, pick
        self.open_labels = []
        self.address = 0

    def run(self, steps):
        # Every process has these, so that a filter or a rate always has something to work on.
        self.file.span(label("a"), MS)
        self.file.span(label("a"), MS)
        self.file.span(label("axpy", fmt.FOR), MS, {fmt.FIELD_BYTES: 8, fmt.FIELD_FLOPS: 2})
        for action in self.pick.choices(self.actions(), k=steps):
            self.file.ns += self.random_ns()
            action()

    def actions(self):
        actions = [self.begin, self.begin, self.end, self.end, self.instant, self.section]
        actions += [self.loop, self.allocate_or_free, self.leak, self.launch, self.copy]
        return [*actions, self.sample, self.span_on_another_thread]

    def random_ns(self):
        return self.pick.choice([0, 1, 1, 2, 30]) * MS

    def random_block(self):
        return self.random_label(fmt.MEMORY, file=self.pick.choice(["Host", "Cuda"]))

    def random_label(self, category, dev_id=0, file="app.py"):
        return label(self.pick.choice("abc"), category, dev_id, file, self.pick.randint(1, 3))

    def begin(self):
        name = self.random_label(self.pick.choice([fmt.REGION] * 3 + [fmt.FOR, fmt.COMPILE]))
        self.open_labels.append(name)
        declared = {}
        if self.pick.random() < 0.6:  # a few of these add up to more than 64 bits
            declared = {fmt.FIELD_BYTES: 1 << 61, fmt.FIELD_FLOPS: 7}
        self.file.put(fmt.BEGIN, name, self.pick.choice([0, fmt.BEGIN_PUSHED]), declared)

    def end(self):
        if self.open_labels:
            flags = self.pick.choice([0, 0, fmt.END_FORCED, fmt.END_CACHED])
            self.file.put(fmt.END, self.open_labels.pop(), flags)

    def instant(self):
        kind = self.pick.choice([fmt.MARK, fmt.MARK, fmt.STRAY_POP, fmt.PAUSE, fmt.RESUME])
        self.file.put(kind, self.random_label(fmt.INSTANT))

    def section(self):
        name = self.random_label(fmt.SECTION)
        fields = {fmt.FIELD_SECTION: 1}
        self.file.put(fmt.SECTION_START, name, 0, fields)
        fields[fmt.FIELD_STARTED] = self.file.ns
        self.file.ns += self.random_ns()
        self.file.put(fmt.SECTION_STOP, name, 0, fields)

    def loop(self):
        name = self.random_label(fmt.LOOP)
        start_ns = self.file.ns
        if not self.open_labels:
            launching, body = self.random_label(fmt.FOR), self.random_label(fmt.REGION)
            self.file.loop(launching, body, [MS, self.random_ns()])
        fields = {fmt.FIELD_STARTED: start_ns, fmt.FIELD_IDLE: self.random_ns()}
        self.file.put(fmt.LOOP_END, name, 0, fields)
        fields = {fmt.FIELD_THREAD: _FIRST_WORKER_THREAD, fmt.FIELD_BUSY: MS}
        fields[fmt.FIELD_PREEMPTED] = MS // 4
        self.file.put(fmt.LOOP_WORKER, name, 0, fields)

    def allocate_or_free(self):
        name = self.random_block()
        fields = {fmt.FIELD_ADDRESS: self.pick.randint(1, 3), fmt.FIELD_BYTES: 1000}
        kind = self.pick.choice([fmt.ALLOCATE, fmt.ALLOCATE, fmt.DEALLOCATE])
        self.file.put(kind, name, fmt.BEGIN_NATIVE, fields)

    def leak(self):
        name = self.random_label(fmt.MEMORY, file="Host")
        for _ in range(10):
            self.address += 16
            self.file.ns += 300 * MS
            fields = {fmt.FIELD_ADDRESS: self.address, fmt.FIELD_BYTES: 10**6}
            self.file.put(fmt.ALLOCATE, name, 0, fields)

    def launch(self):
        name = self.random_label(fmt.FOR, CUDA)
        start_ns = self.file.ns
        self.file.span(label("native", fmt.FOR, CUDA, "", 0), MS)
        shape = fmt.pack_shape([self.pick.randint(1, 2)])
        self.file.span(name, MS, {fmt.FIELD_GRID: shape, fmt.FIELD_BLOCK: shape})
        self.file.put(fmt.DEVICE_TIME, name, 0, {fmt.FIELD_STARTED: start_ns, fmt.FIELD_BUSY: 500})

    def copy(self):
        dst, src = self.random_block(), self.random_block()
        fields = {fmt.FIELD_DST: self.file.id(dst), fmt.FIELD_SRC: self.file.id(src)}
        if self.pick.random() < 0.3:
            fields[fmt.FIELD_IMPLICIT] = 1
        fields[fmt.FIELD_BYTES] = 8
        self.file.span(self.random_label(fmt.COPY, CUDA), MS, fields, [dst, src])

    def sample(self):
        frames = [label("1 library thread", fmt.FRAME)]
        number = self.pick.randint(2, 3)
        frames.append(label(f"{number} own caller{number}", fmt.FRAME, 1))
        frames.append(label(f"{number + 2} own leaf", fmt.FRAME, number))
        for _ in range(2):
            self.file.put(fmt.SAMPLE, frames[-1], mentioned=frames)
            self.file.ns += 2 * MS

    def span_on_another_thread(self):
        self.file.thread = 2
        self.file.span(self.random_label(fmt.REGION), self.random_ns())
        self.file.thread = 1
