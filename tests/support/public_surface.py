"""Lists all that is public, from names to finding codes. Run it to add new ones to `public.txt`."""

import argparse
import ast
import functools
import importlib
import inspect
import io
import re
import sys
import typing
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import Mock

import attrs

import kprof
from kprof import EventSet, cli, notebook
from kprof.analysis import scaling, schema
from kprof.analysis.diff import compare, warnings
from kprof.analysis.findings import data_loss
from kprof.analysis.timeline.stream import SpanStream
from kprof.core.eventset import _SPAN_METHOD
from kprof.report.export.source import ExportSource
from kprof.report.json_csv import write_csv
from kprof.testing._budget import Limits
from kprof.tracefile.read.run import open_run

MODULES = (
    "kprof",
    "kprof.events",
    "kprof.listeners",
    "kprof.listeners.kokkos",
    "kprof.listeners.nvtx",
    "kprof.testing",
)
JSON = {"summary": schema.SummaryData, "diff": compare.Comparison, "scale": scaling.Scaling}
EMPTY = inspect.Parameter.empty
REPOSITORY = Path(__file__).parents[2]
LIST = REPOSITORY / "tests/public.txt"
SMALL_TRACE = REPOSITORY / "tests/stored/b9ae6e2/killed"
# The functions that make a finding. Their first argument is its code.
FINDING_MAKERS = ("finding", "row_finding", "_loss")
# The calls of those whose code is not a literal: it is passed on, or `finding_codes` looks it up.
COMPUTED_CODES = {
    ("kprof/analysis/findings/savings.py", "code"),
    ("kprof/analysis/findings/data_loss.py", "code"),
    ("kprof/analysis/diff/warnings.py", "f'different-{condition}'"),
}


def plain_default(value):
    return value if isinstance(value, int | float | str | None) or value is EMPTY else ...


def arguments(function):
    """Return a function's signature as text, without annotations or non-literal defaults."""
    try:
        given = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ""
    plain = [
        parameter.replace(annotation=parameter.empty, default=plain_default(parameter.default))
        for parameter in given
        if parameter.name != "self"
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "")


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path + (arguments(value) if inspect.isroutine(value) else "")
                continue
            ours = [base for base in value.__mro__ if base.__module__.startswith("kprof")]
            made_by_kprof = name in ("Annotation", "Recording", "Registration", "Summary")
            yield path + ("" if made_by_kprof or issubclass(value, Exception) else arguments(value))
            members = {m for base in ours for m in (*vars(base), *inspect.get_annotations(base))}
            for member in sorted(m for m in members if not m.startswith("_")):
                method = getattr(value, member, None)
                if inspect.isfunction(method) or inspect.ismethod(method):
                    yield f"{path}.{member}{arguments(method)}"
                elif not (attrs.has(value) and member in attrs.fields_dict(value)):
                    # An attrs field is already listed, as an argument of its class.
                    yield f"{path}.{member}"


def keywords():
    """Yield the public keyword arguments that signatures accept through `**`."""
    yield from (f"slot {name}" for name in attrs.fields_dict(EventSet))
    yield from (f"budget {name}" for name in Limits.__annotations__)
    yield f"listener method {_SPAN_METHOD}"


def flags():
    parsers = {"%kprof": notebook._parser()}
    for command in cli._COMMANDS:
        parsers[f"kprof {command}"] = parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"kprof.cli.{command}").configure(parser)
    for command, parser in parsers.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def variables():
    table = (
        (REPOSITORY / "docs/reference/commands.md")
        .read_text()
        .partition("## Environment variables")[2]
    )
    return set(re.findall(r"KPROF_\w+", table))


def json_keys(kind, path, above=()):
    if typing.is_typeddict(kind) and kind not in above:
        for key, inner in typing.get_type_hints(kind).items():
            yield f"{path}.{key}"
            yield from json_keys(inner, f"{path}.{key}", (*above, kind))
    for inner in typing.get_args(kind):
        yield from json_keys(inner, path, above)


def literal_codes(path, source):
    """Yield the code of each finding that the module at `path` makes, if that is a literal."""
    if not any(f"{maker}(" in source for maker in FINDING_MAKERS):
        return
    for call in ast.walk(ast.parse(source)):
        if not (isinstance(call, ast.Call) and call.args):
            continue
        if ast.unparse(call.func).rpartition(".")[2] in FINDING_MAKERS:
            code = call.args[0]
            if isinstance(code, ast.Constant):
                yield code.value
            elif (path, ast.unparse(code)) not in COMPUTED_CODES:
                raise ValueError(f"{path}:{call.lineno}: write the finding's code as a literal")


@functools.cache
def finding_codes():
    """Return the codes of the summary's findings, and of those of `kprof diff`."""
    codes = {code for code, _ in data_loss._PAIRING_FAULTS.values()}
    side = Mock(command=[], processes=1, hosts=[], engines=[])
    codes |= {f"different-{name}" for name in warnings._conditions(side, Mock(exact=False))}
    for path in (REPOSITORY / "kprof").rglob("*.py"):
        codes.update(literal_codes(str(path.relative_to(REPOSITORY)), path.read_text()))
    return codes


def columns():
    """Yield the columns of the CSV report, `trace.spans()` and Parquet, and the exports' keys."""
    trace, output = kprof.load(SMALL_TRACE), io.StringIO()
    write_csv(trace.summary().to_dict(), output)
    # Programs may read CSV columns by number, so the position is public too.
    for position, name in enumerate(output.getvalue().splitlines()[0].split(","), 1):
        yield f"csv column {position:02} {name}"
    # `test_promises.py` checks that a Parquet export has the same columns.
    yield from (f"spans column {name} {values.dtype}" for name, values in trace.spans().items())
    source = ExportSource(SpanStream(open_run(str(SMALL_TRACE))))
    yield from (f"export metadata {key}" for key in source.metadata())


@functools.cache
def surface():
    package = distribution("kprof")
    points = [f"entry point {point.group} {point.name}" for point in package.entry_points]
    extras = [f"extra {extra}" for extra in package.metadata.get_all("Provides-Extra")]
    keys = [key for path, kind in JSON.items() for key in json_keys(kind, path)]
    codes = [f"finding {code}" for code in finding_codes()]
    lines = {*names(), *keywords(), *flags(), *variables(), *columns()}
    return sorted({*lines, *keys, *points, *extras, *codes})


def update(path):
    """Add new lines to the list. Refuse to drop any, which would hide a broken promise."""
    lines = surface()
    if gone := sorted(set(path.read_text().splitlines()) - set(lines)):
        advice = "Restore these. If one has only gained optional arguments, delete its line first."
        sys.exit("\n".join([advice, *gone]))
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    update(LIST)
