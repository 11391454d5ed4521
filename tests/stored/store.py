"""Stores traces by the installed release, with what it reads in them: `python store.py FOLDER`.

The names of some cases may follow, to store only those.
A stored folder is never changed again. `test_promises.py` opens each with today's code.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numba

import kprof
from kprof.tracefile import layout, packing
from kprof.tracefile.header import read_header
from kprof.tracefile.read.chunks import list_all_chunks

# By a relative name, so that the trace holds no path.
PROGRAM = "exec(compile(open('program.py').read(), 'program.py', 'exec'))"
FLAGS = {"everything": [], "killed": [], "repeats": ["--repeat", "2"], "details": None, "lines": []}
FLAGS["folded"] = ["--max-size", "96K", "--no-lines"]
FLAGS["totals"] = ["--totals-only", "--memory"]
# Samples name the libraries of the machine that recorded them.
LOCAL_FOLDERS = [Path(module.__file__).parents[1] for module in (numba, kprof)] + [sys.base_prefix]


def without_local_folders(data):
    """Replace each local folder with a placeholder of the same length, so that no offset moves."""
    for folder in map(os.fsencode, LOCAL_FOLDERS):
        data = data.replace(folder, b"/".ljust(len(folder), b"x"))
    return data


def remove_local_folders(path):
    """Rewrite the texts of a trace file, and then the hash of each chunk."""
    data = bytearray(path.read_bytes())
    header = read_header(str(path))
    chunks, _ = list_all_chunks(str(path), header)
    offset = header.header_size
    while offset < len(data):  # a free chunk still has its old records
        size = int.from_bytes(data[offset + 8 : offset + 12], "little")
        if data[offset : offset + 4] == layout.FREE_MAGIC:
            data[offset + 12 : offset + size] = bytes(size - 12)
        offset += size
    for chunk in chunks:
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
    path.write_bytes(data)


for case in sys.argv[2:] or FLAGS:
    flags = FLAGS[case]
    trace = Path(sys.argv[1], case).resolve()
    trace.parent.mkdir(exist_ok=True)
    command = ["python", "-c", PROGRAM, case]
    if flags is None:
        command.append(os.path.relpath(trace, Path(__file__).parent))
    else:
        command = ["kprof", "run", *flags, "-o", trace, "--", *command]
    env = os.environ | {"PYTHONPATH": ".."}
    subprocess.run(command, cwd=Path(__file__).parent, env=env, check=case != "killed")
    for session in trace.glob("*.pyisession"):  # pyinstrument's, with the paths of this Python
        session.unlink()
    for path in trace.rglob("*.kpt"):
        remove_local_folders(path)
    for path in trace.rglob(layout.SYMBOLS_NAME):
        path.write_bytes(without_local_folders(path.read_bytes()))
    loaded = kprof.load(trace)
    events = [f"{e.time_ns} {e.pid} {e.track_id} {e}" for e in loaded.events()]
    read = {"summary": loaded.summary().to_dict(), "events": events}
    trace.with_suffix(".json").write_text(json.dumps(read, indent=0) + "\n")
