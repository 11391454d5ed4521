"""Turning one chunk's slots into columns, and collecting the labels that it defines."""

import itertools

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.layout import Label
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import EVENT_ID, PARENT, Batch, Column, refs_of

_LABEL_IDS = 1 << 22  # more than a writer hands out; it bounds the tables indexed by id
_FIELDS = range(fmt.FIELD_BYTES, fmt.FIELD_LAUNCH + 1)
_IS_TIMED = np.isin(np.arange(256), [*{*range(fmt.BEGIN, fmt.METADATA + 1)} - {fmt.CALLER}])


class Decoder:
    """Decodes one file's chunks. Kinds and fields that it does not know are skipped."""

    def __init__(self, with_ids: bool, most_labels: int | None = None) -> None:
        self.labels: dict[int, Label] = {}
        self.notes: dict[str, str] = {}
        self._with_ids = with_ids
        self._room = most_labels or _LABEL_IDS
        self._overflow: dict[Label, Label] = {}  # one object for each, to save memory
        self._defined = np.zeros(1, bool)  # by label id; the last entry stands for all later ones

    def decode(self, slots: Column) -> tuple[Batch, int]:
        """Return the timed records, and how many slots made sense. Times never run backwards."""
        if scan and not self._with_ids and (quickly := self._decode_in_c(slots)) is not None:
            return quickly, len(slots)
        heads, values = slots[:, 0].copy(), slots[:, 1]
        kinds = heads.astype(np.uint8)
        good = _whole_records(heads, kinds)
        heads, kinds = heads[:good], kinds[:good]
        self._read_texts(slots, np.flatnonzero((kinds == fmt.LABEL) | (kinds == fmt.META)))

        timed = np.flatnonzero(_IS_TIMED[kinds])
        contexts = np.flatnonzero(kinds == fmt.CONTEXT)
        batch = Batch(heads[timed], values[timed], _fill_forward(contexts, values, timed), {})
        if refs_of(heads[contexts]).any():
            batch.fields[PARENT] = _fill_forward(contexts, refs_of(heads), timed)
        self._read_fields(batch, timed, heads, kinds, values)

        sound = _first_true(self._lack_labels(batch) | (batch.time >= MAX_TIME_NS))
        np.maximum.accumulate(batch.time, out=batch.time)
        return batch[:sound], good if sound == len(batch) else int(timed[sound])

    def _decode_in_c(self, slots: Column) -> Batch | None:
        columns = np.empty((3, len(slots)), np.int64)
        if not (done := scan.decode(slots, self._defined, _IS_TIMED, _FIELDS[-1], columns)):
            return None
        count, fields, texts, unknown = done
        by_tag = {tag or PARENT: np.frombuffer(one, np.int64, count) for tag, one in fields.items()}
        batch = Batch(columns[0, :count], columns[1, :count], columns[2, :count], by_tag)
        if texts:
            self._read_texts(slots, np.frombuffer(texts, np.int64))
        return None if unknown and self._lack_labels(batch).any() else batch

    def _lack_labels(self, batch: Batch) -> Column:
        kinds, known = batch.kind, self._defined.take(batch.label, mode="clip")
        lacking: Column = ~known & (kinds != fmt.PAUSE) & (kinds != fmt.RESUME)
        return lacking

    def _read_texts(self, slots: Column, starts: Column) -> None:
        text = slots.view(np.uint8)[:, -fmt.TEXT_PER_SLOT :]
        for start, (head, value) in zip(starts.tolist(), slots[starts].tolist(), strict=True):
            end = start + (head >> fmt.LENGTH_SHIFT & 0xFFFF)
            first, second = _split(text[start + 1 : end].tobytes())
            if head & 0xFF == fmt.META:
                self.notes[first] = second
                continue
            label_id, category = head >> fmt.REF_SHIFT, head >> fmt.FLAGS_SHIFT & 0xFF
            if not 0 <= label_id < _LABEL_IDS:
                continue
            label = Label(category, value & 0xFFFFFFFF, first, second, value >> 32 & 0xFFFFFFFF)
            if category not in (fmt.PATH, fmt.FRAME):
                self._room -= label_id not in self.labels
                if self._room < 0:
                    label = label.overflowed()
                    label = self._overflow.setdefault(label, label)
            self.labels.setdefault(label_id, label)
            if label_id + 1 >= len(self._defined):
                self._defined = np.append(self._defined, np.zeros(label_id + 64, bool))
            self._defined[label_id] = self.labels[label_id].category != fmt.PATH  # for contexts

    def _read_fields(
        self, batch: Batch, timed: Column, heads: Column, kinds: Column, values: Column
    ) -> None:
        fields = np.flatnonzero(kinds == fmt.FIELD)
        if len(fields) and len(timed):
            owner = (np.searchsorted(timed, fields) - 1).clip(0)
            distance = fields - timed[owner]
            inside = (distance > 0) & (distance < _lengths(batch.head[owner]))
            tags = refs_of(heads[fields])
            for tag in _FIELDS:
                if (chosen := inside & (tags == tag)).any():
                    batch.fields[tag] = column = batch.field(tag)
                    column[owner[chosen]] = values[fields[chosen]]
        if self._with_ids:
            numbered = np.zeros(len(kinds), np.int64)
            numbered[timed] = (batch.kind == fmt.BEGIN) & (batch.flags & fmt.BEGIN_NUMBERED > 0)
            before = numbered.cumsum() - numbered
            origins = values[: len(kinds)] - before
            resets = np.flatnonzero(kinds == fmt.NEXT_ID)
            batch.fields[EVENT_ID] = _fill_forward(resets, origins, timed) + before[timed]


def labels_after(labels: dict[int, Label], seen: int) -> list[tuple[int, Label]]:
    """Return the labels defined after the first `seen`, in order, without walking those."""
    return list(itertools.islice(reversed(labels.items()), len(labels) - seen))[::-1]


def carry_over(slots: Column) -> Column:
    """Return the slots that tell a decoder what still holds after these, in the same chunk."""
    heads = slots[:, 0]
    kinds = heads.astype(np.uint8)
    carried = [slots[np.flatnonzero(kinds == fmt.CONTEXT)[-1:]]]
    if len(resets := np.flatnonzero(kinds == fmt.NEXT_ID)):
        since = slice(resets[-1], None)
        is_numbered = heads[since] >> fmt.FLAGS_SHIFT & fmt.BEGIN_NUMBERED > 0
        used = np.count_nonzero(is_numbered & (kinds[since] == fmt.BEGIN))
        carried.append(slots[resets[-1:]] + np.array([0, used]))
    return np.concatenate(carried)


def _first_true(mask: Column) -> int:
    """Return the index of the first true value, or the length if there is none."""
    index = int(mask.argmax()) if len(mask) else 0
    return index if len(mask) and mask[index] else len(mask)


def _lengths(heads: Column) -> Column:
    return (heads >> fmt.LENGTH_SHIFT) & 0xFFFF


def _whole_records(heads: Column, kinds: Column) -> int:
    """Return the number of slots before the first record that is not as long as it claims."""
    starts = np.flatnonzero(kinds < fmt.FIRST_CONTINUATION)
    if not len(starts) or starts[0] != 0:
        return 0
    broken = _first_true(_lengths(heads[starts]) != np.diff(starts, append=len(kinds)))
    return int(starts[broken]) if broken < len(starts) else len(kinds)


def _fill_forward(setters: Column, values: Column, positions: Column) -> Column:
    """Return, for each position, the value at the last setter before it, or 0."""
    counts = np.diff(np.searchsorted(positions, setters), prepend=0, append=len(positions))
    return np.repeat(np.append(0, values[setters]), counts)


def _split(text: bytes) -> tuple[str, str]:
    first, second = fmt.TEXT_SIZES.unpack_from(text.ljust(fmt.TEXT_SIZES.size, b"\0"))
    body = text[fmt.TEXT_SIZES.size :]
    return _decode(body[:first]), _decode(body[first : first + second])


def _decode(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # a native program's name need not be UTF-8
        return data.decode("utf-8", "backslashreplace")
