"""`make test-gpu`'s runner, on steps that fail in each way, and then on the stub driver."""

import json
import sys
from pathlib import Path

import pytest

from gpu_check import runner

PRELUDE = "import os, time; from gpu_check import send\n"


def step(name, code, *arguments, **options):
    return runner.Step(name, ["-c", PRELUDE + code], *arguments, **options)


def run(steps, seconds=300):
    """Return the exit status, the file's verdict, and the result and detail of each check."""
    status = runner.run(steps, runner.Results(Path("results.json"), stub=False), seconds)
    saved = json.loads(Path("results.json").read_text())
    checks = {check["name"]: (check["result"], check["detail"]) for check in saved["checks"]}
    return status, saved["verdict"], checks


def test_a_crash_a_hang_and_a_missing_package_each_cost_only_their_own_step():
    status, verdict, checks = run(
        [
            step(
                "crashes", "send('check', name='inner', result='running'); os.kill(os.getpid(), 9)"
            ),
            step("hangs", "time.sleep(600)", 0.3),
            step("lacks", "", needs=("json", "no_such_package")),
            step("works", ""),
        ]
    )
    assert (status, verdict) == (1, "failed")
    assert checks == {
        "crashes": ("failed", "the step ended with status -9"),
        "inner": ("failed", "the step ended with status -9"),
        "hangs": ("failed", "it was stopped after 0 s"),
        "lacks": ("not run", f"{sys.executable} lacks no_such_package"),
        "works": ("passed", ""),
    }


def test_a_run_that_has_no_time_left_stops_and_is_incomplete():
    status, verdict, checks = run([step("slow", "time.sleep(600)"), step("next", "")], 0.3)
    assert (status, verdict) == (1, "incomplete")
    assert [result for result, _ in checks.values()] == ["not run"] * 2
    assert checks["next"][1] == "no time was left"


def test_nothing_runs_after_an_essential_step_fails(capsys):
    status, _, checks = run([step("device", "exit('no card')", essential=True), step("next", "")])
    assert (status, checks["device"][0], checks["next"][0]) == (1, "failed", "not run")
    assert "no card" in capsys.readouterr().out


@pytest.mark.parametrize(("met", "expected"), [(True, (0, "passed")), (False, (1, "failed"))])
def test_a_figure_that_misses_its_goal_fails_the_run(met, expected):
    figure = dict.fromkeys(["measure", "ours", "peer", "ratio", "goal"], "") | {"met": met}
    assert run([step("figures", f"send('figure', **{figure})")])[:2] == expected


def test_each_outcome_of_a_test_is_a_check(script):
    script("import no_such_package", "test_lacks.py")
    source = """
        import pytest

        @pytest.fixture
        def misuse():
            yield
            raise RuntimeError("late")

        def test_passes(): pass
        def test_fails(): assert 1 == 2
        def test_skips(): pytest.skip("no second card")
        def test_fails_in_teardown(misuse): pass
    """
    script(source, "test_outcomes.py")
    options = ["-p", "gpu_check.pytest_plugin", "--continue-on-collection-errors"]
    options += ["--rootdir", str(Path.cwd()), str(Path.cwd())]
    _, _, checks = run([runner.Step("tests", ["-m", "pytest", *options])])
    assert {name.split("::")[-1]: result for name, (result, _) in checks.items()} == {
        "tests": "failed",
        "test_lacks.py": "not run",
        "test_passes": "passed",
        "test_fails": "failed",
        "test_skips": "not run",
        "test_fails_in_teardown": "failed",
    }
    assert checks["test_lacks.py"][1] == "it needs no_such_package"


@pytest.mark.cuda
def test_the_real_steps_pass_on_the_stub_and_are_marked_as_not_from_a_gpu():
    own_steps_and_one_of_tests = runner.default_steps(True, "within_five_percent")[:4]
    steps = [each._replace(seconds=600) for each in own_steps_and_one_of_tests]  # on busy cores
    status = runner.run(steps, runner.Results(Path("results.json"), stub=True), 3000)
    saved = json.loads(Path("results.json").read_text())
    assert (status, saved["counts"]) == (0, {"passed": 8}), saved["checks"]
    assert (saved["stub"], saved["note"], saved["card"]) == (True, runner.STUB_NOTE, "Stub")
    assert {"python", "numba", "numpy"} <= set(saved["versions"])
    figures = [("not a GPU" in each["measure"], each["met"]) for each in saved["figures"]]
    assert figures == [(True, None)] * 4
