import argparse
import signal
import sys
from pathlib import Path

from gpu_check import runner

parser = argparse.ArgumentParser(prog="python -m gpu_check", description="Check kprof on a GPU.")
parser.add_argument("-o", "--output", type=Path, default="gpu-results.json")
parser.add_argument("--seconds", type=float, default=410, help="the time limit for all the steps")
parser.add_argument("--stub", action="store_true", help="use the stub driver, and not a GPU")
parser.add_argument("-k", default="", help="run only the `gpu` tests that match, as in pytest")
options = parser.parse_args()
steps = runner.default_steps(options.stub, options.k)
try:
    results = runner.Results(options.output, options.stub)
except OSError as error:
    parser.error(f"cannot write {options.output}: {error.strerror}. Choose another file with -o")
# A job scheduler's signal must also end the step, which is in a process group of its own.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: sys.exit(128 + number))
sys.exit(runner.run(steps, results, options.seconds))
