"""The totals of a folded file: decoding and checking the entries of its log's last checkpoint.

docs/internals/folded-format.md says what each entry means.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold_layout import EntryType
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, IntArray, last_of_each, refs_of
from kprof.tracefile.read.decode import MAX_LABEL_IDS, slots_of_whole_records

_KEPT_SLOTS_TAG = 1  # of a checkpoint's field
_MAX_COUNT = 1 << 53  # a billion spans a second reach this after 100 days
_MAX_BUCKET = int(np.float32(MAX_TIME_NS).view(np.int32)) >> fold.BUCKET_SHIFT
#: The bound below which a column of this name must be. The default is MAX_TIME_NS.
_LIMITS = {
    **dict.fromkeys(("thread", "track", "stream", "path", "native_stack"), 1 << 32),
    **dict.fromkeys(("flags", "begin_flags", "end_flags", "kind", "tag"), 1 << 8),
    **dict.fromkeys(("label", "new_label", "space"), MAX_LABEL_IDS),
    "stack": 1 << 32,
    "first_bucket": _MAX_BUCKET,
    "shift": 62,
    "interval": fold.HISTORY_INTERVALS,
}
# These columns hold a record's field, or a sum of fields, so they may have any value.
_UNLIMITED = {"address", "section", "value", "sum_low", "bytes_low", "peak_serial", "size"}
_UNLIMITED |= {"bytes", "live_bytes", "peak_bytes", "highest", "last"}
# The types of entry whose node must be that of a span, and not the root or a path.
_SPAN_ENTRY_TYPES = {fold.SPANS, fold.HISTOGRAM, fold.SLOW_CALL, fold.HISTORY, fold.COMPILATION}
_SPAN_ENTRY_TYPES |= {fold.LOOP, fold.OPEN_SPAN, fold.OPEN_LAUNCH}


class DamagedTotalsError(Exception):
    """The log of a folded file does not hold a valid checkpoint."""


class Entries:
    """The entries of one type, as columns. Index it with a column's name."""

    def __init__(self, columns: Mapping[str, IntArray]) -> None:
        self._columns = dict(columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, name: str) -> IntArray:
        return self._columns[name]

    def where(self, selection: IntArray) -> "Entries":
        """Return the entries that a mask or an array of indexes selects."""
        return Entries({name: column[selection] for name, column in self._columns.items()})

    def replace(self, **columns: IntArray) -> "Entries":
        """Return a copy with other values in some columns."""
        return Entries(self._columns | columns)

    def tuples(self, *names: str) -> Iterator[tuple[int, ...]]:
        """Yield the values that each entry has in the named columns."""
        return zip(*(self[name].tolist() for name in names), strict=True)

    def wide_sums(self, name: str) -> list[int]:
        """Return the 128-bit sums in the columns NAME_low and NAME_high."""
        halves = self.tuples(f"{name}_low", f"{name}_high")
        return [(high << 64) + low % (1 << 64) for low, high in halves]


class Checkpoint:
    """The totals of a folded file at one moment. Index it with a type from `fold_layout`."""

    def __init__(self, entries: Mapping[EntryType, Entries]) -> None:
        self._entries = dict(entries)
        nodes = self[fold.NODE].where(np.argsort(self[fold.NODE]["node"]))
        #: The parent and the label of each node, by its number. The first two have 0 for both.
        self.parent_of = np.append([0] * fold.FIRST_NODE, nodes["parent"])
        self.label_of = np.append([0] * fold.FIRST_NODE, nodes["label"])
        #: The columns of the one `process` entry.
        self.process = {name: int(self[fold.PROCESS][name].sum()) for name in fold.PROCESS.columns}

    def __getitem__(self, entry_type: EntryType) -> Entries:
        return self._entries[entry_type]

    def replace(self, entries: Mapping[EntryType, Entries]) -> "Checkpoint":
        """Return a copy with other entries of some types."""
        return Checkpoint(self._entries | dict(entries))

    def tallies(self, kind: int, tag: int | None = None) -> Entries:
        """Return the `tally` entries for one kind of record and, if it is given, one tag."""
        tallies = self[fold.TALLY]
        wanted = tallies["kind"] == kind
        return tallies.where(wanted if tag is None else wanted & (tallies["tag"] == tag))

    def span_count(self) -> int:
        """Return the number of spans, sections and parallel loops that have ended."""
        return sum(self[fold.SPANS]["count"].tolist())

    def event_count(self) -> int:
        """Return about how many events have been folded. Some rare kinds leave no count."""
        tallies = self[fold.TALLY]
        instants = tallies["count"][np.isin(tallies["kind"], (fmt.MARK, fmt.DEVICE_TIME))]
        others = np.concatenate([instants, self[fold.SPACE]["records"]])
        return 2 * self.span_count() + self.process["open_count"] + sum(others.tolist())

    def open_spans(self) -> Entries:
        """Return the `open_span` entries, sorted by depth and then by track."""
        spans = self[fold.OPEN_SPAN]
        return spans.where(np.lexsort((spans["track"], spans["depth"])))

    def open_begins(self) -> Batch:
        """Return the begin of each of `open_spans`, as it was recorded but for its fields."""
        spans = self.open_spans()
        labels = self.label_of[spans["node"]]
        begins = make_records(fmt.BEGIN, spans["begin_flags"], labels, spans["start_ns"])
        begins.context = spans["thread"] << 32 | spans["track"]
        # The parent of an outermost span is the root, or a path.
        begins.fields[PARENT] = self.label_of[self.parent_of[spans["node"]]] * (spans["depth"] == 0)
        return begins

    def open_section_starts(self) -> Batch:
        """Return the start record of each section that is running."""
        sections = self[fold.OPEN_SECTION]
        columns = (sections[name] for name in ("flags", "label", "start_ns"))
        starts = make_records(fmt.SECTION_START, *columns)
        starts.context = sections["thread"] << 32 | sections["track"]
        starts.fields[fmt.FIELD_SECTION] = sections["section"]
        return starts

    def check(self, labels: Mapping[int, Label]) -> None:
        """Raise `DamagedTotalsError` unless the entries refer only to nodes and labels that exist.

        `labels` has those of the kept stream.
        """
        categories = np.full(max(labels, default=0) + 2, -1)  # the last stands for higher ids
        categories[list(labels)] = [label.category for label in labels.values()]

        def require_labels(ids: IntArray) -> None:
            found = categories.take(ids, mode="clip")
            _require((ids >= 0) & (found >= 0) & (found != fmt.PATH))

        nodes = self[fold.NODE]
        _require(np.sort(nodes["node"]) == np.arange(len(nodes)) + fold.FIRST_NODE)
        _require(nodes["parent"] < nodes["node"])
        is_span = categories.take(self.label_of, mode="clip") != fmt.PATH
        is_span[: fold.FIRST_NODE] = False
        require_labels(self.label_of[is_span])
        for entry_type, entries in self._entries.items():
            if "node" in entry_type.columns:
                _require(entries["node"] < len(is_span))
            if entry_type in _SPAN_ENTRY_TYPES:
                _require(is_span[entries["node"]])
            if entry_type is not fold.NODE:
                for name in {"label", "space"}.intersection(entry_type.columns):
                    require_labels(entries[name])
        for kind in (fmt.BEGIN, fmt.LOOP_WORKER):
            _require(is_span[self.tallies(kind)["node"]])
        for kind in (fmt.MARK, fmt.STRAY_POP, fmt.DEVICE_TIME):
            require_labels(self.tallies(kind)["value"])
        require_labels(self[fold.STACK_SAMPLES]["stack"])
        for ids in (self[fold.HOOK_TIME]["stack"], self[fold.LIVE_BLOCK]["new_label"]):
            require_labels(ids[ids != 0])

        self._check_memory(labels)
        for entry_type in (fold.OPEN_SPAN, fold.OPEN_SECTION):
            _require(self[entry_type]["start_ns"] <= self.process["last_ns"])
        spans = self[fold.OPEN_SPAN]
        spans = spans.where(np.lexsort((spans["depth"], spans["track"])))
        first_of_track = spans["track"].searchsorted(spans["track"])
        _require(spans["depth"] == np.arange(len(spans)) - first_of_track)

    def _check_memory(self, labels: Mapping[int, Label]) -> None:
        """Check that each memory space has one entry, and that its blocks have their sites."""
        spaces = {
            label: labels[label].memory_space for (label,) in self[fold.SPACE].tuples("space")
        }
        blocks = self[fold.LIVE_BLOCK]
        is_valid = (
            len(set(spaces.values())) == len(self[fold.SPACE])
            and set(blocks.tuples(*fold.SITE.key)) <= set(self[fold.SITE].tuples(*fold.SITE.key))
            and all(
                labels[label].memory_space == spaces.get(space)
                for label, space in set(blocks.tuples("label", "space"))
            )
        )
        if not is_valid:
            raise DamagedTotalsError


def make_records(kind: int, flags: IntArray | int, labels: IntArray, times: IntArray) -> Batch:
    """Return records of one kind, with no context and no fields."""
    heads = kind | flags << fmt.FLAGS_SHIFT | labels << fmt.REF_SHIFT
    return Batch(heads, times, np.zeros_like(heads), {})


class CheckpointRecord(NamedTuple):
    """A CHECKPOINT record, and where it is in its chunk."""

    slot: int
    first_chunk: int  # the position in the log of the first chunk that is needed
    kept_slots: int  # the length of the kept stream


def last_checkpoint_in(slots: IntArray) -> CheckpointRecord | None:
    """Return the last CHECKPOINT record among the slots of one of the log's chunks."""
    heads = slots[:, 0]
    starts = np.flatnonzero(heads.astype(np.uint8) == fmt.CHECKPOINT)
    if not len(starts):
        return None
    start = int(starts[-1])
    (head, first_chunk), *later = slots[start : start + fold.MAX_COLUMNS].tolist()
    fields = later[: max((head >> fmt.LENGTH_SHIFT & 0xFFFF) - 1, 0)]
    values = {field >> fmt.REF_SHIFT: value for field, value in fields}
    return CheckpointRecord(start, first_chunk, values.get(_KEPT_SLOTS_TAG, 0))


def decode_entries(slots: IntArray) -> Checkpoint:
    """Return the totals in the part of a log that a checkpoint commits.

    Raises `DamagedTotalsError` if a record or a value is invalid.
    """
    heads, values = slots[:, 0], slots[:, 1]
    kinds = heads.astype(np.uint8)
    if slots_of_whole_records(heads, kinds) < len(slots):
        raise DamagedTotalsError
    records = np.flatnonzero(kinds == fmt.ENTRY)
    latest = records[last_of_each(refs_of(heads[records]))]  # an entry's last record wins
    types = heads[latest] >> fmt.FLAGS_SHIFT & 0xFF
    entries = {}
    for entry_type in fold.ENTRY_TYPES:
        starts = latest[types == entry_type.number]
        table = np.zeros((len(entry_type.columns), len(starts)), np.int64)
        table[0] = values[starts]
        counts = (heads[starts] >> fmt.LENGTH_SHIFT & 0xFFFF) - 1  # of each entry's fields
        owners = np.repeat(np.arange(len(starts)), counts)
        fields = np.arange(len(owners)) + (starts + 1 - (counts.cumsum() - counts))[owners]
        tags = refs_of(heads[fields])
        is_known = (kinds[fields] == fmt.FIELD) & (tags < len(table))
        table[tags[is_known], owners[is_known]] = values[fields[is_known]]
        columns = zip(entry_type.columns, table, strict=True)
        entries[entry_type] = Entries({name: _checked(name, column) for name, column in columns})
    if len(entries[fold.PROCESS]) > 1:
        raise DamagedTotalsError
    return Checkpoint(entries)


def _checked(name: str, column: IntArray) -> IntArray:
    """Return the column called `name`, after checking that its values are in range."""
    if name in _UNLIMITED:
        return column
    if name.startswith("count") or name in ("calls", "allocations", "records", "serial"):
        limit = _MAX_COUNT
    else:
        limit = _LIMITS.get(name, MAX_TIME_NS)
    _require(column < limit)
    if name in _LIMITS or name in ("node", "parent"):
        _require(column >= 0)
    # Clocks that differ between cores can make a sum of very short times negative.
    return column.clip(0)


def _require(conditions: IntArray) -> None:
    if not conditions.all():
        raise DamagedTotalsError
