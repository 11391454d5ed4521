"""kprof diff: compare two runs, and tell a regression from noise."""

import argparse
import contextlib
import math
import os
import shlex
from typing import TYPE_CHECKING

from kprof.cli import flags
from kprof.cli.report import limit_blas_threads, read_summary
from kprof.cli.terminal import escaping_stdout, print_canvas
from kprof.cli.usage import ERROR_STATUS, UsageError
from kprof.common.console import print_notice
from kprof.common.units import exact_duration
from kprof.tracefile.directory import folder

if TYPE_CHECKING:
    from kprof.analysis.diff.compare import Comparison
    from kprof.analysis.diff.inputs import DiffInput
    from kprof.analysis.schema import Narrowing

_DEFAULT_METRIC = "total"
_STATUS_BY_VERDICT = {"regressed": 1, "invalid": ERROR_STATUS}  # with --fail-above; otherwise 0
_HEAD_BYTES = 4096  # enough to see that a huge file is not JSON, without reading it all


def configure(parser: argparse.ArgumentParser) -> None:
    limit_blas_threads()
    from kprof.analysis.diff.metrics import metric_phrases

    phrases = metric_phrases()
    metrics = ", ".join(
        name if name == phrase else f"{name} ({phrase})" for name, phrase in phrases.items()
    )
    add = parser.add_argument
    add(
        "old",
        metavar="OLD",
        help="the run before the change: a trace, or a summary from `kprof report --format json`",
    )
    add("new", metavar="NEW", help="the run after the change, in either form")
    add(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with status 1 if a row rose by more than this, and by more than noise explains",
    )
    add(
        "--metric",
        type=_metric_name,
        choices=tuple(phrases),
        default=_DEFAULT_METRIC,
        metavar="METRIC",
        help=f"what to compare: {metrics}; the default is {_DEFAULT_METRIC}".replace("%", "%%"),
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="compare only the rows with this name or pattern, however small they are (repeatable)",
    )
    flags.add_text_or_json(parser)
    flags.add_top(parser)
    flags.add_filter(parser)
    parser.epilog = (
        "Record both runs with `kprof run --repeat 5`, so that their noise can be measured. "
        "To compare memory, record them with --memory."
    )


def execute(arguments: argparse.Namespace) -> int:
    from kprof.analysis.diff.compare import compare

    span_filter = flags.filter_of(arguments)
    old = _read_input(arguments.old, span_filter)
    new = _read_input(arguments.new, span_filter)
    if old.narrowing != new.narrowing:
        raise UsageError(
            f"{old.path} was summarised with {_as_flags(old.narrowing)}, and {new.path} with "
            f"{_as_flags(new.narrowing)}; use the same for both"
        )
    comparison = compare(old, new, arguments.metric, arguments.fail_above, arguments.only)
    try:
        _write(comparison, arguments)
    except BrokenPipeError:  # `main` would return 0, and so turn a regression into a pass
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if arguments.fail_above is None:
        return 0
    return _STATUS_BY_VERDICT.get(comparison["verdict"], 0)


def _write(comparison: "Comparison", arguments: argparse.Namespace) -> None:
    from kprof.report.json_csv import write_json
    from kprof.report.text.comparison import conclusion, draw_comparison

    output = escaping_stdout()
    is_json = arguments.format == "json"
    if is_json:
        write_json(comparison, output)
    else:
        print_canvas(lambda canvas: draw_comparison(comparison, canvas, arguments.top), output)
    output.flush()
    # A person may not see stdout: JSON is read by a program, and a CI check often discards its
    # output. So what they need to know is also printed to stderr.
    is_check = arguments.fail_above is not None
    for finding in comparison["findings"]:
        if is_json or (is_check and finding["severity"] == "error"):
            print_notice(finding["message"])
    if is_json and comparison["verdict"] != "passed":
        print_notice(conclusion(comparison))


def _read_input(path: str, span_filter: "Narrowing | None") -> "DiffInput":
    """Read a trace, applying the filter, or a JSON summary, which must already have that filter."""
    from kprof.analysis.diff.inputs import input_from_json, input_from_summary

    if os.path.isdir(path) or (os.path.isfile(path) and folder.has_magic(path)):
        return input_from_summary(path, read_summary([path], span_filter))
    try:
        # Read it only once, because it may be a pipe, as from <(git show main:baseline.json).
        with open(path, "rb") as file:
            content = file.read(_HEAD_BYTES)
            if b"{" in content:
                content += file.read()
        saved = input_from_json(path, content)
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give a trace or a JSON summary"
        raise UsageError(message) from None
    if span_filter is not None and saved.narrowing != span_filter:
        wanted_flags = _as_flags(span_filter)
        raise UsageError(
            f"{path} was summarised with {_as_flags(saved.narrowing)}, and only a trace can be "
            f"filtered; save it again with `kprof report TRACE {wanted_flags} -o FILE.json`"
        )
    return saved


def _as_flags(span_filter: "Narrowing | None") -> str:
    """Return the flags that choose a filter, for a message."""
    if span_filter is None:
        return "no --within, --skip-first, --from or --to"
    words = []
    if span_filter["within"] is not None:
        words += ["--within", span_filter["within"]]
    if span_filter["skip_first"]:
        words += ["--skip-first", str(span_filter["skip_first"])]
    if "from_ns" in span_filter:
        words += ["--from", exact_duration(span_filter["from_ns"])]
    if (to_ns := span_filter.get("to_ns")) is not None:
        words += ["--to", exact_duration(to_ns)]
    return shlex.join(words)


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        value = float(text.removesuffix("%"))
        if 0 <= value < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more, such as 10")


def _metric_name(text: str) -> str:
    """Accept a metric's key in the summary too, such as total_ns or peak_bytes."""
    from kprof.analysis.diff.metrics import metric_phrases

    name = text.lower().replace("-", "_")
    if name in metric_phrases():
        return name
    return name.removesuffix("_ns").removesuffix("_time").removesuffix("_bytes")
