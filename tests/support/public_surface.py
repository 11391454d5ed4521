"""Lists the public names, arguments and flags. Run it to add the new ones to `public.txt`."""

import argparse
import importlib
import inspect
import re
import sys
import typing
from importlib.metadata import distribution
from pathlib import Path

import attrs

from kprof import EventSet, cli, notebook
from kprof.analysis import scaling, schema
from kprof.analysis.diff import compare
from kprof.testing._budget import Limits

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


def surface():
    package = distribution("kprof")
    points = [f"entry point {point.group} {point.name}" for point in package.entry_points]
    extras = [f"extra {extra}" for extra in package.metadata.get_all("Provides-Extra")]
    keys = [key for path, kind in JSON.items() for key in json_keys(kind, path)]
    return sorted({*names(), *keywords(), *flags(), *keys, *points, *extras, *variables()})


def update(path):
    """Add new lines to the list. Refuse to drop any, which would hide a broken promise."""
    lines = surface()
    if gone := sorted(set(path.read_text().splitlines()) - set(lines)):
        advice = "Restore these. If one has only gained optional arguments, delete its line first."
        sys.exit("\n".join([advice, *gone]))
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    update(LIST)
