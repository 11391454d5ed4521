"""Converting between a fuzzer's input and trace files.

The files are written with valid checksums, so that the reader parses their contents and does not
just reject them. A case is one byte that chooses the route (see routes.py), and then parts joined
by SEPARATOR. The first byte of each part is a tag that says what it is.
"""

import json
import struct
import tempfile
import zlib
from pathlib import Path

import kprof
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import read_header
from kprof.tracefile.packing import commit_word, hash_slots
from kprof.tracefile.read.chunks import list_all_chunks, read_slots
from support import folding, forged, forged_compilations, forged_loops, forged_samples, loop_kernels

SEPARATOR = b"\n~~\n"
HEADER = b"H"  # starts a file: the bytes from the pid to the end of the state
META = b"J"  # that file's JSON
FOLDED = b"F"  # gives that file format 2
CHUNK = b"C"  # one of its chunks: a slot laid out as _CHUNK_START, then the records
DAMAGE = b"D"  # an offset, then bytes to overwrite the file with, or none to truncate it there
MANIFEST = b"M"
REPEAT = b"R"  # what follows goes into the next repeat's folder
SUMMARY = b"S"  # a saved JSON summary, for `kprof diff`
SYMBOLS = b"Y"  # the saved symbols of libraries
_HEADER_FIELDS = slice(fmt.PREAMBLE.size + 8, fmt.META_OFFSET)
# A chunk's stream, its number plus one or else 0 for its position in the file, and its first time.
_CHUNK_START = struct.Struct("<IIq")
_STORED = Path(__file__).parent.parent / "stored"


def write(case, root):
    """Make the trace `root/t`, and `root/saved.json` if the case has a summary."""
    folder = root / "t"
    folder.mkdir()
    files, manifests, repeats = [], 0, 0
    for part in case[1:].split(SEPARATOR):
        tag, body = part[:1], part[1:]
        if tag == HEADER:
            files.append((folder / f"{len(files)}.kpt", {HEADER: [body], CHUNK: [], DAMAGE: []}))
        elif tag in (META, FOLDED, CHUNK, DAMAGE) and files:
            files[-1][1].setdefault(tag, []).append(body)
        elif tag == MANIFEST:
            (folder / (f"run-{manifests}.json" if manifests else "run.json")).write_bytes(body)
            manifests += 1
        elif tag == REPEAT:
            manifests = 0
            repeats += 1
            folder = root / "t" / f"repeat-{repeats}"
            folder.mkdir()
        elif tag == SYMBOLS:
            (folder / fmt.SYMBOLS_NAME).write_bytes(body)
        elif tag == SUMMARY:
            (root / "saved.json").write_bytes(body)
    for path, parts in files:
        path.write_bytes(_file_bytes(parts))


def _file_bytes(parts):
    """Return a trace file, given the bodies of its parts by tag."""
    meta = parts.get(META, [b"{}"])[-1]
    chunks = b"".join(_chunk_bytes(number, body) for number, body in enumerate(parts[CHUNK]))
    data = bytearray(fmt.META_OFFSET) + meta + chunks
    fields_size, header_size = (
        _HEADER_FIELDS.stop - _HEADER_FIELDS.start,
        fmt.META_OFFSET + len(meta),
    )
    data[_HEADER_FIELDS] = parts[HEADER][0][:fields_size].ljust(fields_size, b"\0")
    data[fmt.PREAMBLE.size : _HEADER_FIELDS.start] = (header_size | len(meta) << 32).to_bytes(
        8, "little"
    )
    size, *state, end_ns, _, _ = fmt.STATE.unpack_from(data, fmt.STATE_OFFSET)
    checks = (-max(time, 0) for time in (state[1], end_ns))
    fmt.STATE.pack_into(data, fmt.STATE_OFFSET, size or len(data), *state, end_ns, *checks)
    crc = zlib.crc32(data[fmt.PREAMBLE.size : fmt.STATE_OFFSET] + meta)
    version = fmt.FOLDED_VERSION if FOLDED in parts else fmt.VERSION
    fmt.PREAMBLE.pack_into(data, 0, fmt.MAGIC, version, crc)
    for body in parts[DAMAGE]:
        offset = int.from_bytes(body[:2], "little") % (len(data) + 1)
        if replacement := body[2:]:
            data[offset : offset + len(replacement)] = replacement
        else:
            del data[offset:]
    return data


def _chunk_bytes(position, body):
    """Return the chunk at `position` in a file, given the body of a CHUNK part."""
    body = body.ljust(fmt.SLOT.size, b"\0")
    count = len(body) // fmt.SLOT.size - 1
    slots = body[fmt.SLOT.size :][: count * fmt.SLOT.size]
    stream, given_number, first_ns = _CHUNK_START.unpack_from(body)
    number = given_number - 1 if given_number else position
    head = fmt.CHUNK.pack(fmt.CHUNK_HEADER_SIZE + len(slots), number, stream, 0, first_ns, 0, 0)
    head = fmt.CHUNK_PREAMBLE.pack(fmt.CHUNK_MAGIC, zlib.crc32(head)) + head
    head += commit_word(hash_slots(slots), count)
    return head.ljust(fmt.CHUNK_HEADER_SIZE, b"\0") + slots


def parts_of(folder):
    """Return the parts that `write` turns into the same trace."""
    parts = [MANIFEST + path.read_bytes() for path in sorted(folder.glob("run*.json"))]
    parts += [SYMBOLS + path.read_bytes() for path in folder.glob(fmt.SYMBOLS_NAME)]
    files = [path for path in folder.glob("*.kpt") if path.stat().st_size]
    for path in sorted(files, key=lambda path: read_header(path).pid):
        header, fixed = read_header(path), bytearray(path.read_bytes()[: fmt.META_OFFSET])
        fixed[fmt.STATE_OFFSET : fmt.STATE_OFFSET + 8] = bytes(8)  # `write` fills in the size
        fixed[48:56] = (10**18).to_bytes(8, "little")  # fix the wall-clock time
        parts += [HEADER + fixed[_HEADER_FIELDS], META + json.dumps(header.meta).encode()]
        parts += [FOLDED] * header.is_folded
        for chunk in list_all_chunks(path, header)[0]:
            slots = read_slots(path, chunk, 0, fmt.HASH_FACTOR).words.tobytes()
            number = chunk.number + 1 if header.is_folded else 0
            parts.append(CHUNK + _CHUNK_START.pack(chunk.stream, number, chunk.first_ns) + slots)
    return parts


def seeds():
    """Return valid cases that have every kind of record and file. They lack the route's byte."""
    traces = [parts_of(path) for path in sorted(_STORED.glob("*/*/"))]
    run = {"kprof_format": 1, "command": ["app"], "host": "node", "pid": 100, "start_ns": 0}
    run |= {"start_unix_ns": 10**18, "end_ns": 10**10, "exit_status": 0, "clock_domain": "one"}
    run |= {"reference": {"mean_ns": 10**6, "min_ns": 10**6}}
    rank = run | {"job": "a", "ranks": 2, "round": 0, "own_files": 1}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        writers = forged_samples.typical, forged_samples.tangled, _compiled_samples, _loop_samples
        writers += forged_samples.compact, _troubled_samples, forged_compilations.typical
        writers += totals_only, _folded_at_limit
        for write_samples in writers:
            folder = root / write_samples.__name__
            write_samples(folder)
            traces.append([_manifest(run), *parts_of(folder)])
        for seed in range(8):
            forged.varied(root / str(seed), seed, 1 + seed % 2, steps=15)
            manifests = [rank | {"claim": n, "pid": 100 + n} for n in (0, 1)] if seed % 2 else [run]
            traces.append([*map(_manifest, manifests), *parts_of(root / str(seed))])
        outer = _manifest({"kprof_format": 1, "repeats": 2})
        traces.append([outer, REPEAT, *traces[-2], REPEAT, *traces[-4]])
        write(b"\0" + SEPARATOR.join(traces[-1]), root)
        saved = SUMMARY + json.dumps(kprof.load(root / "t").summary().to_dict()).encode()
    return [SEPARATOR.join(parts) for parts in [*traces, [*traces[-1], saved]]]


def _compiled_samples(folder):
    """Write samples all over a real compiled object, which has line tables."""
    file = forged_samples.SampledFile(folder)
    data = forged_samples.object_with_lines()
    frame = file.compiled(data)
    for _ in range(2):
        with file.region("a"):
            for offset in range(0, 200, 25):
                file.sample([forged_samples.own("main", 1)], [frame._replace(line=offset)])
    file.end()


def _troubled_samples(folder):
    """Write every warning of the sampler, and samples with every combination of flags."""
    file = forged_samples.SampledFile(folder)
    for flags in range(2 * fmt.SAMPLE_TRUNCATED):
        file.sample([forged_samples.own("main", 1)], [forged_samples.blas("dgemm_")], flags=flags)
    file.writer.write_meta(fmt.SAMPLER_PROBLEM, "the program set a handler for SIGURG")
    file.writer.write_meta(fmt.SAMPLER_LOCKSTEP, "1")
    file.writer.write_meta(fmt.SAMPLER_RATE, "250 997")
    file.end()


def _loop_samples(folder):
    """Write samples in real compiled loops, which get a `not-vectorised` or a `strided` finding."""
    for pid, name in enumerate(("potential", "down_columns"), 100):
        function, arguments = getattr(loop_kernels, name), loop_kernels.CALLS[name]
        kernel = forged_loops.Kernel(loop_kernels.__file__, function, *arguments)
        offsets = forged_loops.computing(kernel.scalar_loops[0])
        kernel.write(folder, offsets, pid=pid, samples=40)


def totals_only(folder):
    """Write a file that has every type of entry in its totals."""
    program = folding.BusyProgram(folding.BusyFile(folder, **folding.TOTALS_ONLY), seed=1)
    for action in dict.fromkeys(program.actions()):
        program.file.ns += forged.MS
        action()
    for action in (program.loop, program.sample, program.allocate_or_free, program.begin) * 2:
        action()
    program.filler(150)
    program.unwind()
    program.file.end()


def _folded_at_limit(folder):
    """Write a file that has totals, and a timeline that starts inside a span."""
    program = folding.BusyProgram(folding.BusyFile(folder, max_size=96 << 10), seed=0)
    program.begin()
    program.filler(3000)
    program.run(10)
    program.file.end()


def _manifest(data):
    return MANIFEST + json.dumps(data).encode()
