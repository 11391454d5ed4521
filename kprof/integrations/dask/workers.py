"""The client's table of a cluster's workers: what each has uploaded, and what is missing."""

import contextlib
import json
import os
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgpack

from kprof.common.console import notify
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations.dask.clocks import Offset
from kprof.integrations.dask.receiver import FileCopy
from kprof.tracefile.directory import host

GRACE_SECONDS = 3.5  # a retired worker leaves the scheduler first, and then uploads the rest
_NO_ANSWER = "it was killed, or did not answer in time"
_MAX_TEXT_LENGTH = 300


@dataclass
class _Process:
    """A process that uploads its files. It may hold several Dask workers."""

    offset: Offset  # from its clock to this process's
    clock_domain: str
    next_sequence: int = 0
    copies: dict[int, FileCopy] = field(default_factory=dict)  # by the file's number

    def cut_off(self) -> None:
        for copy in self.copies.values():
            copy.cut_off()


@dataclass
class _Worker:
    address: str
    has_started: bool = False
    process: _Process | None = None  # None until it starts, and if it writes directly to the trace
    left_at: float | None = None  # when it left the cluster, or last uploaded after that
    is_gone: bool = False  # it has left, and nothing more is expected from it
    problem: str | None = None  # why it is not recorded

    @property
    def writes_directly(self) -> bool:
        return self.has_started and self.process is None

    @property
    def has_incomplete_copy(self) -> bool:
        if self.process is None:
            return False
        return any(not copy.is_complete for copy in self.process.copies.values())

    def cut_off(self) -> None:
        if self.process:
            self.process.cut_off()


class WorkerTable:
    """Applies the relay's messages about workers to the trace of one recording.

    `unix_origin_ns` is what the trace adds to this process's clock to get the Unix time.
    """

    def __init__(self, options: RecordingOptions, unix_origin_ns: int) -> None:
        self._options = options
        self._unix_origin_ns = unix_origin_ns
        self._workers: dict[str, _Worker] = {}  # by id; removed after a successful last upload
        self._processes: dict[str, _Process] = {}
        self._reported_problems: set[str] = set()
        #: The offset from this process's clock to the scheduler's.
        self.scheduler_offset = Offset(0, 0)

    @property
    def pending(self) -> list[_Worker]:
        """The workers from which more uploads are expected."""
        workers = self._workers.values()
        return [worker for worker in workers if not (worker.is_gone or worker.problem)]

    @property
    def all_started(self) -> bool:
        return all(worker.has_started or worker.left_at for worker in self.pending)

    def handle(self, kind: str, worker_id: str, data: Any) -> None:
        """Apply one message about a worker. `remote.Relay` lists the kinds."""
        if kind == "joined":
            self._workers[worker_id] = _Worker(_printable(data))
            return
        worker = self._workers.get(worker_id)
        if worker is None or worker.problem:
            return
        if kind == "left":
            worker.left_at = time.monotonic()
            worker.is_gone = worker.writes_directly
        elif kind == "absent":
            self._reject(worker, _printable(data))
        elif kind == "parcel":
            try:
                if self._apply_upload(worker, msgpack.unpackb(data)):
                    del self._workers[worker_id]
            except OSError as error:
                self._reject(worker, f"its records cannot be written here ({error.strerror})")
            except (ValueError, TypeError, LookupError, RecursionError) as error:
                self._reject(worker, f"it sent malformed records ({_printable(error)})")

    def expire_departed(self) -> None:
        """Stop waiting for workers that have left, and sent nothing for `GRACE_SECONDS`."""
        for worker in self.pending:
            if worker.left_at and time.monotonic() - worker.left_at > GRACE_SECONDS:
                worker.is_gone = True
                worker.cut_off()

    def close(self) -> None:
        """Make the trace show every worker whose records did not all arrive."""
        for process in self._processes.values():
            for copy in process.copies.values():
                copy.close()
        addresses_by_reason = defaultdict(list)
        for worker in self._workers.values():
            if worker.problem:
                addresses_by_reason[worker.problem].append(worker.address)
            # An incomplete copy already shows the loss, and one that writes directly lost nothing.
            elif not (worker.has_incomplete_copy or worker.writes_directly):
                addresses_by_reason[_NO_ANSWER].append(worker.address)
        for reason, (first, *others) in addresses_by_reason.items():
            more = f" and {len(others):,} more" if others else ""
            self.write_missing(f"the Dask worker {first}{more}", reason)

    def write_missing(self, subject: str, reason: str) -> None:
        """Write an empty trace file, which makes the summary say that `subject` is missing."""
        now_ns = engine.now()
        identity = [0, 0, 0, now_ns, now_ns + self._unix_origin_ns]
        metadata = {"host": host.host_name(), "clock_domain": host.clock_domain()}
        with contextlib.suppress(OSError):
            self._create_copy(identity, metadata, {"of": subject, "missing": reason}).cut_off()

    def _apply_upload(self, worker: _Worker, upload: dict[str, Any]) -> bool:
        """Write an upload (see uploader.py), and return whether the worker has finished cleanly."""
        worker.has_started = True
        if worker.left_at:
            worker.left_at = time.monotonic()
        if upload["offset"] is not None and worker.process is None:
            worker.process = self._processes.setdefault(
                upload["process"], self._new_process(upload)
            )
        process = worker.process
        # A lower sequence number means that the upload was sent again after a lost reply.
        if process and upload["pieces"] and upload["sequence"] >= process.next_sequence:
            if upload["sequence"] > process.next_sequence:
                raise ValueError("an upload is missing")
            process.next_sequence += 1
            for update in upload["pieces"]:
                if update["file"] not in process.copies:
                    process.copies[update["file"]] = self._start_copy(worker, process, update)
                process.copies[update["file"]].apply(update)
        if upload["goodbye"] and upload["faulty"]:
            self._reject(worker, "it could not read its own records; check its local directory")
        return bool(upload["goodbye"]) and not worker.problem

    def _new_process(self, upload: dict[str, Any]) -> _Process:
        """Work out how the clock of the process that sent `upload` relates to this process's."""
        offset = Offset(*map(int, upload["offset"])).relative_to(self.scheduler_offset)
        local_domain = host.clock_domain()
        if local_domain and upload["domain"] == local_domain and abs(offset.ns) <= offset.error_ns:
            return _Process(Offset(0, 0), local_domain)  # the same clock, so there is no offset
        return _Process(offset, f"measured {os.urandom(8).hex()}")

    def _start_copy(self, worker: _Worker, process: _Process, update: dict[str, Any]) -> FileCopy:
        """Create the copy of a file, from its first update."""
        pid, ppid, flags, start_ns, _ = update["identity"]
        # Readers align clock domains by Unix time, so replace the worker's with the measured one.
        start_unix_ns = start_ns + process.offset.ns + self._unix_origin_ns
        metadata = {**json.loads(update["meta"]), "clock_domain": process.clock_domain}
        origin = {"of": f"the Dask worker {worker.address}", "error_ns": process.offset.error_ns}
        return self._create_copy([pid, ppid, flags, start_ns, start_unix_ns], metadata, origin)

    def _create_copy(
        self, identity: list[int], metadata: dict[str, Any], origin: dict[str, Any]
    ) -> FileCopy:
        """Create a file in the trace. `origin` goes into its metadata, under the key "copy"."""
        options = self._options
        metadata = {
            **metadata,
            # A batch system gives every worker a rank, often the same one, that means nothing here.
            "rank": None,
            "ranks": None,
            "claim": options.claim,
            "token": options.token,
            "copy": {**origin, "host": host.host_name(), "pid": os.getpid()},
        }
        return FileCopy(options.folder, identity, metadata, options.max_size)

    def _reject(self, worker: _Worker, reason: str) -> None:
        """Ignore the worker from now on. Each distinct reason is printed once."""
        worker.problem = reason
        worker.cut_off()
        if reason not in self._reported_problems:
            self._reported_problems.add(reason)
            notify(f"the Dask worker {worker.address} is not recorded: {reason}")


def _printable(value: object) -> str:
    """Return text from a worker in a form that is safe to print on a terminal."""
    return "".join(char if char.isprintable() else "?" for char in str(value)[:_MAX_TEXT_LENGTH])
