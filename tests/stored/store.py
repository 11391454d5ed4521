"""Stores traces by the installed release, with what it reads in them: `python store.py FOLDER`.

The names of some cases may follow, to store only those. The case "attached" needs gdb before
Python 3.14. A stored folder is never changed again. `test_promises.py` opens each with today's
code, and `test_stored_traces.py` says which parts of the format no stored trace has yet.
"""

import json
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numba

import kprof
from kprof.core import kokkos
from kprof.tracefile import layout, packing
from kprof.tracefile.directory.host import host_name
from kprof.tracefile.header import read_header
from kprof.tracefile.read.chunks import list_all_chunks

HERE = Path(__file__).resolve().parent
# By a relative name, so that the trace holds no path.
PROGRAM = "exec(compile(open('program.py').read(), 'program.py', 'exec'))"
#: The flags of `kprof run` for each case that it records.
FLAGS = {
    "everything": [],
    "killed": [],
    "repeats": ["--repeat", "2"],
    "lines": [],
    "folded": ["--max-size", "96K", "--no-lines"],
    "totals": ["--totals-only", "--memory"],
    "selected": ["--no-lines", "--memory", "--only=step*", "--only=typo", "--exclude=*skipped"],
    "loops": ["--no-lines", "--max-size", "64K"],
    "preempted": ["--no-lines"],
    "notices": ["--no-lines"],
    "threads": ["--no-lines"],
    "nvtx": ["--no-lines"],
    "kokkos": ["--no-lines"],
}
RECORD_THEMSELVES = ("details", "hooked")
CASES = [*FLAGS, *RECORD_THEMSELVES, "attached"]
STORED_HOST = "node1"
# Samples name the libraries of the machine that recorded them.
SITE_PACKAGES = Path(numba.__file__).parents[1]
LOCAL_FOLDERS = [SITE_PACKAGES, Path(kprof.__file__).parents[1], sys.base_prefix]


def record(case, trace):
    """Run one case of `program.py` or `native_program.py`, and record it in the folder `trace`."""
    command = ["python", "-c", PROGRAM, case]
    if case in (*RECORD_THEMSELVES, "selected"):
        command.append(os.path.relpath(trace, HERE))
    options = {"cwd": HERE, "env": os.environ | {"PYTHONPATH": "..", "NUMBA_NUM_THREADS": "2"}}
    if case == "hooked":
        options["env"]["KPROF_ENGINE"] = "python"
    if case in RECORD_THEMSELVES:
        subprocess.run(command, check=True, **options)
    elif case == "attached":
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as program:
            program.stdout.readline()
            attach = ["kprof", "attach", str(program.pid), "--no-lines", "--timeout", "60"]
            if subprocess.run([*attach, "-o", trace], check=False).returncode:
                program.kill()
    elif case in ("nvtx", "kokkos"):
        record_native(case, trace)
    else:
        command = ["kprof", "run", *FLAGS[case], "-o", trace, "--", *command]
        subprocess.run(command, check=case != "killed", **options)
    if case == "notices":  # as a worker leaves it if the disk is full
        (trace / f"{host_name()}-1-0.errno-28{layout.SUFFIX}").touch()


def record_native(case, trace):
    """Record `native_program.py`, with a second Kokkos tool after kprof."""
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        tool = f"{folder}/libcount.so"
        source = HERE.parent / "support/counting_tool.c"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tool], check=True)
        variables = {"PYTHONPATH": f"..:{SITE_PACKAGES}", kokkos.TOOLS_VARIABLE: tool}
        program = ["python", "-S", "native_program.py", case]
        command = ["kprof", "run", *FLAGS[case], "-o", trace, "--", *program]
        subprocess.run(command, cwd=HERE, env=os.environ | variables, check=True)


def anonymise(trace):
    """Remove this machine's name and folders from every file of a trace."""
    for path in [path for path in trace.rglob("*") if path.is_file()]:
        if path.suffix == ".pyisession" or path.name.startswith("."):  # paths, and a lock
            path.unlink()
            continue
        if path.suffix == ".json":
            path.write_bytes(without_host(without_local_folders(path.read_bytes())))
        elif path.stat().st_size:
            path.write_bytes(anonymous_trace_file(path))
        path.rename(path.with_name(path.name.replace(host_name(), STORED_HOST, 1)))


def without_host(text):
    """Replace this machine's name in the bytes of some JSON."""
    return text.replace(json.dumps(host_name()).encode(), json.dumps(STORED_HOST).encode())


def without_local_folders(data):
    """Replace each local folder with a placeholder of the same length, so that no offset moves."""
    for folder in map(os.fsencode, LOCAL_FOLDERS):
        data = data.replace(folder, b"/".ljust(len(folder), b"x"))
    return data


def anonymous_trace_file(path):
    """Return a trace file with its header and texts rewritten, and their checksums."""
    data = bytearray(path.read_bytes())
    header = read_header(str(path))
    rewrite_header(data, header)
    offset = header.header_size
    while offset < len(data):  # a free chunk still has its old records
        size = int.from_bytes(data[offset + 8 : offset + 12], "little")
        if data[offset : offset + 4] == layout.FREE_MAGIC:
            data[offset + 12 : offset + size] = bytes(size - 12)
        offset += size
    for chunk in list_all_chunks(str(path), header)[0]:
        commit = chunk.offset + layout.COMMIT_OFFSET
        count = int.from_bytes(data[commit : commit + 8], "little") & layout.COUNT_MASK
        start = chunk.offset + layout.CHUNK_HEADER_SIZE
        end = start + count * layout.SLOT.size
        data[end : chunk.offset + chunk.size] = bytes(chunk.offset + chunk.size - end)  # likewise
        slots = [slot for slot in range(start, end, layout.SLOT.size) if data[slot] == layout.TEXT]
        positions = [slot + 1 + offset for slot in slots for offset in range(layout.TEXT_PER_SLOT)]
        text = without_local_folders(bytes(data[position] for position in positions))
        for position, byte in zip(positions, text, strict=True):
            data[position] = byte
        data[commit : commit + 8] = packing.commit_word(packing.hash_slots(data[start:end]), count)
    return data


def rewrite_header(data, header):
    """Replace the JSON in the header that `data` starts with. Its other fields stay."""
    _, old_size, *identity = layout.IDENTITY.unpack_from(data, layout.PREAMBLE.size)
    old = bytes(data[layout.META_OFFSET : layout.META_OFFSET + old_size])
    new = without_host(without_local_folders(old))
    fields = layout.IDENTITY.pack(header.header_size, len(new), *identity)
    magic, version, _ = layout.PREAMBLE.unpack_from(data)
    preamble = layout.PREAMBLE.pack(magic, version, zlib.crc32(fields + new))
    data[: layout.STATE_OFFSET] = preamble + fields
    new = new.ljust(old_size, b"\0")
    data[layout.META_OFFSET : layout.META_OFFSET + len(new)] = new


def store(case, trace):
    """Record a case in the folder `trace`, and save beside it what this release reads in it."""
    trace.parent.mkdir(exist_ok=True)
    record(case, trace)
    anonymise(trace)
    loaded = kprof.load(trace)
    events = [f"{e.time_ns} {e.pid} {e.track_id} {e}" for e in loaded.events()]
    read = {"summary": loaded.summary().to_dict(), "events": events}
    text = json.dumps(read, indent=0).encode() + b"\n"
    trace.with_suffix(".json").write_bytes(without_local_folders(text))


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        store(name, Path(sys.argv[1], name).resolve())
