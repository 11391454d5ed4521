"""kprof export: convert a trace for Perfetto, speedscope, pandas and other tools.

Each format is a module of `kprof.report.export`, with a function `encode`.
"""

import argparse
import importlib
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kprof.cli import flags, times
from kprof.cli.output import Destination
from kprof.cli.report import limit_blas_threads
from kprof.cli.terminal import progress_bar
from kprof.cli.usage import UsageError
from kprof.common.console import is_terminal, print_notice
from kprof.common.units import exact_duration

if TYPE_CHECKING:
    from kprof.analysis.timeline.batches import TimelineBatch
    from kprof.analysis.timeline.samples import SampledStacks
    from kprof.report.export.source import ExportSource

# The file extensions of each format. The first is the usual one.
_EXTENSIONS = {
    "perfetto": (".pftrace", ".perfetto-trace", ".perfetto", ".pb"),
    "chrome": (".json",),
    "speedscope": (".speedscope.json", ".speedscope"),
    "parquet": (".parquet", ".pq"),
}
_BINARY_FORMATS = ("perfetto", "parquet")
_FORMATS_WITH_MARKS_AND_MEMORY = ("perfetto", "chrome")
_FORMATS_WITH_SAMPLES = ("perfetto", "speedscope")
_PROGRESS_BAR_MIN_BYTES = 8 << 20  # of trace
_MIN_PYARROW = 17
_GZIP_LEVEL = 1  # higher levels gain little, and take twice the time
_GZIP_WBITS = 16 + zlib.MAX_WBITS  # adding 16 selects the gzip container


def configure(parser: argparse.ArgumentParser) -> None:
    usual_extensions = _join_with_or(extensions[0] for extensions in _EXTENSIONS.values())
    flags.add_traces(parser)
    parser.add_argument(
        "--format",
        choices=tuple(_EXTENSIONS),
        help=f"the output format (default: from the extension of FILE: {usual_extensions})",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        help="the file to write, or - for stdout; add .gz to the name to compress it",
    )
    times.add_window(
        parser, "leave out what ended before this time", "leave out what began after this time"
    )
    parser.add_argument(
        "--within",
        metavar="REGION",
        help="keep only the samples from inside this region or kernel; all spans are still kept",
    )
    parser.epilog = (
        "Write a time like 1.5s or 200ms. Times count from the run's start, as in `kprof events`. "
        "A span that crosses --from or --to is kept whole. The perfetto and speedscope formats "
        "also have the sampled stacks."
    )


def execute(arguments: argparse.Namespace) -> int:
    traces = flags.select_repeats(arguments.traces)
    path = arguments.output
    from_ns, to_ns = arguments.from_ns, arguments.to_ns
    times.check_window(from_ns, to_ns)
    destination = Destination(path)
    output_format = arguments.format or _format_of(path)
    compress = path.lower().endswith(".gz")
    if output_format == "parquet" and compress:
        raise UsageError(f"Parquet is compressed already; take the .gz off {path}")
    if output_format in _BINARY_FORMATS and destination.is_terminal:
        raise UsageError(f"the {output_format} format is binary; give -o a file, or use a pipe")
    has_samples = output_format in _FORMATS_WITH_SAMPLES
    if arguments.within is not None and not has_samples:
        raise UsageError(
            f"--within chooses samples, and the {output_format} format has none; "
            f"use {_join_with_or(_FORMATS_WITH_SAMPLES)}"
        )
    run = flags.open_traces(traces)
    limit_blas_threads()
    flags.require_timeline(run)
    encode = _load_encoder(output_format)

    from kprof.analysis.timeline.samples import SampledStacks
    from kprof.analysis.timeline.stream import SpanStream, window_of
    from kprof.common import units
    from kprof.report.export.source import ExportSource

    def has_content(batch: "TimelineBatch") -> bool:
        tables: list[tuple[Any, ...]] = [batch.spans, batch.opened, batch.samples]
        if output_format in _FORMATS_WITH_MARKS_AND_MEMORY:
            tables += [batch.marks, batch.levels]
        return any(len(table[0]) for table in tables)

    sampled = SampledStacks(run, arguments.within) if has_samples else None
    scratch_folder = None  # the system's temporary folder
    if destination.folder and os.access(destination.folder, os.W_OK):
        scratch_folder = destination.folder
    total_bytes = sum(process.header.size for process in run.processes)
    if destination.is_terminal:
        total_bytes = 0  # so that no progress bar is drawn over the output
    with progress_bar(total_bytes, "Exporting", _PROGRESS_BAR_MIN_BYTES) as on_progress:
        source = ExportSource(
            SpanStream(run, window_of(run, from_ns, to_ns), on_progress, sampled), scratch_folder
        )
        is_empty = not source.skip_to(has_content)
        if is_empty and (from_ns is not None or to_ns is not None):
            raise _empty_window_error(source, from_ns, to_ns)
        with destination.open() as file:
            chunks = encode(source)
            written_bytes = sum(map(file.write, _gzipped(chunks) if compress else chunks))
            if sampled and sampled.within is not None and not source.samples:
                raise _no_samples_error(sampled)  # inside the block, so that no file is left
    if is_empty:
        print_notice("the trace has no spans")
    elif destination.folder and is_terminal(sys.stderr):
        contents = units.plural(source.spans, "span")
        if source.samples:
            contents += f" and {units.plural(source.samples, 'sample')}"
        print_notice(f"wrote {contents} to {path} ({units.size(written_bytes)})")
    for message in filter(None, [*source.losses, source.folding_note]):
        print_notice(message)
    return 0


def _format_of(path: str) -> str:
    name = path.lower().removesuffix(".gz")
    matches = {
        extension: output_format
        for output_format, extensions in _EXTENSIONS.items()
        for extension in extensions
        if name.endswith(extension)
    }
    if matches:
        return matches[max(matches, key=len)]  # the longest, since .speedscope.json ends in .json
    message = f"cannot tell a format from {path!r}; add --format {_join_with_or(_EXTENSIONS)}"
    if name.endswith((".html", ".csv", ".txt")):
        message += ", or use `kprof report` for this one"
    raise UsageError(message)


def _join_with_or(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}"


def _load_encoder(output_format: str) -> "Callable[[ExportSource], Iterator[bytes]]":
    if output_format == "parquet":
        _check_pyarrow()
    module = importlib.import_module(f"kprof.report.export.{output_format}")
    encode: Callable[[ExportSource], Iterator[bytes]] = module.encode
    return encode


def _check_pyarrow() -> None:
    try:
        version = importlib.import_module("pyarrow").__version__
        importlib.import_module("pyarrow.parquet")
    except ModuleNotFoundError:
        raise UsageError("Parquet needs pyarrow; pip install pyarrow") from None
    except ImportError as error:
        message = f"Parquet needs pyarrow, which fails to load ({error}); pip install pyarrow"
        raise UsageError(message) from None
    if int(version.partition(".")[0]) < _MIN_PYARROW:
        raise UsageError(f"pyarrow {version} is too old; pip install 'pyarrow>={_MIN_PYARROW}'")


def _gzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WBITS)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def _empty_window_error(
    source: "ExportSource", from_ns: int | None, to_ns: int | None
) -> UsageError:
    start = exact_duration(from_ns or 0)
    end = "its end" if to_ns is None else exact_duration(to_ns)
    length = exact_duration(source.stream.end_ns - source.stream.start_ns)
    message = f"nothing to export from {start} to {end} of a run of {length}"
    reasons = filter(None, [*source.losses, source.folding_note])
    return UsageError(". ".join([f"{message}; choose another --from or --to", *reasons]))


def _no_samples_error(sampled: "SampledStacks") -> UsageError:
    import difflib

    message = f"there are no samples to export from inside {sampled.within!r}"
    if names := difflib.get_close_matches(sampled.within or "", sampled.span_names, cutoff=0):
        message += f"; there are some from inside {', '.join(map(repr, names))}"
    return UsageError(message)
