"""kprof demo: profile one of kprof's own example workloads."""

import argparse
import importlib.util
import sys

import kprof
from kprof.cli import flags
from kprof.cli.run import run_and_report
from kprof.cli.usage import UsageError
from kprof.launcher.options import Program
from kprof.workloads import DEFAULT, DEMOS, SPACES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof demo [NAME] [--space SPACE] [--live] [options]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    lines = [f"  {name:<10}{demo.summary}" for name, demo in DEMOS.items()]
    parser.epilog = "\n".join(["demos:", *lines])
    parser.add_argument(
        "name",
        nargs="?",
        choices=DEMOS,
        default=DEFAULT,
        metavar="NAME",
        help=f"one of the demos below (default: {DEFAULT})",
    )
    parser.add_argument(
        "--space",
        type=str.lower,
        choices=SPACES,
        default="threads",
        help="where the demo's kernels run (default: threads)",
    )
    flags.add_launch_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    name, space = arguments.name, arguments.space
    for module, package in DEMOS[name].needs.items():
        if importlib.util.find_spec(module) is None:
            raise UsageError(f"the demo {name} needs {package}; run `pip install {package}`")
    if space == "cuda":
        try:
            kprof.Cuda()
        except RuntimeError as error:
            raise UsageError(str(error).replace("kprof.Threads()", "--space threads")) from None
    # With -P, a file in the current folder cannot shadow a module that the demo imports.
    command = [sys.executable, "-P", "-m", "kprof.workloads", name, "--space", space]
    return run_and_report(Program(command, name), arguments)
