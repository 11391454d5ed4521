"""What a run's `--only` and `--exclude` left out, and which of their patterns matched nothing."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from kprof.analysis.schema import Finding, RecordedSelection, SummaryData, finding
from kprof.tracefile.read.run import Run
from kprof.tracefile.selection import Selection, matches, noted_names


def describe(run: Run, metadata: Sequence[Mapping[str, str]]) -> RecordedSelection | None:
    """Return the summary's `selection`. `metadata` has that of each of the run's processes."""
    selections = [Selection.from_header(process.header.meta) for process in run.processes]
    only = sorted({pattern for each in selections for pattern in each.only})
    exclude = sorted({pattern for each in selections for pattern in each.exclude})
    if not (only or exclude):
        return None
    noted = {
        (selection, *label)
        for selection, process_metadata in zip(selections, metadata, strict=True)
        for label in noted_names(process_metadata)
    }
    return RecordedSelection(
        only=only,
        exclude=exclude,
        left_out=sorted({name for each, kind, name in noted if not each.includes(kind, name)}),
        unmatched=[
            pattern
            for pattern in dict.fromkeys(only + exclude)
            if not any(matches(pattern, category, name) for _, category, name in noted)
        ],
    )


def findings(summary: SummaryData) -> Iterator[Finding]:
    """Yield a warning for each pattern that matched nothing."""
    selection = summary["selection"]
    if selection is None or not selection["unmatched"]:
        return
    from difflib import get_close_matches

    names = {row["name"] for row in summary["rows"] if row["kind"] != "compile"}
    names |= {*selection["left_out"], *(mark["name"] for mark in summary["marks"])}
    for pattern in selection["unmatched"]:
        flag = "--only" if pattern in selection["only"] else "--exclude"
        word = pattern.strip("*")
        containing = sorted((name for name in names if word in name), key=lambda n: (len(n), n))
        similar = containing or get_close_matches(word, sorted(names), n=1)
        advice = (
            f'Did you mean "{similar[0]}"?'
            if similar
            else "Record without it to see the names, and put quotes around it in a shell."
        )
        verb = "has matched no name yet" if summary["running"] else "matched no name"
        message = (
            f"{flag} {shlex.quote(pattern)} {verb}. A pattern must match the whole name of a span "
            f"or a mark; * stands for any text. {advice}"
        )
        yield finding("unmatched-pattern", "warning", "", message, pattern=pattern)
