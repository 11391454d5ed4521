"""Which workers there are, what each has sent, and what is missing."""

import contextlib
import json
import os
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgpack

from kprof.core.backend import engine
from kprof.core.notices import notify
from kprof.core.sinks import RecordingOptions
from kprof.integrations.dask.clocks import Offset
from kprof.integrations.dask.receiver import Copy
from kprof.tracefile.directory import host

GRACE_SECONDS = 3.5  # a retired worker leaves the scheduler first, and then sends the rest
_SILENT = "it was killed, or did not answer in time"


@dataclass
class _Process:
    offset: Offset  # from its clock to ours
    domain: str
    sequence: int = 0
    copies: dict[int, Copy] = field(default_factory=dict)


@dataclass
class _Worker:
    address: str
    greeted: bool = False
    process: _Process | None = None  # None if it writes straight to the trace
    left_at: float | None = None
    lost: bool = False
    problem: str | None = None


class Roster:
    def __init__(self, target: RecordingOptions, unix_origin_ns: int) -> None:
        """`unix_origin_ns` is what the trace adds to this process's clock for the time of day."""
        self._target, self._unix_origin_ns = target, unix_origin_ns
        self._workers: dict[str, _Worker] = {}  # until they say goodbye
        self._processes: dict[str, _Process] = {}
        self._told: set[str] = set()
        #: From our clock to the scheduler's.
        self.offset = Offset(0, 0)

    @property
    def awaited(self) -> list[_Worker]:
        return [one for one in self._workers.values() if not (one.lost or one.problem)]

    @property
    def all_started(self) -> bool:
        return all(one.greeted or one.left_at for one in self.awaited)

    def note(self, what: str, name: str, data: Any) -> None:
        if what == "joined":
            self._workers[name] = _Worker(_printable(data))
        elif (worker := self._workers.get(name)) is None or worker.problem:
            pass
        elif what == "left":
            worker.left_at = time.monotonic()
            worker.lost = worker.greeted and not worker.process
        elif what == "absent":
            self._refuse(worker, _printable(data))
        elif what == "parcel":
            try:
                if self._unpack(worker, msgpack.unpackb(data)):
                    del self._workers[name]
            except OSError as error:
                self._refuse(worker, f"its records cannot be written here ({error.strerror})")
            except (ValueError, TypeError, LookupError, RecursionError) as error:
                self._refuse(worker, f"it sent malformed records ({_printable(error)})")

    def expire(self) -> None:
        for worker in self.awaited:
            if worker.left_at and time.monotonic() - worker.left_at > GRACE_SECONDS:
                worker.lost = True
                self._cut_off(worker.process)

    def close(self) -> None:
        """Leave a mark in the trace for every worker whose records are not all there."""
        missing = defaultdict(list)
        for process in self._processes.values():
            self._cut_off(process)
        for worker in self._workers.values():
            copies = worker.process.copies.values() if worker.process else ()
            shown = any(not copy.whole for copy in copies)
            if worker.problem or not (shown or (worker.greeted and not worker.process)):
                missing[worker.problem or _SILENT].append(worker.address)
        for why, (first, *rest) in missing.items():
            self.mark_missing(
                f"the Dask worker {first}" + f" and {len(rest):,} more" * bool(rest), why
            )

    def mark_missing(self, who: str, why: str) -> None:
        """Write a file with no records, which makes the summary incomplete and says why."""
        now_ns = engine.now()
        identity = [0, 0, 0, now_ns, now_ns + self._unix_origin_ns]
        meta = {"host": host.host_name(), "clock_domain": host.clock_domain()}
        with contextlib.suppress(OSError):
            self._copy(identity, meta, {"of": who, "missing": why}).cut_off()

    def _unpack(self, worker: _Worker, parcel: dict[str, Any]) -> bool:
        """Return whether it is the worker's last."""
        worker.greeted = True
        if worker.left_at:
            worker.left_at = time.monotonic()
        if parcel["offset"] is not None and worker.process is None:
            worker.process = self._processes.setdefault(parcel["process"], self._place(parcel))
        process = worker.process
        if process and parcel["pieces"] and parcel["sequence"] >= process.sequence:
            if parcel["sequence"] > process.sequence:
                raise ValueError("a parcel is missing")
            process.sequence += 1
            for piece in parcel["pieces"]:
                if piece["file"] not in process.copies:
                    process.copies[piece["file"]] = self._begin(worker, process, piece)
                process.copies[piece["file"]].add(piece)
        if parcel["goodbye"] and parcel["faulty"]:
            self._refuse(worker, "it could not read its own records; check its local directory")
        return bool(parcel["goodbye"]) and not worker.problem

    def _place(self, parcel: dict[str, Any]) -> _Process:
        offset = Offset(*map(int, parcel["offset"])).to(self.offset)
        ours = host.clock_domain()
        if ours and parcel["domain"] == ours and abs(offset.ns) <= offset.error_ns:
            return _Process(Offset(0, 0), ours)  # one clock, which is better than any measurement
        return _Process(offset, f"measured {os.urandom(8).hex()}")

    def _begin(self, worker: _Worker, process: _Process, piece: dict[str, Any]) -> Copy:
        *identity, start_ns, _ = piece["identity"]
        # Readers align clock domains by the time of day, so it is given as our clock has it.
        unix_ns = start_ns + process.offset.ns + self._unix_origin_ns
        meta = {**json.loads(piece["meta"]), "clock_domain": process.domain}
        facts = {"of": f"the Dask worker {worker.address}", "error_ns": process.offset.error_ns}
        return self._copy([*identity, start_ns, unix_ns], meta, facts)

    def _copy(self, identity: list[int], meta: dict[str, Any], facts: dict[str, Any]) -> Copy:
        target = self._target
        facts = {**facts, "host": host.host_name(), "pid": os.getpid()}
        # A batch system gives every worker a rank, often the same one, that means nothing here.
        meta = {**meta, "rank": None, "ranks": None}
        meta |= {"claim": target.claim, "token": target.token, "copy": facts}
        return Copy(target.folder, identity, meta, target.max_size)

    def _refuse(self, worker: _Worker, why: str) -> None:
        worker.problem = why
        self._cut_off(worker.process)
        if why not in self._told:
            self._told.add(why)
            notify(f"the Dask worker {worker.address} is not recorded: {why}")

    def _cut_off(self, process: _Process | None) -> None:
        for copy in process.copies.values() if process else ():
            copy.cut_off()


def _printable(text: object) -> str:
    return "".join(char if char.isprintable() else "?" for char in str(text)[:300])
