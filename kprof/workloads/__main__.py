"""Run a demo without the profiler. `kprof demo` runs this same program and profiles it."""

import argparse
from importlib import import_module

import kprof
from kprof.workloads import DEMOS, SPACES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m kprof.workloads", description=__doc__)
    parser.add_argument("name", choices=DEMOS)
    parser.add_argument("--space", choices=SPACES, default="threads")
    options = parser.parse_args()
    with kprof.region("imports"):
        demo = import_module(f"kprof.workloads.{options.name}.demo")
        space = getattr(kprof, SPACES[options.space])()
    demo.main(space)
