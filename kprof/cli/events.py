"""kprof events: list a recorded run's events, in time order."""

import argparse
import difflib
import fnmatch
import functools
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kprof.cli import tools
from kprof.cli.terminal import reader_has_gone, tolerant
from kprof.cli.usage import UsageError, add_traces, complain
from kprof.tracefile.read.run import open_run

if TYPE_CHECKING:
    from kprof.tracefile.read.events import Entry


def configure(parser: argparse.ArgumentParser) -> None:
    add_traces(parser)
    parser.add_argument(
        "--type",
        action="append",
        default=[],
        help="only this type, trait or slot, as in PushRegionEvent, BeginEvent or push_region",
    )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="GLOB",
        help="only events with this name or pattern, and their ends",
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="go on with new events until the program ends"
    )
    tools.add_argument(parser)
    parser.epilog = "Each filter can be repeated, to keep the events that match any of its values."


def execute(options: argparse.Namespace) -> int:
    from kprof.analysis.findings.data_loss import losses
    from kprof.analysis.names.shorten import may_mean
    from kprof.report.text.events import event_lines
    from kprof.tracefile.read.events import Timeline

    types = tuple(_event_type(word) for words in options.type for word in words.split(","))
    # The exact name too, so that one like a[i] needs no escaping.
    patterns = (f"{fnmatch.translate(name)}|{re.escape(name)}" for name in options.name)
    names = re.compile("|".join(patterns))
    timeline = Timeline(open_run(*options.traces))
    output, shown, status = tolerant(sys.stdout), False, 0

    @functools.lru_cache(maxsize=4096)
    def is_chosen(name: str) -> bool:
        return bool(names.fullmatch(name)) or any(may_mean(shown, name) for shown in options.name)

    def rounds() -> "Iterator[Iterator[Entry]]":
        for entries in timeline.follow(*options.traces) if options.follow else [timeline]:
            yield (
                entry
                for entry in entries
                if (not types or isinstance(entry.event, types))
                and (not options.name or is_chosen(entry.name))
            )
            output.flush()
            if options.follow and reader_has_gone(output):
                raise BrokenPipeError

    if options.tool:
        status = tools.replay(options, (one.event for some in rounds() for one in some))
    else:
        for entries in rounds():
            for line in event_lines(timeline.run, entries):
                output.write(line + "\n")
                shown = True
    output.flush()
    if not (shown or options.tool):
        complain(
            "no event matches the filters" if types or options.name else "the trace has no events"
        )
    for loss in losses(timeline.run, timeline.problems, running=timeline.growing):
        complain(loss["message"])
    return status


def _event_type(word: str) -> type:
    from kprof import events

    def plain(name: str) -> str:
        return name.strip().lower().replace("_", "").replace("-", "").removesuffix("event")

    classes = {
        plain(name): getattr(events, name) for name in events.__all__ if name.endswith("Event")
    }
    if word.strip() and plain(word) in classes:
        found: type = classes[plain(word)]
        return found
    nearest = classes[difflib.get_close_matches(plain(word), classes, 1, 0)[0]]
    raise UsageError(f"no event type is named {word!r}; did you mean {nearest.__name__}?")
