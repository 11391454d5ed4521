"""`--tool libtool.so`, and short names, with real Kokkos programs."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from support import strict_tool
from support.helpers import Result
from support.strict_tool import finished_logs

pytestmark = pytest.mark.slow
strict = strict_tool.strict

HEADERS = "/usr/include/trilinos"
APP = """
    #include <Kokkos_Core.hpp>
    namespace app {
    template <class T> struct Axpy {
        struct Init {};
        void operator()(int) const {}
        void operator()(Init, int) const {}
    };
    }
    int main() {
        Kokkos::ScopeGuard guard;
        Kokkos::parallel_for(1, [](int) {});
        Kokkos::parallel_for(1, app::Axpy<float>());
        Kokkos::parallel_for(1, app::Axpy<double>());
        using Init = Kokkos::RangePolicy<app::Axpy<double>::Init>;
        Kokkos::parallel_for(Init(0, 1), app::Axpy<double>());
    }
"""
CIRCUIT = """
    import kprof
    from pennylane_lightning.lightning_kokkos_ops import MeasurementsC128, StateVectorC128

    with kprof.region("circuit"):
        state = StateVectorC128(4)
        for wire in range(3):
            state.Hadamard([wire], False, [])
            state.CNOT([wire, wire + 1], False, [])
        MeasurementsC128(state).expval("PauliZ", [0])
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    if not (shutil.which("c++") and os.path.exists(f"{HEADERS}/Kokkos_Core.hpp")):
        pytest.skip("needs g++ and libtrilinos-kokkos-dev")
    path = tmp_path_factory.mktemp("app") / "app"
    flags = ["-w", "-I", HEADERS, "-x", "c++", "-", "-o", path, "-ltrilinos_kokkoscore"]
    subprocess.run(["c++", *flags], input=APP, text=True, check=True)
    return str(path)


def told(logs):
    kernels = (line for log in logs for line in log if line.startswith(("for ", "reduce ")))
    return Counter(line.partition(" ")[2].rpartition(" @")[0] for line in kernels)


def recorded(trace):
    rows = (row for row in Result(trace)["rows"] if row["kind"] in ("for", "reduce"))
    return {row["name"]: row["calls"] for row in rows}


@pytest.mark.parametrize("also_in_the_environment", [False, True])
def test_kokkos_itself_calls_the_library_of_a_cpp_program(
    app, strict, cli, also_in_the_environment
):
    variables = {"KOKKOS_TOOLS_LIBS": strict} if also_in_the_environment else {}
    done = cli("run", "-o", "t", "--tool", strict, "--", app, env=variables)
    assert (done.returncode, done.stdout) == (0, "strict tool is done\n"), done.stderr
    (log,) = finished_logs()
    assert log[0] == "init 1 20210225" and "replay" not in done.stderr
    assert told([log]) == recorded("t") and len(recorded("t")) == 4
    for name in ("main::lambda", "Axpy [float]", "Axpy [double]", "Axpy/Init"):
        assert f"\n{name}  " in done.stderr


def test_arguments_that_an_old_kokkos_drops_are_not_dropped_in_silence(app, strict, cli):
    assert "ignores --tool-args" in cli("run", "--tool", strict, "--tool-args=1", "--", app).stderr


def test_a_second_library_gets_a_replay(app, strict, cli):
    second = shutil.copy(strict, "libsecond.so")
    done = cli("run", "-o", "t", "--tool", strict, "--tool", second, "--", app)
    assert [told([log]) for log in finished_logs()] == [recorded("t")] * 2
    assert "libsecond.so reads its own clock" in done.stderr and "libstrict" not in done.stderr


def test_a_cpp_child_of_python_reaches_the_library_once(app, strict, cli, script):
    source = f"import subprocess; subprocess.run([{app!r}])"
    assert cli("run", "-o", "t", "--tool", strict, script(source)).returncode == 0
    assert told(finished_logs()) == recorded("t") and len(recorded("t")) == 4


def test_a_job_that_starts_cpp_itself_and_through_python_misses_neither(app, strict, cli, script):
    script(f"import subprocess; subprocess.run([{app!r}])")
    job = script(f"{app}\n{sys.executable} script.py", "job.sh")
    assert cli("run", "-o", "t", "--tool", strict, "--", "sh", job).returncode == 0
    assert told(finished_logs()) == recorded("t") and set(recorded("t").values()) == {2}


@pytest.mark.parametrize("through_a_shell", [False, True])
def test_kokkos_inside_python_reaches_the_library_once(strict, cli, script, through_a_shell):
    if not any(Path(folder, "pennylane_lightning").is_dir() for folder in sys.path):
        pytest.skip("needs pennylane-lightning-kokkos")
    program = [script(CIRCUIT)]
    if through_a_shell:  # the launcher cannot tell that this is Python, and sets the chain
        program = ["--", "sh", script(f"{sys.executable} script.py", "job.sh")]
    flags = ["-o", "t", "--tool", strict]
    done = cli("run", *flags, *program, env={"OMP_PROC_BIND": "false", "COLUMNS": "120"})
    assert done.returncode == 0, done.stderr
    (log,) = finished_logs()
    assert told([log]) == recorded("t") and sum(recorded("t").values()) > 6
    assert "region circuit" in log and any(line.startswith("fact ") for line in log)
    assert "spans late" in done.stderr
    assert "<applyCNOT>" in done.stderr and "Pennylane::" not in done.stderr


def test_a_library_is_chained_only_where_kprof_does_not_feed_it(strict, script, cli):
    show = 'echo "${KOKKOS_TOOLS_LIBS##*/}"'
    script(f"import os; os.system({show!r})")
    script(f"{show}\n{sys.executable} script.py", "job.sh")
    outside, inside, _ = cli("run", "--tool", strict, "--", "sh", "job.sh").stdout.split("\n", 2)
    assert (outside, inside in ("libkprof.so", "")) == ("libstrict.so", True)
    theirs = {"KOKKOS_TOOLS_LIBS": "/opt/libtheirs.so"}
    done = cli("run", "--tool", strict, "--", "sh", "-c", show, env=theirs)
    assert done.stdout == "libtheirs.so\n"
