"""kprof demo: profile one of kprof's own example workloads."""

import argparse
import importlib.util
import sys

import kprof
from kprof.cli import run
from kprof.cli.usage import UsageError
from kprof.workloads import DEFAULT, DEMOS, SPACES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof demo [NAME] [--space SPACE] [--live] [options]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    lines = [f"  {name:<10}{demo.summary}" for name, demo in DEMOS.items()]
    parser.epilog = "\n".join(["demos:", *lines])
    add = parser.add_argument
    add(
        "name",
        nargs="?",
        choices=DEMOS,
        default=DEFAULT,
        metavar="NAME",
        help=f"default: {DEFAULT}",
    )
    add(
        "--space",
        type=str.lower,
        choices=SPACES,
        default="threads",
        help="where its kernels run (default: threads)",
    )
    run.add_options(parser)
    parser.set_defaults(module=None, program=[])


def execute(options: argparse.Namespace) -> int:
    for module, package in DEMOS[options.name].needs.items():
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"the demo {options.name} needs {package}; run `pip install {package}`"
            )
    if options.space == "cuda":
        try:
            kprof.Cuda()
        except RuntimeError as error:
            raise UsageError(str(error).replace("kprof.Threads()", "--space threads")) from None
    # -P: a file in the current folder must not stand in for a module of the demo's.
    command = [
        sys.executable,
        "-P",
        "-m",
        "kprof.workloads",
        options.name,
        "--space",
        options.space,
    ]
    return run.profile(command, options.name, options)
