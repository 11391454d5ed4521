"""Lists the public names, arguments and flags. Run it to rewrite `public.txt`."""

import argparse
import importlib
import inspect
import typing
from importlib.metadata import distribution
from pathlib import Path

import attrs

from kprof import cli
from kprof.analysis import schema

MODULES = ("kprof", "kprof.events", "kprof.listeners", "kprof.testing")
LIST = Path(__file__).with_name("public.txt")


def arguments(function):
    """As a caller sees them: without annotations, and with `=` where there is a default."""
    try:
        given = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ""
    plain = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in given
        if one.name != "self"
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
                elif not (attrs.has(value) and member in attrs.fields_dict(value)):  # else above
                    yield f"{path}.{member}"


def flags():
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"kprof.cli.{command}").configure(parser)
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"kprof {command} {flag}"
                yield from (f"kprof {command} {flag} {choice}" for choice in action.choices or ())


def summary_keys(kind=schema.SummaryData, path="summary", above=()):
    if typing.is_typeddict(kind) and kind not in above:
        for key, inner in typing.get_type_hints(kind).items():
            yield f"{path}.{key}"
            yield from summary_keys(inner, f"{path}.{key}", (*above, kind))
    for inner in typing.get_args(kind):
        yield from summary_keys(inner, path, above)


def surface():
    package = distribution("kprof")
    points = [f"entry point {point.group} {point.name}" for point in package.entry_points]
    extras = [f"extra {extra}" for extra in package.metadata.get_all("Provides-Extra")]
    return sorted({*names(), *flags(), *summary_keys(), *points, *extras})


if __name__ == "__main__":
    LIST.write_text("\n".join(surface()) + "\n")
