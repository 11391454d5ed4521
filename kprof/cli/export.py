"""kprof export: write a trace for Perfetto, speedscope, pandas and other tools."""

import argparse
import importlib
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING

from kprof.cli.output import Destination
from kprof.cli.report import spare_blas_threads
from kprof.cli.terminal import is_terminal, progress_bar
from kprof.cli.usage import UsageError, add_traces, complain
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.run import open_run

if TYPE_CHECKING:
    from kprof.analysis.timeline.batches import Piece
    from kprof.report.export.source import Source

# The first ending of each is the usual one.
_ENDINGS = {
    "perfetto": (".pftrace", ".perfetto-trace", ".perfetto", ".pb"),
    "chrome": (".json",),
    "speedscope": (".speedscope.json", ".speedscope"),
    "parquet": (".parquet", ".pq"),
}
_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9, "": 10**9}
_UNITS |= {"min": 60 * 10**9, "h": 3600 * 10**9}
_WORTH_A_BAR = 8 << 20  # bytes of trace


def configure(parser: argparse.ArgumentParser) -> None:
    add_traces(parser)
    parser.add_argument(
        "--format",
        choices=tuple(_ENDINGS),
        help=f"default: what FILE ends in: {_one_of(usual for usual, *_ in _ENDINGS.values())}",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        required=True,
        help="where to write: - is stdout, and a further .gz compresses",
    )
    for flag, text in (("from", "ended before"), ("to", "began after")):
        parser.add_argument(
            f"--{flag}",
            dest=f"{flag}_ns",
            type=_time_ns,
            metavar="T",
            help=f"leave out what {text} this time",
        )
    parser.epilog = (
        "Times are like 1.5s or 200ms, and count from the run's start, as in `kprof events`. "
        "A span that crosses an edge of the window is kept whole."
    )


def execute(options: argparse.Namespace) -> int:
    path, from_ns, to_ns = options.output, options.from_ns, options.to_ns
    if to_ns is not None and to_ns <= (from_ns or 0):
        start = "the run's start" if from_ns is None else f"--from ({_shown(from_ns)})"
        raise UsageError(f"the window is empty: --to ({_shown(to_ns)}) must be later than {start}")
    destination = Destination(path)
    form, compress = options.format or _format_of(path), path.lower().endswith(".gz")
    if form == "parquet" and compress:
        raise UsageError(f"Parquet is compressed already; take the .gz off {path}")
    if form in ("perfetto", "parquet") and destination.is_terminal:
        raise UsageError(f"the {form} format is binary; give -o a file, or use a pipe")
    run = open_run(*options.traces)
    spare_blas_threads()
    encode = _encoder(form)

    from kprof.analysis.timeline.stream import SpanStream, window_of
    from kprof.common import units
    from kprof.report.export.source import Source

    def has_content(piece: "Piece") -> bool:
        moments = [piece.marks, piece.levels] if form in ("perfetto", "chrome") else []
        return any(len(part[0]) for part in [piece.spans, piece.opened, *moments])

    scratch = destination.folder if os.access(destination.folder or "", os.W_OK) else None
    total = 0 if destination.is_terminal else sum(one.header.size for one in run.processes)
    with progress_bar(total, "Exporting", _WORTH_A_BAR) as advance:
        source = Source(SpanStream(run, window_of(run, from_ns, to_ns), advance), scratch)
        found = source.skip_to(has_content)
        if not found and (from_ns, to_ns) != (None, None):
            raise _empty_window(source, from_ns, to_ns)
        with destination.open() as file:
            lots = encode(source)
            size = sum(map(file.write, _gzipped(lots) if compress else lots))
    if not found:
        complain("the trace has no spans")
    elif destination.folder and is_terminal(sys.stderr):
        complain(f"wrote {units.plural(source.spans, 'span')} to {path} ({units.size(size)})")
    for message in source.losses:
        complain(message)
    return 0


def _format_of(path: str) -> str:
    name = path.lower().removesuffix(".gz")
    fits = {end: form for form, ends in _ENDINGS.items() for end in ends if name.endswith(end)}
    if not fits:
        raise UsageError(
            f"cannot tell a format from {path!r}; add --format {_one_of(_ENDINGS)}"
            + ", or use `kprof report` for this one" * name.endswith((".html", ".csv", ".txt"))
        )
    return fits[max(fits, key=len)]  # .speedscope.json ends in .json too


def _one_of(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}"


def _encoder(form: str) -> "Callable[[Source], Iterator[bytes]]":
    if form == "parquet":
        try:
            version = importlib.import_module("pyarrow").__version__
            importlib.import_module("pyarrow.parquet")
        except ImportError as error:
            missing = isinstance(error, ModuleNotFoundError)
            why = "" if missing else f", which fails to load ({error})"
            raise UsageError(f"Parquet needs pyarrow{why}; pip install pyarrow") from None
        if int(version.partition(".")[0]) < 17:
            raise UsageError(f"pyarrow {version} is too old; pip install 'pyarrow>=17'")
    module = importlib.import_module(f"kprof.report.export.{form}")
    encode: Callable[[Source], Iterator[bytes]] = module.encode
    return encode


def _gzipped(lots: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=31)  # higher levels gain little, at twice the time
    yield from map(compressor.compress, lots)
    yield compressor.flush()


def _empty_window(source: "Source", from_ns: int | None, to_ns: int | None) -> UsageError:
    end = "its end" if to_ns is None else _shown(to_ns)
    length = _shown(source.stream.end_ns - source.stream.start_ns)
    message = f"nothing to export from {_shown(from_ns or 0)} to {end} of a run of {length}"
    return UsageError(". ".join([f"{message}; choose another --from or --to", *source.losses]))


def _time_ns(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}) ?(\D*)", text.strip())
    if not found or found[2] not in _UNITS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time; give one like 1.5s or 200ms, in ns, us, ms, s, min or h"
        )
    if (ns := round(Fraction(found[1]) * _UNITS[found[2]])) >= MAX_TIME_NS // 2:
        raise argparse.ArgumentTypeError(f"{text!r} is longer than any run")
    return int(ns)


def _shown(ns: int) -> str:
    """Return a time exactly, in a form that --from takes."""
    unit = next((unit for unit in ("s", "ms", "us") if ns >= _UNITS[unit]), "ns" if ns else "s")
    whole, part = divmod(ns, _UNITS[unit])
    return f"{whole}.{part * 10**9 // _UNITS[unit]:09}".rstrip("0").rstrip(".") + unit
