"""A picture with short C++ names."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property

import attrs

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.live.threads import OpenSpan, latest_entries
from kprof.analysis.names.shorten import names_for, renamed
from kprof.events import NamedEvent
from kprof.tracefile.read.events import Entry


@dataclasses.dataclass(frozen=True)
class _Renamed(Snapshot):
    short: Mapping[str, str]

    @cached_property
    def stream(self) -> list[Entry]:
        return list(map(self._entry, latest_entries(self.tails)))

    def _entry(self, entry: Entry) -> Entry:
        event, name = entry.event, self.short.get(entry.name, entry.name)
        if isinstance(event, NamedEvent) and event.name in self.short:
            event = attrs.evolve(event, name=self.short[event.name])
        return entry._replace(event=event, name=name)


def with_short_names(picture: Snapshot) -> Snapshot:
    if not (short := names_for(picture.summary["rows"])):
        return picture

    def span(one: OpenSpan) -> OpenSpan:
        return one._replace(
            label=one.label._replace(name=short.get(one.label.name, one.label.name))
        )

    parts = {field.name: getattr(picture, field.name) for field in dataclasses.fields(picture)}
    parts["summary"] = renamed(picture.summary, short)
    parts["activities"] = [
        one._replace(inside=[*map(span, one.inside)]) for one in picture.activities
    ]
    parts["row_numbers"] = {
        key._replace(name=short.get(key.name, key.name)): number
        for key, number in picture.row_numbers.items()
    }
    return _Renamed(**parts, short=short)
