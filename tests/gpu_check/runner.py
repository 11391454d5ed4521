"""Runs the steps, most important first, within a time limit. It needs only the standard library.

Each step has its own process and its own limit, so a crash or a hung kernel costs only that step.
The result file is rewritten as results arrive, so it is of use even if the job is killed.
"""

import collections
import contextlib
import datetime
import json
import math
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from gpu_check import FAILED, MESSAGES_VARIABLE, NOT_RUN, PASSED, RUNNING

REPOSITORY = Path(__file__).parents[2]
STUB_NOTE = "NOT A GPU. This ran on the stub driver, and its figures say nothing about hardware."
_PACKAGE_PREFIXES = ("cuda-", "llvmlite", "numba", "numpy", "nvidia-", "pytest", "hypothesis")
_POLL_S = 0.2


class Step(NamedTuple):
    name: str
    arguments: list[str]  # for Python
    seconds: float = math.inf
    needs: tuple[str, ...] = ()  # modules
    essential: bool = False  # if it fails, so would every later step


def default_steps(stub, keywords):
    def own(name, function, seconds, **options):
        arguments = ["-m", "gpu_check.steps", function, *["--stub"] * stub]
        return Step(name, arguments, seconds, ("attrs", "numba", "numpy", "rich"), **options)

    def tests(name, folder, seconds=math.inf):
        arguments = ["-m", "pytest", "-q", "-m", "gpu", "-k", keywords, f"tests/{folder}"]
        arguments += ["-p", "_kprof_pytest", "-p", "gpu_check.pytest_plugin"]
        arguments += ["-p", "no:cacheprovider", "--continue-on-collection-errors", "--tb=short"]
        return Step(name, arguments + ["--stub-gpu"] * stub, seconds, ("pytest", "hypothesis"))

    return [
        own("the device", "describe_device", 90, essential=True),
        own("basic checks", "check_basics", 120),
        own("figures", "measure_figures", 120),
        tests("tests of device times", "integrations/cuda", 120),
        tests("tests of the Cuda space", "spaces"),
        tests("tests of the workloads", "workloads"),
    ]


class Results:
    """The contents of the result file."""

    def __init__(self, path, stub):
        self.path, self.stub, self.started = path, stub, time.monotonic()
        self.date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.machine = {"card": None, "platform": platform.platform(), "versions": _versions()}
        self.checks, self.figures = {}, []
        self.finished = False
        self.save()

    def add(self, kind, fields):
        if kind == "machine":
            self.machine |= fields
        elif kind == "figure":
            self.figures.append(fields)
            print(
                "  {measure}: {ours}; {peer}; {ratio} (goal: {goal})".format(**fields), flush=True
            )
        else:
            self.checks[fields["name"]] = fields

    def set(self, name, result, detail=""):
        self.add("check", {"name": name, "result": result, "detail": detail})

    @property
    def counts(self):
        return collections.Counter(check["result"] for check in self.checks.values())

    @property
    def verdict(self):
        if self.counts[FAILED] or any(figure["met"] is False for figure in self.figures):
            return FAILED
        return PASSED if self.finished and not self.counts[NOT_RUN] else "incomplete"

    def save(self):
        contents = {"note": STUB_NOTE} if self.stub else {}
        contents |= {
            "stub": self.stub,
            "verdict": self.verdict,
            "counts": self.counts,
            "date": self.date,
            "seconds": round(time.monotonic() - self.started),
            **self.machine,
            "figures": self.figures,
            "checks": list(self.checks.values()),
        }
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path)


def run(steps, results, seconds):
    """Run the steps, and return the exit status: 0 only if every check ran and passed."""
    if results.stub:
        print(STUB_NOTE)
    for step in steps:
        results.set(step.name, NOT_RUN, "the run stopped before this step")
    for step in steps:
        left = results.started + seconds - time.monotonic()
        if missing := [name for name in step.needs if not util.find_spec(name)]:
            results.set(step.name, NOT_RUN, f"{sys.executable} lacks {', '.join(missing)}")
        elif left <= 0:
            results.set(step.name, NOT_RUN, "no time was left")
        else:
            print(f"{step.name} ...", flush=True)
            _run_step(step, results, min(step.seconds, left), is_last_chance=left <= step.seconds)
        if step.essential and results.checks[step.name]["result"] != PASSED:
            break
    results.finished = True
    results.save()
    _print_summary(results)
    return int(results.verdict != PASSED)


def _run_step(step, results, seconds, is_last_chance):
    """Run one step. `is_last_chance` says that `seconds` is all that is left of the whole run."""
    results.set(step.name, RUNNING)
    with tempfile.TemporaryDirectory() as folder:
        status = _run_process(step, results, seconds, Path(folder))
        output = (
            Path(folder, "output").read_text(encoding="utf-8", errors="replace").rstrip()[-3000:]
        )
    if status == 0:
        result, detail = PASSED, ""
    elif status is not None:
        result, detail = FAILED, f"{output}\nthe step ended with status {status}".lstrip()
    elif is_last_chance:
        result, detail = NOT_RUN, "it was stopped, as no time was left"
    else:
        result, detail = FAILED, f"{output}\nit was stopped after {seconds:.0f} s".lstrip()
    for name in [name for name, check in results.checks.items() if check["result"] == RUNNING]:
        results.set(name, result, detail)
    results.save()


def _run_process(step, results, seconds, folder):
    """Pass a step's messages to `results`. Return its exit status, or None if it was too slow."""
    paths = [REPOSITORY, REPOSITORY / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {
        MESSAGES_VARIABLE: str(folder / "messages"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "NUMBA_ENABLE_CUDASIM": "0",
    }
    deadline = time.monotonic() + seconds
    with open(folder / "output", "wb") as output, open(folder / "messages", "w+b") as messages:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=REPOSITORY,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            unread = b""
            while True:
                status = process.poll()
                *lines, unread = (unread + messages.read()).split(b"\n")
                for line in lines:
                    results.add(*json.loads(line))
                if lines:
                    results.save()
                if status is not None or time.monotonic() >= deadline:
                    return status
                time.sleep(_POLL_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                process.wait(1)


def _versions():
    found = {(each.metadata["Name"] or "").lower(): each for each in metadata.distributions()}
    names = sorted(name for name in found if name.replace("_", "-").startswith(_PACKAGE_PREFIXES))
    return {"python": platform.python_version()} | {name: metadata.version(name) for name in names}


def _print_summary(results):
    """Print each failure, each reason why checks did not run, and the verdict."""
    names_by_cause = collections.defaultdict(list)
    for name, check in results.checks.items():
        if check["result"] != PASSED:
            last_lines = [line for line in check["detail"].splitlines() if line.strip()][-2:]
            names_by_cause[check["result"], "\n  ".join(last_lines)].append(name)
    for (result, cause), (name, *others) in names_by_cause.items():
        print(f"{result}: {name}{f', and {len(others)} more' if others else ''}\n  {cause}")
    for figure in results.figures:
        if figure["met"] is False:
            print(f"missed its goal: {figure['measure']}")
    counts = ", ".join(f"{count} {result}" for result, count in results.counts.items())
    where = "the stub driver" if results.stub else results.machine["card"] or "no GPU"
    print(f"{results.verdict.capitalize()} on {where} ({counts}). See {results.path}")
