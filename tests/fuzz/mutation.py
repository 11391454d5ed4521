"""Mutations that keep a case's structure. Random byte changes mostly give invalid JSON."""

import json
import random

from fuzz import cases
from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt
from kprof.tracefile.packing import pack_slot, pack_texts

_NUMBERS = [0, 1, 2, 3, 10**6, 10**9, 2**22 - 1, 2**31, 2**32 - 1, 2**53, 2**61, 2**62 - 1]
_NUMBERS += [2**62, 2**63 - 1, 2**63, 2**64 - 1, -1, -2, -(2**62) + 1]
_VALUES = [None, True, 1.5, 1e308, 1e-300, float("nan"), float("inf"), 10**400, 2**127, "", "a"]
_VALUES += ["\n\x1b[2J\0", "\ud800", "../x", "9" * 5000, [], [[]], [None], {}, {"a": {}}]
_KEYS = ["copy", "of", "missing", "error_ns", "native", "rank", "ranks", "token", "clock", "job"]
_KEYS += ["repeats", "interrupted", "output", "files", "versions", "engine", "command", "within"]
_TEXTS = [b"", b"\xff\n\x1b", b"<a<b>>::c(", b"1 own a", b"2 own a", b"-1 own", b"\xc2\xb2 own a"]
_TEXTS += [b"99999999999999999999 own a", b"metadata:", b"kokkos-fencing", b"N4Test1AILi3EEE"]
_TEXTS += [b"sampler-problem", b"sampler-rate", b"sampler-lockstep", b"250 997", b"app.py"]
_TEXTS += [b"# coding: rot13\n\xff"]
_UNTIMED_KINDS = (fmt.CONTEXT, fmt.META, fmt.ATTACHMENT, fmt.STACKS, fmt.ENTRY, fmt.CHECKPOINT)
_LOG_CHUNK = cases.CHUNK + fold_layout.LOG_STREAM.to_bytes(4, "little")


def mutate(case, seed, mutate_bytes=None):
    """Return a mutated case. `mutate_bytes` is the fuzzer's own mutator for raw bytes, if any."""
    rng = random.Random(seed)
    route, parts = case[:1] or b"\0", case[1:].split(cases.SEPARATOR)
    for _ in range(rng.choice([1, 2, 4, 8])):
        index = rng.randrange(len(parts))
        log = [i for i, part in enumerate(parts) if part.startswith(_LOG_CHUNK)]
        if log and rng.random() < 0.6:
            index = rng.choice(log[-3:])  # the entries in earlier chunks have mostly been replaced
        if parts[-1][:1] == cases.SUMMARY and rng.random() < 0.7:
            index = len(parts) - 1
        tag, body, roll = parts[index][:1], parts[index][1:], rng.random()
        if roll < 0.03:
            parts.insert(
                rng.randrange(len(parts)), parts.pop(index) if roll < 0.02 else parts[index]
            )
        elif roll < 0.05:
            parts.insert(index + 1, cases.DAMAGE + rng.randbytes(rng.choice([2, 3, 10])))
        elif roll < 0.15 and mutate_bytes:
            parts[index] = tag + mutate_bytes(body, len(body) + 32)
        elif tag == cases.CHUNK:
            for _ in range(rng.choice([1, 2, 8])):
                body = _mutate_records(rng, body)
            parts[index] = tag + body
        elif tag == cases.HEADER:
            size = rng.choice([4, 8, 8])
            start = rng.randrange(0, len(body) + 1, size)
            parts[index] = tag + body[:start] + _random_number(rng, size) + body[start + size :]
        else:
            parts[index] = tag + _mutate_json(rng, body)
    return (rng.randbytes(1) if rng.random() < 0.5 else route) + cases.SEPARATOR.join(parts)


def _random_number(rng, size):
    """Return an integer of `size` bytes, usually one near a boundary."""
    number = rng.choice(_NUMBERS) if rng.random() < 0.7 else rng.randrange(40)
    return (number % 256**size).to_bytes(size, "little")


def _mutate_records(rng, body):
    """Change, repeat or remove one record in the body of a chunk."""
    records = []
    for start in range(0, len(body) - fmt.SLOT.size + 1, fmt.SLOT.size):
        if not records or fmt.starts_record(body[start]):
            records.append(bytearray())
        records[-1] += body[start : start + fmt.SLOT.size]
    if not records:
        return body
    record = rng.choice(records)
    roll = rng.randrange(10)
    slot = rng.randrange(0, len(record), fmt.SLOT.size)
    if roll == 0:  # change the kind
        record[0] = rng.choice([*_UNTIMED_KINDS, *range(fmt.BEGIN, fmt.STACK_SAMPLE + 2)])
    elif roll == 1:  # the flags, which are a label's category and an entry's type
        record[1] = rng.randrange(max(fmt.SOURCE_FILE, len(fold_layout.ENTRY_TYPES)) + 2)
    elif roll == 2:  # a slot's reference
        record[slot + 4 : slot + 8] = _random_number(rng, 4)
    elif roll == 3:  # a slot's value
        record[slot + 8 : slot + 16] = _random_number(rng, 8)
    elif roll == 4:  # half of the first slot's value
        half = rng.choice([8, 12])
        record[half : half + 4] = _random_number(rng, 4)
    elif roll == 5:
        records.insert(rng.randint(1, len(records)), record * rng.choice([1, 1, 5]))
    elif roll == 6:
        record.clear()
    elif record[0] in (fmt.ATTACHMENT, fmt.STACKS) and roll < 9:  # some of its bytes or ids
        for position in rng.choices(range(len(record)), k=rng.choice([1, 4, 32])):
            if position > fmt.SLOT.size and position % fmt.SLOT.size:
                record[position] = rng.choice([0, 1, 0xFF, rng.randrange(256)])
    elif record[0] in (fmt.LABEL, fmt.META, fmt.ATTACHMENT):
        ref, value = (int.from_bytes(part, "little") for part in (record[4:8], record[8:16]))
        record[:] = pack_texts(record[0], record[1], ref, value, *rng.choices(_TEXTS, k=2))
    else:  # add a field
        record += pack_slot(fmt.FIELD, 0, 0, rng.randrange(len(fmt.FIELDS) + 2), 0)[
            :8
        ] + _random_number(rng, 8)
        record[2:4] = (len(record) // fmt.SLOT.size).to_bytes(2, "little")
    return b"".join(records)


def _mutate_json(rng, text):
    """Replace, add or delete one value, at a random depth of a JSON document."""
    try:
        root = [json.loads(text)]
    except (ValueError, RecursionError):
        return text
    container, key = root, 0
    while isinstance(inner := container[key], dict | list) and inner and rng.random() < 0.97:
        container, key = (
            inner,
            rng.choice([*inner] if isinstance(inner, dict) else range(len(inner))),
        )
    value, roll = rng.choice(rng.choice([_NUMBERS, _VALUES])), rng.random()
    if type(container[key]) is int and roll > 0.5:
        value = rng.choice([*_NUMBERS, 2**127])
    if isinstance(container, dict) and roll < 0.1:
        del container[key]
    elif isinstance(container, dict) and roll < 0.3:
        container[rng.choice(_KEYS)] = {rng.choice(_KEYS): value} if roll < 0.15 else value
    else:
        container[key] = value
    return json.dumps(root[0]).encode()
