"""kprof lines: print the source, with the time of each line."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kprof.cli import flags
from kprof.cli.report import read_sources, read_summary
from kprof.cli.terminal import escaping_stdout, print_canvas
from kprof.cli.usage import UsageError
from kprof.common.text import quoted, short_path, visible

if TYPE_CHECKING:
    from kprof.report.canvas import Canvas

_MAX_SUGGESTIONS = 3
_MAX_SUGGESTION_LENGTH = 80


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a trace folder, or one file in it")
    parser.add_argument(
        "target",
        nargs="?",
        metavar="FILE | FUNCTION",
        help="print all of this file, named by the end of its path, or of this function, named as "
        "step or Solver.step (default: the hottest functions)",
    )
    parser.add_argument(
        "--top", type=flags.positive_int, metavar="N", help="print the N hottest functions"
    )
    flags.add_filter(parser)


def execute(arguments: argparse.Namespace) -> int:
    summary = read_summary([arguments.trace], flags.filter_of(arguments), for_text=True)
    from kprof.report import hot_lines
    from kprof.report.text import source
    from kprof.report.text.findings import draw_finding

    if not hot_lines.hot_spots(summary):
        raise UsageError(hot_lines.no_lines_sentence(summary))
    sources = read_sources([arguments.trace])
    listings = source.listings_of(summary)
    target, top = arguments.target, arguments.top
    files: list[str] = []
    if target is not None:
        own_files = {item.file for item in listings if item.file and not item.is_library}
        files = source.matching_files({*own_files, *sources}, target)
        if files:
            listings = [item for item in listings if item.file in files]
        elif functions := source.matching_functions(listings, target):
            listings = functions
        else:
            names = [item.name for item in listings if not item.is_library]
            names = [*names, *map(short_path, sorted(own_files))]
            raise UsageError(_no_match_message(target, names or [item.name for item in listings]))

    def draw(canvas: "Canvas") -> "Canvas":
        printer = source.SourcePrinter(summary, sources, canvas)
        printer.draw_heading()
        for finding in summary["findings"]:
            if finding["severity"] == "error":
                draw_finding(finding, canvas)
        if target is None or (files and top):
            printer.draw_hottest(listings, top)
        elif files:
            for file in files:
                printer.draw_file(file)
        else:
            for listing in listings[:top]:
                printer.draw_function(listing, whole=True)
        return canvas

    print_canvas(draw, escaping_stdout())
    return 0


def _no_match_message(target: str, names: Sequence[str]) -> str:
    """Say that nothing is called `target`, and suggest the nearest of `names`."""
    from difflib import SequenceMatcher

    def similarity(name: str) -> float:
        forms = (name, name.rpartition(".")[2])  # a method is also known without its class
        return max(SequenceMatcher(None, target, form).ratio() for form in forms)

    unique = dict.fromkeys(name[:_MAX_SUGGESTION_LENGTH] for name in names)
    nearest = sorted(unique, key=similarity, reverse=True)[:_MAX_SUGGESTIONS]
    return (
        f"no sampled file or function is called {quoted(target)}; the nearest names are "
        + ", ".join(map(visible, nearest))
    )
