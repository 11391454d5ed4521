"""Lists what the stored traces hold, by reading their slots without the decoder."""

import collections
import functools
from pathlib import Path

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import read_header
from kprof.tracefile.read.chunks import list_all_chunks, read_slots

STORED = Path(__file__).parents[1] / "stored"
# An empty one stands for a worker that could not create its file.
TRACE_FILES = sorted(str(path) for path in STORED.rglob(f"*{fmt.SUFFIX}") if path.stat().st_size)
Record = collections.namedtuple("Record", "kind flags tags text")


@functools.cache
def records_in(path):
    """Return the published records of a trace file. `text` is the joined bytes of its slots."""
    records = []
    for chunk in list_all_chunks(path, read_header(path))[0]:
        data = read_slots(path, chunk, 0, fmt.HASH_FACTOR).words.tobytes()
        for offset in range(0, len(data), fmt.SLOT.size):
            slot = data[offset : offset + fmt.SLOT.size]
            if fmt.starts_record(slot[0]):
                records.append(Record(slot[0], slot[1], [], bytearray()))
            elif slot[0] == fmt.FIELD:
                records[-1].tags.append(fmt.SLOT.unpack(slot)[0] >> fmt.REF_SHIFT)
            else:
                records[-1].text.extend(slot[1:])
    return records


def stored_records(*kinds):
    """Return the records of all stored traces, or only those of the given kinds."""
    every = (record for path in TRACE_FILES for record in records_in(path))
    return [record for record in every if not kinds or record.kind in kinds]


def texts_of(record):
    """Return the two strings of a label, an attachment or an item of metadata, as bytes."""
    first_size, second_size = fmt.TEXT_SIZES.unpack_from(record.text)
    body = bytes(record.text[fmt.TEXT_SIZES.size :])
    return body[:first_size], body[first_size : first_size + second_size]
