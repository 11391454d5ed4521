"""kprof scale: show how a program speeds up as it gets more threads."""

import argparse
import os
import tempfile
from typing import TYPE_CHECKING

from kprof.cli import flags
from kprof.cli.report import read_summary
from kprof.cli.terminal import escaping_stdout, print_canvas
from kprof.cli.usage import UsageError
from kprof.common.console import print_notice
from kprof.common.units import plural
from kprof.launcher.environments import explain_failure
from kprof.launcher.process import ProgramHooks, propagate_status
from kprof.launcher.record import record_run
from kprof.tracefile.directory.claim import Claim

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData

# These set the number of threads for numba, and for the libraries that NumPy uses.
_THREAD_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)
_STDOUT_TO_STDERR = {1: 2}  # for the program, since kprof's stdout is for the result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof scale [options] (script.py | -m module | -- command) [args]"
    parser.add_argument(
        "--threads",
        metavar="1,2,4",
        help="the numbers of threads to try (default: 1, 2, 4 ... up to the cores available)",
    )
    parser.add_argument(
        "--repeat",
        type=flags.positive_int,
        default=1,
        metavar="N",
        help="run N times with each number of threads, and take the median",
    )
    flags.add_text_or_json(parser)
    flags.add_top(parser)
    flags.add_recording_options(parser)
    flags.add_program(parser)
    parser.epilog = (
        "The result goes to stdout, and the program's output to stderr. No trace is kept."
    )


def execute(arguments: argparse.Namespace) -> int:
    cores = _available_cores()
    thread_counts = _thread_counts(arguments.threads, cores)
    program = flags.program_of(arguments)
    options = flags.recording_options_of(arguments)
    if thread_counts[-1] > cores:
        print_notice(
            f"only {cores} cores are available, so more threads than that cannot be faster"
        )

    summaries: dict[int, list[SummaryData]] = {count: [] for count in thread_counts}
    # The counts take turns, so that a drift in the machine's speed affects them all alike.
    schedule = thread_counts * arguments.repeat
    for number, count in enumerate(schedule, 1):
        threads = plural(count, "thread")
        print_notice(f"run {number} of {len(schedule)}, with {threads}")
        with tempfile.TemporaryDirectory(prefix="kprof-") as folder:
            claim = Claim(folder, force=False, force_hint="")
            variables = dict.fromkeys(_THREAD_VARIABLES, str(count))
            status = record_run(
                program.command, claim, options, variables, ProgramHooks(_STDOUT_TO_STDERR)
            )
            if status == 0:
                summaries[count].append(read_summary([folder]))
        if status != 0:
            print_notice(f"the program failed with {threads}, so nothing is compared")
            if status > 0:
                explain_failure(program)
            return propagate_status(status)

    from kprof.analysis.scaling import compare
    from kprof.report.json_csv import write_json
    from kprof.report.text.scaling import draw_scaling

    scaling = compare(summaries)
    output = escaping_stdout()
    if arguments.format == "json":
        write_json(scaling, output)
    else:
        print_canvas(lambda canvas: draw_scaling(scaling, canvas, arguments.top), output)
    return 0


def _available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _thread_counts(text: str | None, cores: int) -> list[int]:
    """Return the numbers of threads in rising order. `text` is the value of `--threads`."""
    if text is None:
        powers_of_two = {2**power for power in range(cores.bit_length())}
        return sorted({1, *powers_of_two, max(cores, 2)})
    try:
        counts = sorted({flags.positive_int(word.strip()) for word in text.split(",")})
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--threads: {error}; write it like 1,2,4") from None
    if len(counts) < 2:
        raise UsageError("--threads needs two or more counts to compare, as in 1,2,4")
    return counts
