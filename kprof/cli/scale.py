"""kprof scale: run a program on several numbers of threads, and show what speeds up."""

import argparse
import os
import sys
import tempfile
from typing import TYPE_CHECKING

from kprof.cli.report import read_summary
from kprof.cli.terminal import print_canvas, tolerant
from kprof.cli.usage import UsageError, complain, positive
from kprof.common.units import plural
from kprof.launcher import process, record
from kprof.tracefile.directory.claim import Claim

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData

# numba's threads, and those of the libraries under NumPy.
_THREAD_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof scale [options] (script.py | -m module | -- command) [args]"
    add = parser.add_argument
    add(
        "--threads",
        metavar="1,2,4",
        help="the numbers of threads (default: 1, 2, 4 ... up to the cores available)",
    )
    add("--repeat", type=positive, default=1, metavar="N", help="take the median of N runs of each")
    add("--format", choices=("text", "json"), default="text", help="default: text")
    add("--top", type=positive, metavar="N", help="rows in the text")
    record.add_recording_options(parser)
    record.add_program_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    counts = _thread_counts(options.threads, cores)
    command, _ = record.command_of(options)
    if counts[-1] > cores:
        complain(f"only {cores} cores are available, so more threads than that cannot be faster")

    runs: dict[int, list[SummaryData]] = {count: [] for count in counts}
    order = counts * options.repeat  # in turn, so that a drift in the machine's speed hits all
    for number, count in enumerate(order, 1):
        threads = plural(count, "thread")
        complain(f"run {number} of {len(order)}, with {threads}")
        with tempfile.TemporaryDirectory(prefix="kprof-") as folder:
            environment = dict.fromkeys(_THREAD_VARIABLES, str(count))
            # The program's output goes to stderr, since stdout is for the result.
            status = record.record(
                command, Claim(folder, False, ""), options, environment, process.Companion({1: 2})
            )
            if status == 0:
                runs[count].append(read_summary(folder))
        if status != 0:
            complain(f"the program failed with {threads}, so nothing is compared")
            return process.end_like(status)

    from kprof.analysis.scaling import compare
    from kprof.report.json_csv import write_json
    from kprof.report.text.scaling import draw_scaling

    scaling, output = compare(runs), tolerant(sys.stdout)
    if options.format == "json":
        write_json(scaling, output)
    else:
        print_canvas(lambda canvas: draw_scaling(scaling, canvas, options.top), output)
    return 0


def _thread_counts(text: str | None, cores: int) -> list[int]:
    if text is None:
        return sorted({1, max(cores, 2), *(2**power for power in range(cores.bit_length()))})
    try:
        counts = sorted({positive(word.strip()) for word in text.split(",")})
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--threads: {error}; write it like 1,2,4") from None
    if len(counts) < 2:
        raise UsageError("--threads needs two or more counts to compare, as in 1,2,4")
    return counts
