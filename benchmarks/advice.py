"""Whether the findings are right: follow kprof's first finding, and time the program again.

Each folder in corpus/ has programs and a cases.toml, with a table for each program:

    finding       the code that the first finding must have; a program without one is already fast
    line          a text, or a list of texts, one of which must be on that finding's line
    edits         pairs of old and new text, which apply that finding's advice
    loops         the verdict, "vector" or "scalar", for the hot loop that has each text
    fixed_loops   the same for the edited program
    tolerance     how far the printed result may move, relatively; the default is 1e-6

The rules were tuned on development/. The programs in held_out/ were written afterwards, without
sight of the rules.

`python -m benchmarks.advice [HALF | PROGRAM]...` prints the details of each program, and the totals
of each half that it ran whole. Without arguments it runs both halves.
"""

import argparse
import ast
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Result, in_turns

CORPUS = Path(__file__).with_name("corpus")
HALVES = ("development", "held_out")
ROUNDS = 3


class Outcome(NamedTuple):
    """What happened to one program of the corpus."""

    name: str
    first: dict | None  # the first finding about speed, if the program is slow
    is_right: bool | None  # None, like the next two, if the program is already fast
    gain_seconds: float | None
    beats_noise: bool | None  # every run of the fixed form was faster than every slow run
    false_findings: list[str]  # the codes of the findings about speed on the fast or fixed form
    wrong_verdicts: list[str]
    verdict_count: int

    @property
    def saving_ratio(self):
        """The measured gain over the promised one."""
        return self.gain_seconds / (self.first["saving_ns"] / 1e9) if self.first else 0


class Program:
    """One form of a program, in a folder of its own, which also holds numba's cache."""

    def __init__(self, folder, name, text):
        folder.mkdir()
        self.folder, self.file, self.text = folder, f"{name}.py", text
        (folder / self.file).write_text(text)

    def _run(self, *arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(self.folder / "cache")}
        command = [sys.executable, *arguments, self.file]
        options = {"cwd": self.folder, "env": environment, "capture_output": True, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    def profile(self):
        """Return the printed result, and the summary of a run that finds its code in the cache."""
        arguments = ["-m", "kprof", "run", "--force", "-o", "trace"]
        if "cache=True" in self.text:
            self._run(*arguments)
        result = float(self._run(*arguments))
        command = [sys.executable, "-m", "kprof", "report", "trace", "--format", "json"]
        return result, json.loads(subprocess.check_output(command, cwd=self.folder))

    def seconds(self):
        start = time.perf_counter()
        self._run()
        return time.perf_counter() - start

    def has_on_line(self, number, texts):
        line = self.text.splitlines()[number - 1] if number else ""
        return any(text in line for text in ([texts] if isinstance(texts, str) else texts))

    def verdict(self, summary, text):
        """Return the verdict of the hottest loop that has `text` on one of its lines, or None."""
        loops = [
            loop
            for loop in summary["compiled_loops"]
            if any(self.has_on_line(number, text) for number in self._lines_of(loop))
        ]
        hottest = max(loops, key=lambda loop: loop["self_ns"], default=None)
        return hottest and ("vector" if hottest["vector"] else "scalar")

    def _lines_of(self, loop):
        """Return a loop's lines in the source, sampled or not, and those sampled in its callees."""
        numbers = {loop["line"], *loop["lines"]}
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.For | ast.While) and node.lineno == loop["line"]:
                numbers.update(_own_lines(node))
        return numbers

    def wrong_verdicts(self, summary, expected):
        return [text for text, right in expected.items() if self.verdict(summary, text) != right]


def _own_lines(loop):
    """Return the numbers of a loop's lines, without those of the loops inside it."""
    numbers = set(range(loop.lineno, loop.end_lineno + 1))
    for inner in ast.walk(loop):
        if inner is not loop and isinstance(inner, ast.For | ast.While):
            numbers -= set(range(inner.lineno, inner.end_lineno + 1))
    return numbers


def edited(text, edits):
    for old, new in edits:
        if text.count(old) != 1:
            raise ValueError(f"{old!r} must occur exactly once in the program")
        text = text.replace(old, new)
    return text


def cases(half):
    """Yield the name, text and table of each program in one half of the corpus."""
    for name, case in tomllib.loads((CORPUS / half / "cases.toml").read_text()).items():
        yield name, (CORPUS / half / f"{name}.py").read_text(), case


def _about_speed(summary):
    return [finding for finding in summary["findings"] if finding["saving_ns"]]


def try_program(name, text, case):
    with tempfile.TemporaryDirectory() as folder:
        program = Program(Path(folder, "original"), name, text)
        result, summary = program.profile()
        wrong = program.wrong_verdicts(summary, case.get("loops", {}))
        count = len(case.get("loops", {})) + len(case.get("fixed_loops", {}))
        if "finding" not in case:
            codes = [finding["code"] for finding in _about_speed(summary)]
            return Outcome(name, None, None, None, None, codes, wrong, count)

        fixed = Program(Path(folder, "fixed"), name, edited(text, case["edits"]))
        fixed_result, fixed_summary = fixed.profile()
        if not math.isclose(result, fixed_result, rel_tol=case.get("tolerance", 1e-6)):
            raise ValueError(f"the edits change {name}'s result from {result} to {fixed_result}")
        wrong += fixed.wrong_verdicts(fixed_summary, case.get("fixed_loops", {}))
        seconds = in_turns({"slow": program.seconds, "fixed": fixed.seconds}, ROUNDS)
    first = next(iter(_about_speed(summary)), None)
    is_right = bool(first) and first["code"] == case["finding"]
    return Outcome(
        name,
        first,
        is_right and program.has_on_line(first["line"], case["line"]),
        statistics.median(seconds["slow"]) - statistics.median(seconds["fixed"]),
        min(seconds["slow"]) > max(seconds["fixed"]),
        [finding["code"] for finding in _about_speed(fixed_summary)],
        wrong,
        count,
    )


def _tally(measure, failures, total, goal, min_share):
    count = total - len(failures)
    exceptions = f"not: {', '.join(failures)}" if failures else ""
    return Result(measure, f"{count} of {total}", "", exceptions, goal, count >= min_share * total)


def results(half, outcomes):
    if not outcomes:
        return
    slow = [outcome for outcome in outcomes if outcome.is_right is not None]
    prefix = half.replace("_", "-") + " programs:"
    failures = [each.name for each in slow if not each.is_right]
    measure = f"{prefix} the first finding has the right cause and line"
    yield _tally(measure, failures, len(slow), "90%", 0.9)
    failures = [each.name for each in slow if not each.beats_noise]
    yield _tally(f"{prefix} following it gains more than noise", failures, len(slow), "all", 1)
    failures = [
        f"{each.name} ({each.saving_ratio:.2f}x)"
        for each in slow
        if not 0.5 <= each.saving_ratio <= 2
    ]
    measure = f"{prefix} the gain is within a factor of two of `saving_ns`"
    yield _tally(measure, failures, len(slow), "80%", 0.8)
    failures = [
        f"{each.name} ({', '.join(each.false_findings)})"
        for each in outcomes
        if each.false_findings
    ]
    measure = f"{prefix} no finding about speed once fixed, or if already fast"
    yield _tally(measure, failures, len(outcomes), "19 in 20", 0.95)
    failures = [each.name for each in outcomes for _ in each.wrong_verdicts]
    total = sum(each.verdict_count for each in outcomes)
    yield _tally(f"{prefix} vector or scalar verdicts are right", failures, total, "all", 1)


def run():
    for half in HALVES:
        yield from results(half, [try_program(*case) for case in cases(half)])


def _describe(outcome):
    text = f"{outcome.name}:"
    if outcome.is_right is not None:
        first = outcome.first or {"code": "no finding", "line": None, "saving_ns": 0}
        verdict = "right" if outcome.is_right else "WRONG"
        text += (
            f" {first['code']} at line {first['line']} ({verdict}),"
            f" promised {first['saving_ns'] / 1e9:.2f} s, gained {outcome.gain_seconds:.2f} s;"
        )
    return f"{text} then {outcome.false_findings}; wrong verdicts {outcome.wrong_verdicts}"


def main():
    programs = [name for half in HALVES for name, _, _ in cases(half)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice")
    parser.add_argument("names", nargs="*", metavar="HALF | PROGRAM", help=" or ".join(HALVES))
    names = parser.parse_args().names or HALVES
    if unknown := set(names) - {*HALVES, *programs}:
        choices = ", ".join([*HALVES, *programs])
        parser.error(f"no half or program is named {unknown.pop()}; choose from {choices}")
    for half in HALVES:
        outcomes = []
        for case in cases(half):
            if half in names or case[0] in names:
                outcomes.append(try_program(*case))
                print(_describe(outcomes[-1]), flush=True)
        if half in names:
            for result in results(half, outcomes):
                print(result)


if __name__ == "__main__":
    main()
