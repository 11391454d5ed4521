"""The options of a recording: one table, and the conversions that loop over it.

    flags of `kprof run` and `%%kprof`     add_flags, from_flags
    keywords of `kprof.record()`           from_keywords
    environment variables                  to_environment, from_environment
    descriptions for child processes       encode_for_child, decode_for_child
    settings for Dask workers              inherited_values, with_inherited_values

To add an option, add an entry to `OPTIONS`, a field to `RecordingOptions` and, if `record()`
offers it, a keyword there. A test checks that the three agree.

Every profiled process imports this module, so it must stay cheap to import.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kprof.tracefile.directory import staging
from kprof.tracefile.selection import Selection

if TYPE_CHECKING:
    import argparse

# The front ends that can offer an option.
CLI = "cli"  # `kprof run`, `kprof demo` and `kprof scale`
MAGIC = "magic"  # `%%kprof` and `%kprof`, which call `record()`
RECORD = "record"  # `kprof.record()`
ATTACH = "attach"  # `kprof attach`, which offers those of `CLI` that can start in mid-run

# The kinds of worker that can inherit an option.
CHILD_PROCESSES = "child processes"  # subprocesses, and workers of multiprocessing and executors
DASK_WORKERS = "Dask workers"  # those that send their records through the scheduler

FORCED_FENCE_NAME = "kprof --fence"  # of the fence that the option adds after each GPU launch

DEFAULT_RATE = 250  # _native/lib/sampler.h has the same two rates
_MAX_RATE = 10_000
DEFAULT_MAX_SIZE = 4 << 30
_MIN_SIZE = 16 << 10
_MAX_SIZE = 1 << 62
_SIZE_PREFIXES = "KMGT"


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as 500M or 1.5GiB. Only kB, MB, GB and TB are decimal.

    `parse_size` in _native/lib/kokkos/standalone.c does the same for programs without Python.
    """
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?B?)|B?)\s*", str(size).upper(), re.ASCII)
    if not match:
        raise ValueError(f"{size!r} is not a size; write it like 500M or 2GiB")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "B" else 1024
    scale = base ** (_SIZE_PREFIXES.index(prefix) + 1) if prefix else 1
    count = int(min(float(number) * scale, _MAX_SIZE))
    if count < _MIN_SIZE:
        raise ValueError(
            f"a size limit of {count} bytes leaves no room for events; give 16K or more"
        )
    return count


def parse_rate(rate: int | str) -> int:
    """Return a sampling rate in hertz, or raise ValueError."""
    text = str(rate).strip()
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_RATE):
        raise ValueError(
            f"{rate!r} is not a sampling rate; give a whole number of hertz, from 1 to {_MAX_RATE}"
        )
    return int(text)


def parse_patterns(patterns: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the distinct patterns in a text that has one on each line, or in several texts."""
    if patterns is None:
        return ()
    texts = list(patterns) if isinstance(patterns, list | tuple | set | frozenset) else [patterns]
    lines: list[str] = []
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"a pattern must be a str, such as 'solve*', not {text!r}")
        if not text.strip("\n") or "\0" in text:
            raise ValueError(f"{text!r} is not a pattern; give a name, or a glob such as 'solve*'")
        os.fsencode(text)  # raises a ValueError if it cannot go in an environment variable
        lines += filter(None, text.split("\n"))
    return tuple(dict.fromkeys(lines))


class Option(NamedTuple):
    """One entry of `OPTIONS`.

    An option whose default is a bool is a switch, and takes no value. If its default is a tuple,
    its flag can be repeated, and the tuples that `parse` returns are joined.
    """

    #: The field of `RecordingOptions`, and the keyword of `record()`.
    name: str
    #: The command-line flag. A switch's flag turns it off if it starts with `--no-`, and else on.
    flag: str
    #: The environment variable. A switch's is "1" for on and "0" for off.
    variable: str
    default: Any
    help: str
    #: Which of `CLI`, `MAGIC` and `RECORD` offer the option.
    front_ends: tuple[str, ...]
    #: Which of `CHILD_PROCESSES` and `DASK_WORKERS` are sent its value. Others use the default.
    inherited_by: tuple[str, ...] = ()
    #: Converts text, a keyword's value or a value decoded from JSON to a hashable value, or raises
    #: ValueError.
    parse: Callable[[Any], Any] = bool
    #: Converts a value to text that `parse` accepts. Switches do not use it.
    to_text: Callable[[Any], str] = str
    #: The value's name in `--help`.
    metavar: str | None = None
    #: Whether the launcher sets the variable even without the flag, overriding the user's setting.
    always_exported: bool = False
    #: Whether the option must be set from the program's start, so that `ATTACH` cannot offer it.
    needs_program_start: bool = False

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    def read_variable(self, environment: Mapping[str, str]) -> Any:
        """Return the value that `environment` gives the option, or else its default."""
        text = environment.get(self.variable)
        if self.is_switch:
            return text == "1" if text in ("0", "1") else self.default
        return self.parse(text) if text else self.default

    def variable_text(self, value: Any) -> str:
        """Return `value` as the text of the option's environment variable."""
        if self.is_switch:
            return "1" if value else "0"
        return self.to_text(value)


# In a program without Python, the C library (_native/lib/) itself reads KPROF_START_PAUSED,
# KPROF_FENCE, KPROF_MAX_SIZE, KPROF_TOTALS_ONLY, KPROF_LINES, KPROF_RATE, KPROF_ONLY and
# KPROF_EXCLUDE.
OPTIONS = (
    Option(
        name="auto",
        flag="--no-auto",
        variable="KPROF_AUTO",
        default=True,
        help="record annotations only, and do not instrument numba, Kokkos or Dask",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
        always_exported=True,
    ),
    Option(
        name="memory",
        flag="--memory",
        variable="KPROF_MEMORY",
        default=False,
        help="record the arrays that NumPy and numba allocate",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
    ),
    Option(
        name="sample",
        flag="--sample",
        variable="KPROF_SAMPLE",
        default=False,
        help="sample Python's call stack, to find the functions that take the time",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES,),
    ),
    # This is on for the commands and the magics, whose flag turns it off, and otherwise off.
    Option(
        name="lines",
        flag="--no-lines",
        variable="KPROF_LINES",
        default=False,
        help="do not sample the lines of Python and compiled code that take the time",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
        always_exported=True,
    ),
    Option(
        name="rate",
        flag="--rate",
        variable="KPROF_RATE",
        default=DEFAULT_RATE,
        help=f"samples of lines for each second of a thread's CPU time (default: {DEFAULT_RATE})",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
        parse=parse_rate,
        metavar="HZ",
    ),
    Option(
        name="recompile",
        flag="--recompile",
        variable="KPROF_RECOMPILE",
        default=False,
        help="compile numba's cached functions again, into a separate cache, to see their lines",
        front_ends=(CLI, MAGIC, RECORD),
        needs_program_start=True,
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
    ),
    Option(
        name="only",
        flag="--only",
        variable="KPROF_ONLY",
        default=(),
        help="record only the spans and marks whose names match GLOB (repeatable)",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
        parse=parse_patterns,
        to_text="\n".join,
        metavar="GLOB",
    ),
    Option(
        name="exclude",
        flag="--exclude",
        variable="KPROF_EXCLUDE",
        default=(),
        help="do not record the spans and marks whose names match GLOB (repeatable)",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
        parse=parse_patterns,
        to_text="\n".join,
        metavar="GLOB",
    ),
    # Workers are sent whether their parent is paused now, which matters more than how it started.
    Option(
        name="start_paused",
        flag="--start-paused",
        variable="KPROF_START_PAUSED",
        default=False,
        help="record nothing until kprof.resume()",
        front_ends=(CLI,),
        needs_program_start=True,
        always_exported=True,
    ),
    # This applies to a whole process, even one that is not recording. So each process reads the
    # variable itself, in `fences_are_forced`.
    Option(
        name="fence",
        flag="--fence",
        variable="KPROF_FENCE",
        default=False,
        help="wait for the GPU after each launch and copy, and for JAX after annotated calls",
        front_ends=(CLI,),
        needs_program_start=True,
        always_exported=True,
    ),
    Option(
        name="max_size",
        flag="--max-size",
        variable="KPROF_MAX_SIZE",
        default=DEFAULT_MAX_SIZE,
        help="the size limit for each process's trace file, at which the oldest events are "
        "folded into totals (default: 4GiB)",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
        parse=parse_size,
        metavar="SIZE",
        always_exported=True,
    ),
    Option(
        name="totals_only",
        flag="--totals-only",
        variable="KPROF_TOTALS_ONLY",
        default=False,
        help="keep exact totals but no timeline, so that the trace stays small",
        front_ends=(CLI, MAGIC, RECORD),
        inherited_by=(CHILD_PROCESSES, DASK_WORKERS),
    ),
    # Workers are sent the staging folder that was made from this choice.
    Option(
        name="local_dir",
        flag="--local-dir",
        variable="KPROF_LOCAL_DIR",
        default=None,
        help="record under DIR on each host, and move the files into the trace at the end; "
        "auto (the default) does so if the trace is on a network file system, and off never does",
        front_ends=(CLI, RECORD),
        parse=staging.resolve_local_dir,
        metavar="DIR",
    ),
)


class RecordingOptions(NamedTuple):
    """The value of each option in `OPTIONS`, and where the recording goes.

    `folder`, `claim`, `token`, `stage` and `attached` are not options. They are filled in when the
    recording starts, and from then on this value also identifies the recording within a process.
    """

    # Workers of every version unpack the first eight fields by position, so never
    # reorder them. Add new fields at the end.
    folder: str = ""  # the trace's absolute path
    auto: bool = True
    max_size: int = DEFAULT_MAX_SIZE  # bytes
    claim: int | None = None  # the rank that claimed the trace
    token: str = ""  # random; distinguishes two recordings to one trace
    memory: bool = False
    sample: bool = False
    stage: str = ""  # the staging folder on the starting host's local disk, if there is one

    attached: bool = False  # `kprof attach` started it, so child processes do not join it
    start_paused: bool = False
    fence: bool = False
    local_dir: str | None = None  # "auto", "off" or a path; None defers to KPROF_LOCAL_DIR
    lines: bool = False
    rate: int = DEFAULT_RATE  # hertz
    recompile: bool = False
    totals_only: bool = False
    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @property
    def selection(self) -> Selection:
        return Selection(self.only, self.exclude)

    @property
    def id(self) -> tuple[str, str]:
        """Identifies the recording across processes, which need not share all of its options."""
        return self.folder, self.token

    @property
    def write_folder(self) -> str:
        """The folder that this process writes to: the staging folder if it is on this host."""
        return self.stage if staging.is_trusted(self.stage) else self.folder


_POSITIONAL_FIELDS = RecordingOptions._fields[:8]


def offered_by(front_end: str) -> list[Option]:
    """Return the options that `front_end` (`CLI`, `MAGIC`, `RECORD` or `ATTACH`) offers."""
    if front_end == ATTACH:
        return [option for option in offered_by(CLI) if not option.needs_program_start]
    return [option for option in OPTIONS if front_end in option.front_ends]


def add_flags(
    parser: "argparse.ArgumentParser", front_end: str, error_type: type[Exception]
) -> None:
    """Add the flags that `front_end` offers to `parser`. Each is stored under its option's name.

    Pass `argparse.ArgumentTypeError` as `error_type`: this module must not import argparse.
    """
    for option in offered_by(front_end):
        details: dict[str, Any]
        if option.is_switch:
            details = {"action": "store_false" if option.flag.startswith("--no-") else "store_true"}
        else:
            parse = _flag_parser(option, error_type)
            details = {"type": parse, "metavar": option.metavar, "default": option.default}
            if isinstance(option.default, tuple):
                details |= {"action": "extend", "default": []}
        parser.add_argument(option.flag, dest=option.name, help=option.help, **details)


def _flag_parser(option: Option, error_type: type[Exception]) -> Callable[[str], Any]:
    """Wrap `option.parse` for argparse, which would discard the message of a ValueError."""

    def parse(text: str) -> Any:
        try:
            return option.parse(text)
        except ValueError as error:
            raise error_type(str(error)) from None

    return parse


def flag_values(arguments: "argparse.Namespace", front_end: str) -> dict[str, Any]:
    """Return, by option name, the parsed values of the flags that `add_flags` added."""
    values = {}
    for option in offered_by(front_end):
        value = getattr(arguments, option.name)
        values[option.name] = tuple(dict.fromkeys(value)) if isinstance(value, list) else value
    if not values["auto"]:  # `--no-auto` asks for annotations only
        values["lines"] = False
    return values


def from_flags(arguments: "argparse.Namespace", front_end: str) -> RecordingOptions:
    """Return the options chosen by the flags that `add_flags` added."""
    return RecordingOptions(**flag_values(arguments, front_end))


def from_keywords(keywords: Mapping[str, Any]) -> RecordingOptions:
    """Return the options chosen by the keywords of `record()`. The rest keep their defaults.

    Raise TypeError for a keyword that is not an option of `record()`.
    """
    offered = {option.name: option for option in offered_by(RECORD)}
    values: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in offered:
            raise TypeError(f"{name!r} is not an option of kprof.record()")
        values[name] = offered[name].parse(value)
    return RecordingOptions(**values)


def to_environment(options: RecordingOptions) -> dict[str, str]:
    """Return the variables that the launcher sets to pass `options` to the program."""
    variables = {}
    for option in OPTIONS:
        value = getattr(options, option.name)
        if option.always_exported or value != option.default:
            variables[option.variable] = option.variable_text(value)
    return variables


def from_environment(environment: Mapping[str, str]) -> RecordingOptions:
    """Return the options that the variables in `environment` choose, or raise ValueError."""
    values = {option.name: option.read_variable(environment) for option in OPTIONS}
    return RecordingOptions(**values)


def fences_are_forced() -> bool:
    """Return whether `--fence` or KPROF_FENCE=1 is in effect for this process."""
    (fence,) = (option for option in OPTIONS if option.name == "fence")
    return bool(fence.read_variable(os.environ))


def inherited_values(options: RecordingOptions, workers: str) -> dict[str, Any]:
    """Return, by name, the values that `workers` (`CHILD_PROCESSES` or `DASK_WORKERS`) inherit."""
    return {
        option.name: getattr(options, option.name)
        for option in OPTIONS
        if workers in option.inherited_by
    }


def with_inherited_values(
    options: RecordingOptions, values: Mapping[str, Any], workers: str
) -> RecordingOptions:
    """Return `options` updated with what `inherited_values` returned in another process.

    That process may run another version of kprof. So unknown names are ignored, and an option that
    is absent keeps its value.
    """
    changes: dict[str, Any] = {}
    for option in OPTIONS:
        if workers in option.inherited_by and option.name in values:
            value = values[option.name]
            changes[option.name] = None if value is None else option.parse(value)
    return options._replace(**changes)


def encode_for_child(options: RecordingOptions) -> tuple[list[Any], dict[str, Any]]:
    """Return what a child process inherits: eight fields by position, and the rest by name."""
    positional = [getattr(options, name) for name in _POSITIONAL_FIELDS]
    inherited = inherited_values(options, CHILD_PROCESSES)
    named = {name: value for name, value in inherited.items() if name not in _POSITIONAL_FIELDS}
    return positional, named


def decode_for_child(positional: Sequence[Any], named: Mapping[str, Any]) -> RecordingOptions:
    """Return the options that `encode_for_child` encoded, in any version of kprof."""
    return with_inherited_values(RecordingOptions(*positional), named, CHILD_PROCESSES)
