"""Decoding a chunk's slots into a batch, and collecting its labels, metadata and attachments."""

import itertools

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.layout import Label
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.attachments import Attachments
from kprof.tracefile.read.batch import EVENT_ID, PARENT, Batch, IntArray, has_kind, refs_of

# This is more than a writer hands out. It bounds the size of the tables that are indexed by id.
MAX_LABEL_IDS = 1 << 22
_IS_TIMED = np.isin(np.arange(fmt.KIND_COUNT), list(fmt.TIMED_KINDS))
_TEXT_KINDS = (fmt.LABEL, fmt.META, fmt.ATTACHMENT, fmt.STACKS)
# Labels of these categories are not the program's names, so `max_labels` does not count them.
_UNCOUNTED_CATEGORIES = fmt.SAMPLER_CATEGORIES | {fmt.PATH, fmt.FRAME}
_UNLABELLED_KINDS = [kind.number for kind in fmt.KINDS if not kind.has_label]


class Decoder:
    """Decodes one file's chunks. It skips the kinds and fields that layout.py does not list.

    `with_ids` asks for the field EVENT_ID, which is slower. After `max_labels` labels, further ones
    are all given the name `layout.OVERFLOW_NAME`.
    """

    def __init__(self, with_ids: bool, max_labels: int | None = None) -> None:
        #: The labels that have been defined so far, by id.
        self.labels: dict[int, Label] = {}
        #: The metadata of the META records so far.
        self.metadata: dict[str, str] = {}
        #: The files in the ATTACHMENT records so far.
        self.attachments = Attachments()
        self._with_ids = with_ids
        self._labels_left = max_labels or MAX_LABEL_IDS
        self._overflowed: dict[Label, Label] = {}  # equal labels share one object, to save memory
        # By id: whether a timed record may use the label. The last entry stands for all higher ids.
        self._is_defined = np.zeros(1, bool)
        self._tags = [field.tag for field in (*fmt.FIELDS, *fmt.COUNTERS)]
        self._is_known_tag = np.zeros(fmt.TAG_COUNT, bool)
        self._is_known_tag[self._tags] = True

    def decode(self, slots: IntArray) -> tuple[Batch, int]:
        """Return the timed records, and the number of slots before the first damaged record.

        A time that is earlier than the one before it is raised to that one.
        """
        if scan and not self._with_ids and (batch := self._decode_in_c(slots)) is not None:
            _unpack_weights(batch)
            return batch, len(slots)
        heads, values = slots[:, 0].copy(), slots[:, 1]
        kinds = heads.astype(np.uint8)
        valid_slots = slots_of_whole_records(heads, kinds)
        heads, kinds = heads[:valid_slots], kinds[:valid_slots]
        self._read_texts(slots, np.flatnonzero(has_kind(kinds, _TEXT_KINDS)))

        timed = np.flatnonzero(_IS_TIMED[kinds])
        contexts = np.flatnonzero(kinds == fmt.CONTEXT)
        batch = Batch(heads[timed], values[timed], _fill_forward(contexts, values, timed), {})
        if refs_of(heads[contexts]).any():
            batch.fields[PARENT] = _fill_forward(contexts, refs_of(heads), timed)
        self._read_fields(batch, timed, heads, kinds, values)
        _unpack_weights(batch)
        if self._with_ids:
            batch.fields[EVENT_ID] = _event_ids(batch, timed, kinds, values)

        valid_records = _first_true(self._lacks_label(batch) | (batch.time >= MAX_TIME_NS))
        if valid_records < len(batch):
            valid_slots = int(timed[valid_records])
        np.maximum.accumulate(batch.time, out=batch.time)
        return batch[:valid_records], valid_slots

    def _decode_in_c(self, slots: IntArray) -> Batch | None:
        """Return the timed records, or None if the slots have something that needs NumPy."""
        columns = np.empty((3, len(slots)), np.int64)
        decoded = scan.decode(slots, self._is_defined, _IS_TIMED, self._is_known_tag, columns)
        if decoded is None:
            return None
        count, buffers, text_starts, has_undefined_label = decoded
        fields = {
            PARENT if tag == 0 else tag: np.frombuffer(buffer, np.int64, count)
            for tag, buffer in buffers.items()
        }
        batch = Batch(columns[0, :count], columns[1, :count], columns[2, :count], fields)
        if text_starts:
            self._read_texts(slots, np.frombuffer(text_starts, np.int64))
        return None if has_undefined_label and self._lacks_label(batch).any() else batch

    def _lacks_label(self, batch: Batch) -> IntArray:
        """Return a mask of the records that need a label, but whose label is not defined."""
        is_defined = self._is_defined.take(batch.label, mode="clip")
        lacks_label: IntArray = ~(is_defined | has_kind(batch.kind, _UNLABELLED_KINDS))
        return lacks_label

    def _read_texts(self, slots: IntArray, starts: IntArray) -> None:
        """Read the records of `_TEXT_KINDS` that start at the slots with the indexes `starts`."""
        text = slots.view(np.uint8)[:, -fmt.TEXT_PER_SLOT :]
        for start, (head, value) in zip(starts.tolist(), slots[starts].tolist(), strict=True):
            end = start + (head >> fmt.LENGTH_SHIFT & 0xFFFF)
            data = text[start + 1 : end].tobytes()
            label_id, category = head >> fmt.REF_SHIFT, head >> fmt.FLAGS_SHIFT & 0xFF
            dev_id, line = value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF
            if head & 0xFF == fmt.STACKS:
                self._define_stacks(label_id, dev_id, [line, *_frame_ids(data)])
                continue
            first_bytes, second_bytes = _split_texts(data)
            if head & 0xFF == fmt.ATTACHMENT:
                self.attachments.add(category, label_id, _to_str(first_bytes), value, second_bytes)
                continue
            first, second = _to_str(first_bytes), _to_str(second_bytes)
            if head & 0xFF == fmt.META:
                self.metadata[first] = second
                continue
            if category == fmt.FUNCTION:
                file_id, dev_id = divmod(dev_id, 1 << fmt.FUNCTION_FILE_SHIFT)
                if file_id and file_id in self.labels:
                    second = self.labels[file_id].file
            self._define(label_id, Label(category, dev_id, first, second, line))

    def _define_stacks(self, first_id: int, caller: int, frames: list[int]) -> None:
        """Define a stack for each of `frames`, with consecutive ids. Each calls the next."""
        for label_id, frame in enumerate(frames, first_id):
            self._define(label_id, Label(fmt.STACK, caller, "", "", frame))
            caller = label_id

    def _define(self, label_id: int, label: Label) -> None:
        """Add a label, unless its id is out of range or already defined."""
        if not 0 <= label_id < MAX_LABEL_IDS:
            return
        if label.category not in _UNCOUNTED_CATEGORIES:
            if label_id not in self.labels:
                self._labels_left -= 1
            if self._labels_left < 0:
                label = label.overflowed()
                label = self._overflowed.setdefault(label, label)
        self.labels.setdefault(label_id, label)
        if label_id + 1 >= len(self._is_defined):
            self._is_defined = np.append(self._is_defined, np.zeros(label_id + 64, bool))
        # Only contexts may refer to a path.
        self._is_defined[label_id] = self.labels[label_id].category != fmt.PATH

    def _read_fields(
        self, batch: Batch, timed: IntArray, heads: IntArray, kinds: IntArray, values: IntArray
    ) -> None:
        """Add to `batch`, whose records start at the slots `timed`, a column for each field."""
        fields = np.flatnonzero(kinds == fmt.FIELD)
        if not (len(fields) and len(timed)):
            return
        record = (np.searchsorted(timed, fields) - 1).clip(0)
        distance = fields - timed[record]
        # A field beyond the end of that timed record belongs to a record of an unknown kind.
        belongs = (distance > 0) & (distance < _lengths(batch.head[record]))
        tags = refs_of(heads[fields])
        for tag in self._tags:
            if (has_tag := belongs & (tags == tag)).any():
                batch.fields[tag] = column = batch.field(tag)
                column[record[has_tag]] = values[fields[has_tag]]


def carry_over(slots: IntArray) -> IntArray:
    """Return slots that restore the context and the next event id that are in force after `slots`.

    A reader that decodes a chunk in several steps puts them before the chunk's next slots.
    """
    heads = slots[:, 0]
    kinds = heads.astype(np.uint8)
    carried = [slots[np.flatnonzero(kinds == fmt.CONTEXT)[-1:]]]
    if len(resets := np.flatnonzero(kinds == fmt.NEXT_ID)):
        since_reset = slice(resets[-1], None)
        is_numbered = heads[since_reset] >> fmt.FLAGS_SHIFT & fmt.BEGIN_NUMBERED > 0
        ids_used = np.count_nonzero(is_numbered & (kinds[since_reset] == fmt.BEGIN))
        carried.append(slots[resets[-1:]] + np.array([0, ids_used]))
    return np.concatenate(carried)


def _unpack_weights(batch: Batch) -> None:
    """Move the weights in the high 32 bits of FIELD_NATIVE_STACK to the column of FIELD_WEIGHT."""
    stacks = batch.fields.get(fmt.FIELD_NATIVE_STACK)
    if stacks is None or not (is_packed := stacks >> 32 > 0).any():
        return
    weights = batch.field(fmt.FIELD_WEIGHT)
    batch.fields[fmt.FIELD_WEIGHT] = np.where(is_packed, stacks >> 32, weights)
    batch.fields[fmt.FIELD_NATIVE_STACK] = np.where(is_packed, stacks & 0xFFFFFFFF, stacks)


def _event_ids(batch: Batch, timed: IntArray, kinds: IntArray, values: IntArray) -> IntArray:
    """Return the event id of each numbered begin. They count up from the last NEXT_ID record."""
    is_numbered = np.zeros(len(kinds), np.int64)
    is_numbered[timed] = (batch.kind == fmt.BEGIN) & (batch.flags & fmt.BEGIN_NUMBERED > 0)
    numbered_before = is_numbered.cumsum() - is_numbered
    offsets = values[: len(kinds)] - numbered_before
    resets = np.flatnonzero(kinds == fmt.NEXT_ID)
    event_ids: IntArray = _fill_forward(resets, offsets, timed) + numbered_before[timed]
    return event_ids


def _first_true(mask: IntArray) -> int:
    """Return the index of the first true value, or the length if there is none."""
    index = int(mask.argmax()) if len(mask) else 0
    return index if len(mask) and mask[index] else len(mask)


def _lengths(heads: IntArray) -> IntArray:
    return (heads >> fmt.LENGTH_SHIFT) & 0xFFFF


def slots_of_whole_records(heads: IntArray, kinds: IntArray) -> int:
    """Return the number of slots before the first record that is not as long as it claims."""
    starts = np.flatnonzero(fmt.starts_record(kinds))
    if not len(starts) or starts[0] != 0:
        return 0
    broken = _first_true(_lengths(heads[starts]) != np.diff(starts, append=len(kinds)))
    return int(starts[broken]) if broken < len(starts) else len(kinds)


def _fill_forward(setters: IntArray, values: IntArray, positions: IntArray) -> IntArray:
    """Return, for each index in `positions`, the value at the last of `setters` before it, or 0."""
    counts = np.diff(np.searchsorted(positions, setters), prepend=0, append=len(positions))
    return np.repeat(np.append(0, values[setters]), counts)


def _split_texts(text: bytes) -> tuple[bytes, bytes]:
    """Return the two strings in the joined bytes of a record's text slots."""
    first_size, second_size = fmt.TEXT_SIZES.unpack_from(text.ljust(fmt.TEXT_SIZES.size, b"\0"))
    body = text[fmt.TEXT_SIZES.size :]
    return body[:first_size], body[first_size : first_size + second_size]


def _frame_ids(text: bytes) -> list[int]:
    """Return the ids in the joined bytes of a STACKS record's text slots."""
    size = fmt.FRAME_ID_BYTES
    ids = (int.from_bytes(text[at : at + size], "little") for at in range(0, len(text), size))
    return list(itertools.takewhile(bool, ids))


def _to_str(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # the names in a native program need not be UTF-8
        return data.decode("utf-8", "backslashreplace")
