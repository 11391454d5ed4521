"""kprof events: list a recorded run's events, in time order."""

import argparse
import difflib
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from kprof.cli import flags
from kprof.cli.terminal import escaping_stdout, is_broken_pipe
from kprof.cli.usage import UsageError
from kprof.common.console import print_notice
from kprof.tracefile import layout as fmt

if TYPE_CHECKING:
    from kprof.tracefile.read.events import Entry, EventStream


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_traces(parser)
    parser.add_argument(
        "--type",
        action="append",
        default=[],
        help="keep only events of this type: a class such as PushRegionEvent, a base class such "
        "as BeginEvent, or a callback name such as push_region",
    )
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="GLOB",
        help="keep only events with this name or pattern, and the end events that match them",
    )
    parser.add_argument(
        "-f",
        "--follow",
        action="store_true",
        help="keep printing new events until the program ends",
    )
    flags.add_tools(parser)
    parser.epilog = (
        "Repeat --type or --name to keep the events that match any of the values. "
        "With --tool, the events are passed to the tool instead of being printed."
    )


def execute(arguments: argparse.Namespace) -> int:
    from kprof.analysis.findings.data_loss import losses
    from kprof.events._edges import SpanEdge
    from kprof.report.text.events import event_lines
    from kprof.tracefile.read.events import EventStream
    from kprof.tracefile.read.present import as_of_now

    traces = flags.select_repeats(arguments.traces, following=arguments.follow)
    types = tuple(_event_type(name) for names in arguments.type for name in names.split(","))
    matches_name = _name_matcher(arguments.name)
    timeline = EventStream(flags.open_traces(traces))
    flags.require_timeline(timeline.run)
    output = escaping_stdout()

    last_passed = False  # whether the latest event passed the filters

    def select(entry: "Entry") -> "Entry | None":
        """Return the entry if it passes the filters.

        A tool that takes whole spans needs every edge. An edge comes just after its event, and is
        marked as selected if that event passed.
        """
        nonlocal last_passed
        if type(entry.event) is SpanEdge:
            passed = last_passed
            if entry.category == fmt.LOOP:  # it has no event
                passed = not types and (not arguments.name or matches_name(entry.name))
            return entry if passed else entry._replace(event=entry.event._replace(selected=False))
        last_passed = (not types or isinstance(entry.event, types)) and (
            not arguments.name or matches_name(entry.name)
        )
        return entry if last_passed else None

    def selected_groups() -> "Iterator[Iterator[Entry]]":
        """Yield the entries that pass the filters: all at once, or, with --follow, as they come."""
        groups = timeline.follow(*traces) if arguments.follow else [timeline]
        for entries in groups:
            yield filter(None, map(select, entries))
            output.flush()
            if arguments.follow and is_broken_pipe(output):
                raise BrokenPipeError

    status = 0
    if arguments.tool:
        selected = (entry for entries in selected_groups() for entry in entries)
        status = _replay_to_tools(timeline, selected, arguments)
        output.flush()
    else:
        printed_any = False
        for entries in selected_groups():
            for line in event_lines(timeline.run, entries):
                output.write(line + "\n")
                printed_any = True
        if not printed_any:
            is_filtered = types or arguments.name
            print_notice(
                "no event matches the filters" if is_filtered else "the trace has no events"
            )
    for loss in losses(as_of_now(timeline.run), timeline.problems, running=timeline.growing):
        print_notice(loss["message"])
    for notice in timeline.folding_notices:
        print_notice(notice)
    return status


def _replay_to_tools(
    stream: "EventStream", entries: "Iterable[Entry]", arguments: argparse.Namespace
) -> int:
    """Return the exit status, which is 1 if a tool failed."""
    from kprof.launcher import tools

    chosen = tools.find_tools(arguments.tool)
    os.environ.update(tools.argument_variables(chosen, arguments.tool_args))
    return 0 if tools.replay(stream, entries, chosen) else 1


def _name_matcher(globs: list[str]) -> Callable[[str], bool]:
    """Return a function that says whether an event's name matches any value of `--name`.

    A value matches as a pattern; as an exact name, so that one like a[i] needs no escaping; or as
    the shortened form of the name that a report shows.
    """
    from kprof.analysis.names.shorten import could_be_shown_as

    pattern = re.compile("|".join(f"{fnmatch.translate(glob)}|{re.escape(glob)}" for glob in globs))

    @functools.lru_cache(maxsize=4096)
    def matches(name: str) -> bool:
        return bool(pattern.fullmatch(name)) or any(could_be_shown_as(glob, name) for glob in globs)

    return matches


def _event_type(word: str) -> type:
    """Return the event class that a value of `--type` names."""
    from kprof import events

    def normalized(name: str) -> str:
        return name.strip().lower().replace("_", "").replace("-", "").removesuffix("event")

    classes: dict[str, type] = {
        normalized(name): getattr(events, name) for name in events.__all__ if name.endswith("Event")
    }
    key = normalized(word)
    if word.strip() and key in classes:  # the key of the class Event is "", too
        return classes[key]
    (most_similar_name,) = difflib.get_close_matches(key, classes, n=1, cutoff=0)
    raise UsageError(
        f"no event type is named {word!r}; did you mean {classes[most_similar_name].__name__}?"
    )
