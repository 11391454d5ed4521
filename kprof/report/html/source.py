"""The data for the page's annotated source, from the files that are saved in the trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from kprof.analysis.lines.sources import MAX_LINE_LENGTH, source_lines
from kprof.analysis.lines.stack_tree import StackTree
from kprof.analysis.schema import Line, SummaryData
from kprof.common import units
from kprof.common.text import short_path
from kprof.report import hot_lines, loop_verdicts
from kprof.report.canvas import TAB_WIDTH
from kprof.report.html.content import display_text

MAX_CHARACTERS = 4_000_000
_MAX_FILES = 500
_CONTEXT_LINES = 10  # before and after a line, in a file that does not fit whole
_NO_SOURCE_NOTE = (
    "The trace holds no source. It is saved when lines are sampled: by kprof run without "
    "--no-lines, or by record(lines=True)."
)


class AnnotatedSource:
    """Those of the `saved` files that a finding, a sampled line, a row or a frame refers to."""

    def __init__(self, summary: SummaryData, stacks: StackTree, saved: Mapping[str, bytes]) -> None:
        self._summary = summary
        #: The files and lines that the page can lead to, most important first.
        self._places = list(
            dict.fromkeys(
                (file, line or 1)
                for file, line in _places(summary, stacks)
                if file is not None and file in saved
            )
        )
        paths = list(dict.fromkeys(file for file, _ in self._places))
        self._file_count = len(paths)
        #: The number by which the page's other data refers to each file, by its path.
        self.ids = {path: number for number, path in enumerate(paths[:_MAX_FILES])}
        self._texts = {path: source_lines(saved[path]) for path in self.ids}
        self._notes = _notes(summary)
        self._sampled: defaultdict[tuple[str, int], list[Line]] = defaultdict(list)
        for line in summary["lines"]:
            self._sampled[line["file"], line["line"]].append(line)
        self._self_ns = Counter[str]()
        for line in hot_lines.all_lines(summary):
            self._self_ns[line["file"]] += line["self_ns"]
        for function in hot_lines.functions_without_line_tables(summary):
            self._self_ns[function["file"] or ""] += function["self_ns"]

    def data(self, max_characters: int) -> dict[str, Any]:
        """Return the files, in the order of their ids, with at most that much text in all."""
        chosen = self._choose_lines(max_characters)
        whole = sum(len(chosen[path]) == len(text) for path, text in self._texts.items())
        note = "" if self.ids else _NO_SOURCE_NOTE
        if cut := self._file_count - whole:
            note = (
                f"To keep this page small, it has only the hottest parts, or none, of "
                f"{units.plural(cut, 'file')}. `kprof lines TRACE FILE` prints a whole one."
            )
        files = [self._file_data(path, sorted(chosen[path])) for path in self.ids]
        return {"files": files, "note": note}

    def _choose_lines(self, max_characters: int) -> dict[str, set[int]]:
        """Choose the lines around each place, and then whole files, as far as there is room."""
        chosen: dict[str, set[int]] = {path: set() for path in self.ids}
        excerpts = [
            (path, range(max(line - _CONTEXT_LINES, 1), line + _CONTEXT_LINES + 1))
            for path, line in self._places
            if path in self.ids
        ]
        whole_files = [(path, range(1, len(text) + 1)) for path, text in self._texts.items()]
        for path, numbers in excerpts + whole_files:
            text = self._texts[path]
            new = [n for n in numbers if n <= len(text) and n not in chosen[path]]
            size = sum(min(len(text[number - 1]), MAX_LINE_LENGTH) + 1 for number in new)
            if size <= max_characters:
                max_characters -= size
                chosen[path].update(new)
        return chosen

    def _file_data(self, path: str, numbers: list[int]) -> dict[str, Any]:
        text = self._texts[path]
        excerpts: list[tuple[int, list[str]]] = []  # the first line's number, and the lines
        for number in numbers:
            if not excerpts or excerpts[-1][0] + len(excerpts[-1][1]) != number:
                excerpts.append((number, []))
            line = text[number - 1][: 2 * MAX_LINE_LENGTH].expandtabs(TAB_WIDTH)
            excerpts[-1][1].append(display_text(line, MAX_LINE_LENGTH))
        return {
            "name": display_text(short_path(path)),
            "path": display_text(path),
            "share_text": hot_lines.share_text(self._summary, self._self_ns[path]),
            "line_count": len(text),
            "excerpts": excerpts,
            "times": {
                number: self._times(self._sampled[path, number])
                for number in numbers
                if (path, number) in self._sampled
            },
            "notes": {n: self._notes[path, n] for n in numbers if (path, n) in self._notes},
        }

    def _times(self, entries: list[Line]) -> dict[str, Any]:
        cells = hot_lines.time_cells(self._summary, entries)
        return {"cells": cells, "self_ns": sum(line["self_ns"] for line in entries)}


def _places(summary: SummaryData, stacks: StackTree) -> Iterator[tuple[str | None, int | None]]:
    """Yield the files and lines that the page refers to, most important first."""
    spots = hot_lines.hot_spots(summary)
    yield from ((spot.file, spot.line) for spot in spots[:1])
    yield from ((finding["file"], finding["line"]) for finding in summary["findings"])
    yield from ((spot.file, spot.line) for spot in spots)
    yield from ((row["file"], row["line"]) for row in summary["rows"])
    yield from ((frame.file, frame.line or frame.first_line) for frame in stacks.frames)


def _notes(summary: SummaryData) -> dict[tuple[str | None, int | None], list[tuple[str, str]]]:
    """Return the notes to show under the source, by file and line. Each is a CSS class and text."""
    notes: defaultdict[tuple[str | None, int | None], list[tuple[str, str]]] = defaultdict(list)

    def add(file: str | None, line: int | None, style: str, text: str) -> None:
        if text:
            notes[file, line].append((style, display_text(text)))

    for line in summary["lines"]:
        if not line["uncertain"]:
            native = hot_lines.native_text(line["native"], line["self_ns"])
            add(line["file"], line["line"], "native", native)
    for loop in summary["compiled_loops"]:
        add(
            loop["file"],
            loop["line"],
            loop_verdicts.verdict(loop),
            loop_verdicts.verdict_text(loop),
        )
    first_lines = {(each["file"], each["name"]): each["line"] for each in summary["functions"]}
    for line in hot_lines.all_lines(summary):
        if not line["line"]:
            share = hot_lines.share_text(summary, line["self_ns"], line["uncertain"])
            first_line = first_lines.get((line["file"], line["function"]))
            add(line["file"], first_line, "plain", f"{share} in compiled code on no single line")
    for function in hot_lines.functions_without_line_tables(summary):
        share = hot_lines.share_text(summary, function["self_ns"], function["uncertain"]) or "0%"
        text = f"{share} in this function, which has {hot_lines.RECOMPILE_HINT}"
        add(function["file"], function["line"], "plain", text)
        for loop in loop_verdicts.loops_without_lines(summary, function["file"], function["name"]):
            verdict = loop_verdicts.verdict(loop)
            add(function["file"], function["line"], verdict, loop_verdicts.verdict_text(loop))
    return notes
