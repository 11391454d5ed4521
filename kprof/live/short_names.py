"""Shortening the long C++ names in a snapshot, as the report does."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property

import attrs

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.live.threads import OpenSpan, latest_entries
from kprof.analysis.names.shorten import short_names_for_rows, with_names_replaced
from kprof.events import NamedEvent
from kprof.tracefile.read.events import Entry


@dataclasses.dataclass(frozen=True)
class _ShortNamesSnapshot(Snapshot):
    """A snapshot that shortens the names in its latest events when they are first needed."""

    short_names: Mapping[str, str]  # by full name

    @cached_property
    def latest_events(self) -> list[Entry]:
        return list(map(self._shorten, latest_entries(self.tails)))

    def _shorten(self, entry: Entry) -> Entry:
        event = entry.event
        if isinstance(event, NamedEvent) and event.name in self.short_names:
            event = attrs.evolve(event, name=self.short_names[event.name])
        return entry._replace(event=event, name=self.short_names.get(entry.name, entry.name))


def with_short_names(snapshot: Snapshot) -> Snapshot:
    """Return a copy of `snapshot` with its C++ names shortened, or itself if it has none."""
    if not (short_names := short_names_for_rows(snapshot.summary["rows"])):
        return snapshot

    def shorten(span: OpenSpan) -> OpenSpan:
        name = short_names.get(span.label.name, span.label.name)
        return span._replace(label=span.label._replace(name=name))

    fields = {field.name: getattr(snapshot, field.name) for field in dataclasses.fields(snapshot)}
    fields["summary"] = with_names_replaced(snapshot.summary, short_names)
    fields["activities"] = [
        activity._replace(open_spans=list(map(shorten, activity.open_spans)))
        for activity in snapshot.activities
    ]
    fields["row_numbers"] = {
        key._replace(name=short_names.get(key.name, key.name)): number
        for key, number in snapshot.row_numbers.items()
    }
    return _ShortNamesSnapshot(**fields, short_names=short_names)
