"""Changes that keep a case's structure. Blind ones mostly give JSON that does not parse."""

import json
import random

from fuzz import cases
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


def mutate(case, seed, blindly=None):
    """`blindly` changes any bytes, as a fuzzer does by itself."""
    pick = random.Random(seed)
    route, parts = case[:1] or b"\0", case[1:].split(cases.GAP)
    for _ in range(pick.choice([1, 2, 4, 8])):
        at = pick.randrange(len(parts))
        if parts[-1][:1] == cases.SUMMARY and pick.random() < 0.7:
            at = len(parts) - 1
        tag, body, luck = parts[at][:1], parts[at][1:], pick.random()
        if luck < 0.03:
            parts.insert(pick.randrange(len(parts)), parts.pop(at) if luck < 0.02 else parts[at])
        elif luck < 0.05:
            parts.insert(at + 1, cases.DAMAGE + pick.randbytes(pick.choice([2, 3, 10])))
        elif luck < 0.15 and blindly:
            parts[at] = tag + blindly(body, len(body) + 32)
        elif tag == cases.CHUNK:
            for _ in range(pick.choice([1, 2, 8])):
                body = _records(pick, body)
            parts[at] = tag + body
        elif tag == cases.HEADER:
            size = pick.choice([4, 8, 8])
            start = pick.randrange(0, len(body) + 1, size)
            parts[at] = tag + body[:start] + _number(pick, size) + body[start + size :]
        else:
            parts[at] = tag + _json(pick, body)
    return (pick.randbytes(1) if pick.random() < 0.5 else route) + cases.GAP.join(parts)


def _number(pick, size):
    number = pick.choice(_NUMBERS) if pick.random() < 0.7 else pick.randrange(40)
    return (number % 256**size).to_bytes(size, "little")


def _records(pick, body):
    records = []
    for start in range(0, len(body) - fmt.SLOT.size + 1, fmt.SLOT.size):
        if not records or body[start] < fmt.FIRST_CONTINUATION:
            records.append(bytearray())
        records[-1] += body[start : start + fmt.SLOT.size]
    if not records:
        return body
    record, luck = pick.choice(records), pick.randrange(10)
    slot = pick.randrange(0, len(record), fmt.SLOT.size)
    if luck == 0:
        record[0] = pick.choice([fmt.CONTEXT, fmt.META, *range(fmt.BEGIN, fmt.METADATA + 2)])
    elif luck == 1:
        record[1] = pick.randrange(16)
    elif luck == 2:
        record[slot + 4 : slot + 8] = _number(pick, 4)
    elif luck == 3:
        record[slot + 8 : slot + 16] = _number(pick, 8)
    elif luck == 4:
        half = pick.choice([8, 12])
        record[half : half + 4] = _number(pick, 4)
    elif luck == 5:
        records.insert(pick.randint(1, len(records)), record * pick.choice([1, 1, 5]))
    elif luck == 6:
        record.clear()
    elif record[0] in (fmt.LABEL, fmt.META):
        ref, value = (int.from_bytes(part, "little") for part in (record[4:8], record[8:16]))
        record[:] = pack_texts(record[0], record[1], ref, value, *pick.choices(_TEXTS, k=2))
    else:
        record += pack_slot(fmt.FIELD, 0, 0, pick.randrange(17), 0)[:8] + _number(pick, 8)
        record[2:4] = (len(record) // fmt.SLOT.size).to_bytes(2, "little")
    return b"".join(records)


def _json(pick, text):
    try:
        whole = [json.loads(text)]
    except (ValueError, RecursionError):
        return text
    owner, key = whole, 0
    while isinstance(inner := owner[key], dict | list) and inner and pick.random() < 0.97:
        owner, key = inner, pick.choice([*inner] if isinstance(inner, dict) else range(len(inner)))
    value, luck = pick.choice(pick.choice([_NUMBERS, _VALUES])), pick.random()
    if type(owner[key]) is int and luck > 0.5:
        value = pick.choice([*_NUMBERS, 2**127])
    if isinstance(owner, dict) and luck < 0.1:
        del owner[key]
    elif isinstance(owner, dict) and luck < 0.3:
        owner[pick.choice(_KEYS)] = {pick.choice(_KEYS): value} if luck < 0.15 else value
    else:
        owner[key] = value
    return json.dumps(whole[0]).encode()
