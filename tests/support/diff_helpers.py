"""Hand-made summaries for the tests of `kprof diff`, and ways to compare them."""

import json
from pathlib import Path
from typing import NamedTuple

from kprof.analysis.diff.compare import compare
from kprof.analysis.diff.inputs import input_from_summary
from support.helpers import MS

#: Keys for `row` that give it ten calls, each with a device time.
ON_DEVICE = {"calls": 10, "device_ns": 100 * MS, "device_calls": 10}


def row(ms, name="k", calls=1, **overrides):
    """Return a row whose calls all take the same time, with only the keys of the first release."""
    total_ns = round(ms * MS)
    return {
        "name": name,
        "kind": "for",
        "space": "Serial",
        "calls": calls,
        "threads": 1,
        "total_ns": total_ns,
        "self_ns": total_ns,
        "min_ns": total_ns // calls,
        "p50_ns": total_ns // calls,
        **overrides,
    }


def single(*rows, **overrides):
    """Return the summary of one run."""
    meta = {"command": ["python", "a.py"], "exit_status": 0, "hosts": ["h"]}
    run = {"schema": 1, "complete": True, "wall_ns": 10**10, "meta": meta, "rows": list(rows)}
    return run | overrides


def series(*runs, reference_ns=1000):
    """Return the summary of repeats. Each run is a list of rows, or the ms of its only row."""
    runs = [run if isinstance(run, list) else [row(run)] for run in runs]
    shared = {"exit_status": 0, "reference_ns": reference_ns, "reference_min_ns": 1000}
    repeats = [single(*run, **shared, shown=index == 0) for index, run in enumerate(runs)]
    return single(*runs[0], repeats=repeats)


def compared(old, new, metric="total", limit=10):
    """Return the comparison of two summaries, with a threshold of `limit` percent."""
    return compare(input_from_summary("old", old), input_from_summary("new", new), metric, limit)


def verdict(old, new, metric="total", limit=10):
    return compared(old, new, metric, limit)["verdict"]


class DiffResult(NamedTuple):
    returncode: int
    stdout: str
    stderr: str
    text: str  # stdout, with each run of white space reduced to one space


def run_diff(run_main, old, new, *flags, gate=("--fail-above", "10")):
    """Run `kprof diff`. Each input is a path, a summary, or the bytes of a file.

    A summary or bytes is saved as 0.json or 1.json.
    """
    paths = []
    for index, source in enumerate((old, new)):
        path = source
        if not isinstance(source, str):
            path = f"{index}.json"
            content = source if isinstance(source, bytes) else json.dumps(source).encode()
            Path(path).write_bytes(content)
        paths.append(path)
    done = run_main("diff", *paths, *gate, *flags)
    text = " ".join(done.stdout.split())
    return DiffResult(done.returncode, done.stdout, done.stderr, text)
