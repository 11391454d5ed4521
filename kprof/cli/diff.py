"""kprof diff: compare two runs, and tell a regression from noise."""

import argparse
import contextlib
import math
import os
import shlex
import sys
from typing import TYPE_CHECKING

from kprof.cli import narrowing
from kprof.cli.report import read_summary, spare_blas_threads
from kprof.cli.terminal import print_canvas, tolerant
from kprof.cli.usage import UsageError, complain, positive
from kprof.tracefile.directory import folder

if TYPE_CHECKING:
    from kprof.analysis.diff.compare import Comparison
    from kprof.analysis.diff.inputs import DiffInput
    from kprof.analysis.schema import Narrowing

_METRICS = ("total", "self", "p50", "device", "calls", "peak")
_METRIC_HELP = (
    "what to compare: each row's total (the default), own, median or GPU time, or its count; "
    "or peak memory, which needs --memory"
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="a trace, or a summary from `kprof report --format json`")
    add("new", metavar="NEW", help="the same, after the change")
    add(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if a row rose by more than this, and by more than noise explains",
    )
    add("--metric", type=_metric, choices=_METRICS, default="total", help=_METRIC_HELP)
    add(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="only rows with this name or pattern, however small (repeatable)",
    )
    add("--format", choices=("text", "json"), default="text", help="default: text")
    add("--top", type=positive, metavar="N", help="rows in each table of the text")
    narrowing.add_arguments(parser)
    parser.epilog = "Record both with `kprof run --repeat 5`, so that their spread is known."


def execute(options: argparse.Namespace) -> int:
    spare_blas_threads()
    from kprof.analysis.diff.compare import compare

    part = narrowing.of(options)
    old, new = _read(options.old, part), _read(options.new, part)
    if old.narrowing != new.narrowing:
        raise UsageError(
            f"{old.path} was summarised with {_flags(old.narrowing)}, and {new.path} with "
            f"{_flags(new.narrowing)}; use the same for both"
        )
    comparison = compare(old, new, options.metric, options.fail_above, options.only)
    try:
        _write(comparison, options)
    except BrokenPipeError:  # a reader that leaves early must not turn a failure into a pass
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if options.fail_above is None:
        return 0
    return {"regressed": 1, "invalid": 2}.get(comparison["verdict"], 0)


def _write(comparison: "Comparison", options: argparse.Namespace) -> None:
    from kprof.report.json_csv import write_json
    from kprof.report.text.comparison import conclusion, draw_comparison

    output = tolerant(sys.stdout)
    if options.format == "text":
        print_canvas(lambda canvas: draw_comparison(comparison, canvas, options.top), output)
    else:
        write_json(comparison, output)
    output.flush()
    # JSON is for a program, and a gate's output is often thrown away, so tell the person too.
    for finding in comparison["findings"]:
        if options.format == "json" or (
            finding["severity"] == "error" and options.fail_above is not None
        ):
            complain(finding["message"])
    if options.format == "json" and comparison["verdict"] != "passed":
        complain(conclusion(comparison))


def _read(path: str, part: "Narrowing | None") -> "DiffInput":
    from kprof.analysis.diff.inputs import read_side, side_of

    if os.path.isdir(path) or (os.path.isfile(path) and folder.has_magic(path)):
        return side_of(path, read_summary(path, part))
    try:
        with open(path, "rb") as file:  # perhaps a pipe, as from <(git show main:baseline.json)
            start = file.read(4096)  # enough to refuse a huge file of another kind
            side = read_side(path, start + file.read() if b"{" in start else start)
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give a trace or a JSON summary"
        raise UsageError(message) from None
    if part is not None and side.narrowing != part:
        raise UsageError(
            f"{path} was summarised with {_flags(side.narrowing)}, and only a trace can be "
            f"narrowed; save it again with `kprof report TRACE {_flags(part)} -o FILE.json`"
        )
    return side


def _flags(part: "Narrowing | None") -> str:
    if part is None:
        return "no --within or --skip-first"
    words = [] if part["within"] is None else ["--within", part["within"]]
    return shlex.join(words + ["--skip-first", str(part["skip_first"])] * bool(part["skip_first"]))


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text.removesuffix("%"))) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10")


def _metric(text: str) -> str:
    """Take the summary's keys too: total_ns, peak_bytes."""
    name = text.lower().replace("-", "_")
    return name.removesuffix("_ns").removesuffix("_time").removesuffix("_bytes")
