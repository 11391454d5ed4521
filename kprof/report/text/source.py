"""Annotated source, which `kprof lines` and `kprof report --source` print."""

import inspect
import os
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from kprof.analysis.schema import CompiledLoop, Function, Line, SummaryData
from kprof.common import units
from kprof.common.text import location_text, short_path
from kprof.report import hot_lines, loop_verdicts
from kprof.report.canvas import TAB_WIDTH, Canvas, split_cells
from kprof.report.phrases import comma_separated, scope_sentences

#: The lines of each source file in a trace, without their line endings, by the file's path.
Sources: TypeAlias = Mapping[str, Sequence[str]]

TOP_FUNCTIONS = 5
_MAX_WHOLE_LINES = 25  # a longer function is shown in part, unless it was asked for by name
_CONTEXT_LINES = 2  # before and after each hot line of a function that is shown in part
_MIN_SHARE = 0.01  # of the CPU time for a function to be shown, and of a function's for a line
_HOT_SHARE = 0.05  # of the CPU time, for a line to be highlighted
_MAX_WRAPPED_LINES = 3  # for a long line of source that was sampled; others are cut at one
_SHARE_WIDTH = 7
_TIME_WIDTH = 9
_MIN_SOURCE_WIDTH = 10


class Listing(NamedTuple):
    """A sampled function, and its sampled lines."""

    name: str
    file: str | None
    lines: list[Line]
    function: Function | None  # its entry in the summary, if it has one

    @property
    def self_ns(self) -> int:
        """Its own CPU time in nanoseconds, with the libraries that its lines call."""
        if self.lines or not self.function:
            return sum(line["self_ns"] for line in self.lines)
        return self.function["self_ns"]

    @property
    def waiting_ns(self) -> int:
        if self.lines or not self.function:
            return sum(line["waiting_ns"] for line in self.lines)
        return self.function["waiting_ns"]

    @property
    def waiting_for_workers_ns(self) -> int:
        if self.lines or not self.function:
            return sum(line["waiting_for_workers_ns"] for line in self.lines)
        return self.function["waiting_for_workers_ns"]

    @property
    def is_library(self) -> bool:
        return not self.lines and self.function is not None and self.function["library"] is not None


def listings_of(summary: SummaryData) -> list[Listing]:
    """Return every sampled function, costliest first. Libraries' functions come last."""
    functions: defaultdict[tuple[str | None, str], list[Function]] = defaultdict(list)
    for function in summary["functions"]:
        functions[function["file"], function["name"]].append(function)
    entries = [item for item in summary["functions"] if not hot_lines.lacks_line_tables(item)]
    entries += hot_lines.functions_without_line_tables(summary)
    listings = {id(item): Listing(item["name"], item["file"], [], item) for item in entries}
    without_entry: dict[tuple[str, str], Listing] = {}
    for line in hot_lines.all_lines(summary):
        key = line["file"], line["function"]
        if owner := _function_of(line, functions[key]):
            listing = listings[id(owner)]
        else:
            listing = without_entry.setdefault(key, Listing(key[1], key[0], [], None))
        listing.lines.append(line)
    # A lambda or a comprehension has no listing if its lines are in that of the function around it.
    kept = [
        item
        for item in listings.values()
        if item.lines or not (item.function and item.function["has_lines"])
    ]
    return sorted(
        [*kept, *without_entry.values()],
        key=lambda item: (
            item.is_library,
            -hot_lines.cost_ns(summary, item),
        ),
    )


def _function_of(line: Line, namesakes: Iterable[Function]) -> Function | None:
    """Return the function that holds `line`, among those that share its file and name."""
    return max(
        (function for function in namesakes if function["has_lines"]),
        key=lambda function: (
            (function["line"] or 0) <= line["line"],
            function["line"] or 0,
            function["compiled"] == line["compiled"],
        ),
        default=None,
    )


class SourcePrinter:
    """Draws the annotated source of one summary on a canvas."""

    def __init__(self, summary: SummaryData, sources: Sources, canvas: Canvas) -> None:
        self._summary = summary
        self._sources = sources
        self._canvas = canvas
        self._lines: defaultdict[tuple[str, int], list[Line]] = defaultdict(list)  # by location
        for line in summary["lines"]:
            self._lines[line["file"], line["line"]].append(line)

    def draw_heading(self) -> None:
        """Draw the filter, and say what the columns mean."""
        for sentence in scope_sentences(self._summary):
            self._canvas.paragraph(sentence, "cyan")
        self._canvas.paragraph(hot_lines.shares_sentence(self._summary))
        self.draw_legend()

    def draw_legend(self) -> None:
        self._canvas.paragraph(
            "self is the line and the libraries that it calls; total adds the program's own "
            f"functions. {hot_lines.UNCERTAIN_NOTE}",
            "dim",
        )

    def draw_hottest(self, listings: Sequence[Listing], top: int | None) -> None:
        """Draw the first `top` of `listings`, or by default the few that have 1% of the time."""
        summary = self._summary
        listings = [item for item in listings if item.self_ns or item.waiting_ns]
        listings = [item for item in listings if not item.is_library] or listings
        shown = listings[: top or TOP_FUNCTIONS]
        if not top:
            min_ns = hot_lines.sampled_cpu_ns(summary) * _MIN_SHARE
            shown[1:] = [item for item in shown[1:] if item.self_ns + item.waiting_ns >= min_ns]
        for listing in shown:
            self.draw_function(listing, whole=False)
        if omitted := len(listings) - len(shown):
            count = units.plural(omitted, "more function")
            self._canvas.add()
            self._canvas.add((f"({count}: use --top, or give `kprof lines` a name)", "dim"))

    def draw_function(self, listing: Listing, whole: bool) -> None:
        """Draw one function. Unless `whole`, a long one is cut down to its hot lines."""
        self._draw_function_heading(listing)
        if listing.lines and listing.file is not None:
            numbers = self._line_numbers(listing, self._sources.get(listing.file, ()), whole)
            self._draw_lines(listing.file, numbers, listing.lines)
        elif listing.function and hot_lines.lacks_line_tables(listing.function):
            for loop in loop_verdicts.loops_without_lines(
                self._summary, listing.file, listing.name
            ):
                share = hot_lines.share_text(self._summary, loop["self_ns"])
                self._draw_verdict(loop, f"{share.rjust(_SHARE_WIDTH)}  ")
            self._note(
                "Its compiled code has no line numbers. For them, use `kprof run --recompile`."
            )
        elif listing.is_library:
            self._note("The trace has no lines for libraries and native code.")

    def draw_file(self, file: str) -> None:
        """Draw a whole file, and then those of its functions whose lines are unknown."""
        lines = [line for line in hot_lines.all_lines(self._summary) if line["file"] == file]
        self._canvas.add()
        self._canvas.add((self._canvas.fit(file, self._canvas.width), "bold"))
        numbers = {*range(1, len(self._sources.get(file, ())) + 1)}
        if numbers := numbers | {line["line"] for line in lines}:
            self._draw_lines(file, sorted(numbers), lines)
        for listing in listings_of(self._summary):
            if listing.file == file and not listing.lines:
                self.draw_function(listing, whole=True)

    def _draw_function_heading(self, listing: Listing) -> None:
        canvas, function = self._canvas, listing.function
        location = location_text(listing.file, function["line"] if function else None)
        details = [
            canvas.fit_location(location, canvas.width // 2),
            "compiled" if function and function["compiled"] else "",
            canvas.fit(function["library"] or "", canvas.width // 3) if function else "",
        ]
        uncertain = bool(not listing.lines and function and function["uncertain"])
        if share := hot_lines.share_text(self._summary, listing.self_ns, uncertain):
            details.append(f"self {units.duration(listing.self_ns)} ({share})")
        if function and function["total_ns"] > listing.self_ns:
            details.append(f"total {units.duration(function['total_ns'])}")
        if listing.waiting_ns:
            details.append(f"waited {units.duration(listing.waiting_ns)}")
        canvas.add()
        name = canvas.fit(listing.name, canvas.width // 2)
        canvas.paragraph(comma_separated(details), prefix=(f"{name}: ", "bold"), indent=2)

    def _line_numbers(self, listing: Listing, text: Sequence[str], whole: bool) -> list[int]:
        """Return the numbers of the lines to show of a function whose file has the lines `text`."""
        sampled = {line["line"] for line in listing.lines}
        first = listing.function["line"] if listing.function else None
        extent = _extent(listing.name, first, text)
        # A module's lines include those of its functions, which have listings of their own.
        is_short = len(extent) <= _MAX_WHOLE_LINES and listing.name != "<module>"
        if not text or (extent and (whole or is_short)):
            return sorted(sampled.union(extent))
        min_ns = 0 if whole else (listing.self_ns + listing.waiting_ns) * _MIN_SHARE
        hot = {
            line["line"]
            for line in listing.lines
            if line["total_ns"] + line["waiting_ns"] >= min_ns
        } or sampled
        loops = (each for each in self._summary["compiled_loops"] if each["file"] == listing.file)
        hot |= {loop["line"] for loop in loops if loop["line"] and hot.intersection(loop["lines"])}
        context = {
            number
            for line in hot - {0}
            for number in range(line - _CONTEXT_LINES, line + _CONTEXT_LINES + 1)
            if number in (extent or range(1, len(text) + 1))
        }
        if listing.name == "<module>":
            context -= self._lines_of_functions(listing.file, context, text)
        numbers = hot | context
        # A single line takes no more room than the ellipsis that would replace it.
        return sorted(numbers | {n + 1 for n in context if n + 2 in context})

    def _lines_of_functions(
        self, file: str | None, numbers: Iterable[int], text: Sequence[str]
    ) -> set[int]:
        """Return those of the line `numbers` that are inside a sampled function of `file`."""
        names = {
            function["line"]: function["name"]
            for function in self._summary["functions"]
            if function["file"] == file and function["line"] and "<" not in function["name"]
        }
        inside = set()
        for number in numbers:
            first = max((line for line in names if line <= number), default=None)
            if first and number in _extent(names[first], first, text):
                inside.add(number)
        return inside

    def _draw_lines(self, file: str, numbers: Sequence[int], lines: Sequence[Line]) -> None:
        """Draw the lines of `file` that have the `numbers`.

        Line 0 stands for those of `lines` that have no number, and is drawn last.
        """
        canvas = self._canvas
        numbers = sorted(numbers, key=lambda number: number == 0)
        by_number = {number: self._lines[file, number] for number in numbers}
        by_number[0] = [line for line in lines if not line["line"]]
        texts = self._dedented_texts(file, numbers)
        has_waiting = any(line["waiting_ns"] for entries in by_number.values() for line in entries)
        number_width = max(len(str(max(numbers))), len("line")) + 2

        def margin(own: str, total: str, waiting: str, number: str) -> str:
            waiting = waiting.rjust(_TIME_WIDTH) if has_waiting else ""
            shares = own.rjust(_SHARE_WIDTH) + total.rjust(_SHARE_WIDTH + 1)
            return f"{shares}{waiting}{number.rjust(number_width)}  "

        canvas.add((margin("self", "total", "waiting", "line").rstrip(), "dim"))
        for index, number in enumerate(numbers):
            if index and number and numbers[index - 1] != number - 1:
                canvas.add((margin("", "", "", canvas.glyphs.ellipsis).rstrip(), "dim"))
            entries = by_number[number]
            times = margin(*hot_lines.time_cells(self._summary, entries), str(number or "-"))
            text = texts[number] if number else "(compiled code on no single line)"
            self._draw_line(times, text, entries)
            for loop in loop_verdicts.loops_starting_at(self._summary, file, number):
                indent = min(len(text) - len(text.lstrip()) + 2, canvas.width // 8)
                self._draw_verdict(loop, " " * (len(times) + indent))
        if file not in self._sources:
            self._note(f"The trace does not have the source of {short_path(file)}.")

    def _draw_line(self, margin: str, text: str, entries: Sequence[Line]) -> None:
        """Draw a line of source after `margin`, and the native functions of its `entries`."""
        canvas, style = self._canvas, self._style(entries)
        width = max(canvas.width - len(margin), _MIN_SOURCE_WIDTH)
        indent = min(len(text) - len(text.lstrip()) + 2, width // 4)
        padding = " " * (len(margin) + indent)
        shown = canvas.fit_source(text, width * _MAX_WRAPPED_LINES)
        first, *others = split_cells(shown, width) or [""]
        if not entries or not others:
            canvas.add((margin, style), (canvas.fit_source(text, width), style))
        else:
            canvas.add((margin, style), (first, style))
            rest = canvas.fit_source("".join(others), (width - indent) * (_MAX_WRAPPED_LINES - 1))
            for part in split_cells(rest, width - indent):
                canvas.add((padding + part, style))
        for line in entries:
            native = hot_lines.native_text(line["native"], line["self_ns"])
            if native and not line["uncertain"]:
                canvas.add((padding + canvas.fit_details(native, width - indent), "magenta"))

    def _draw_verdict(self, loop: CompiledLoop, prefix: str) -> None:
        """Say whether a loop ran vector or scalar code, and why."""
        text, style = loop_verdicts.verdict_text(loop), "green" if loop["vector"] else "yellow"
        prefix = prefix[: self._canvas.width // 2]
        self._canvas.paragraph(text, style, prefix=(prefix, ""), indent=len(prefix))

    def _dedented_texts(self, file: str, numbers: Iterable[int]) -> dict[int, str]:
        """Return the text of each numbered line, without the indentation that they all share."""
        source = self._sources.get(file, ())
        texts = {
            number: source[number - 1].expandtabs(TAB_WIDTH) if 0 < number <= len(source) else ""
            for number in numbers
        }
        indents = (len(text) - len(text.lstrip(" ")) for text in texts.values() if text.strip())
        shared = min(indents, default=0)
        return {number: text[shared:] for number, text in texts.items()}

    def _style(self, entries: Sequence[Line]) -> str:
        if not entries:
            return "dim"
        self_ns = sum(line["self_ns"] for line in entries)
        return "bold" if self_ns >= hot_lines.sampled_cpu_ns(self._summary) * _HOT_SHARE else ""

    def _note(self, text: str) -> None:
        self._canvas.paragraph(text, "dim", prefix=("  ", ""), indent=2)


def draw_source_section(
    summary: SummaryData, sources: Sources, canvas: Canvas, top: int | None
) -> None:
    """Draw the hottest functions, to follow the text report, or say why there are none."""
    canvas.add()
    canvas.add(("Source", "bold"))
    if not hot_lines.hot_spots(summary):
        canvas.paragraph(hot_lines.no_lines_sentence(summary))
        return
    printer = SourcePrinter(summary, sources, canvas)
    printer.draw_legend()
    printer.draw_hottest(listings_of(summary), top)


def _extent(name: str, first: int | None, text: Sequence[str]) -> range:
    """Return the line numbers of the function that starts at line `first`. Empty means unknown."""
    if name == "<module>":
        return range(1, len(text) + 1)
    if not first or first > len(text):
        return range(0)
    if not text[first - 1].lstrip().startswith(("@", "def ", "async ", "class ")):
        return range(0)  # a lambda or a comprehension
    try:
        block = inspect.getblock([f"{line}\n" for line in text[first - 1 :]])
    except (tokenize.TokenError, SyntaxError, ValueError, SystemError):  # it is not valid Python
        return range(0)
    return range(first, first + len(block))


def matching_files(files: Iterable[str], wanted: str) -> list[str]:
    """Return those of `files` whose paths end with `wanted`, in whole components."""
    suffix = os.path.normpath(wanted)
    exact = {wanted, os.path.abspath(wanted)}
    matches = [file for file in files if file in exact or f"/{file}".endswith(f"/{suffix}")]
    return sorted(matches)


def matching_functions(listings: Iterable[Listing], wanted: str) -> list[Listing]:
    """Return the functions that `wanted` names, as "step", "Solver.step" or "heat.Solver.step"."""

    def qualified_name(listing: Listing) -> str:
        module = os.path.splitext(listing.file or "")[0].removesuffix("/__init__")
        return f".{module.replace('/', '.')}.{listing.name}".replace("::", ".")

    suffix = "." + wanted.replace("::", ".")
    matches = [listing for listing in listings if qualified_name(listing).endswith(suffix)]
    return [listing for listing in matches if not listing.is_library] or matches
