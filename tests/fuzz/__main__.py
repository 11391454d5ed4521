"""Run `python -m fuzz FOLDER [libFuzzer flags]`, or `python -m fuzz CASE` to repeat a failure.

Fuzzing continues after an exception. One case is saved for each line and type of exception.
"""

import os
import resource
import sys
import traceback
from pathlib import Path

import atheris

target = Path(sys.argv[1])
with atheris.instrument_imports(include=[] if target.is_file() else ["kprof"]):
    from fuzz import cases, mutation, routes

    seeds = [] if target.is_file() else cases.seeds()
    if seeds:
        # kprof imports many modules lazily. Take every route once, so that those are instrumented.
        routes.check(b"\0" + seeds[-2], routes.ROUTES)

if target.is_file():
    sys.exit(routes.check(target.read_bytes()))

failures = set()


def run_case(case):
    try:
        routes.check(case)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        path = target / f"failed-{Path(last.filename).stem}-{last.lineno}-{type(error).__name__}"
        if path not in failures:
            failures.add(path)
            path.write_bytes(case)
            traceback.print_exception(error)


def mutate(case, max_size, seed):
    return mutation.mutate(case, seed, atheris.Mutate)[:max_size]


os.makedirs(target / "corpus", exist_ok=True)
for number, seed in enumerate(seeds):
    (target / "corpus" / f"seed-{number}").write_bytes(bytes([number]) + seed)
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
limits = ["-max_len=200000", "-timeout=30", "-rss_limit_mb=1500", "-mutate_depth=2"]
flags = [*limits, f"-artifact_prefix={target}/failed-", *sys.argv[2:], f"{target}/corpus"]
atheris.Setup([sys.argv[0], *flags], run_case, custom_mutator=mutate)
atheris.Fuzz()
