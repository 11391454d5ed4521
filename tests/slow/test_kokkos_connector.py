"""`--tool libtool.so`, and the shortening of C++ kernel names, with real Kokkos programs."""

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
strict_library = strict_tool.strict_library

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


def kernels_in_logs(logs):
    """Return {kernel name: number of calls}, as the tool logged them."""
    kernels = (line for log in logs for line in log if line.startswith(("for ", "reduce ")))
    return Counter(line.partition(" ")[2].rpartition(" @")[0] for line in kernels)


def kernels_in_trace(trace):
    """Return {kernel name: number of calls}, as kprof recorded them."""
    rows = (row for row in Result(trace)["rows"] if row["kind"] in ("for", "reduce"))
    return {row["name"]: row["calls"] for row in rows}


@pytest.mark.parametrize("also_in_the_environment", [False, True])
def test_kokkos_itself_calls_the_library_of_a_cpp_program(
    app, strict_library, cli, also_in_the_environment
):
    variables = {"KOKKOS_TOOLS_LIBS": strict_library} if also_in_the_environment else {}
    done = cli("run", "-o", "t", "--tool", strict_library, "--", app, env=variables)
    assert (done.returncode, done.stdout) == (0, "strict tool is done\n"), done.stderr
    (log,) = finished_logs()
    assert log[0] == "init 1 20210225" and "replay" not in done.stderr
    assert kernels_in_logs([log]) == kernels_in_trace("t") and len(kernels_in_trace("t")) == 4
    report = cli("report", "t", "--full").stdout
    for name in ("main::lambda", "Axpy [float]", "Axpy [double]", "Axpy/Init"):
        assert f"\n{name}  " in report


def test_there_is_a_warning_if_an_old_kokkos_will_ignore_the_arguments(app, strict_library, cli):
    assert (
        "ignores --tool-args"
        in cli("run", "--tool", strict_library, "--tool-args=1", "--", app).stderr
    )


def test_a_second_library_gets_a_replay(app, strict_library, cli):
    second = shutil.copy(strict_library, "libsecond.so")
    done = cli("run", "-o", "t", "--tool", strict_library, "--tool", second, "--", app)
    assert [kernels_in_logs([log]) for log in finished_logs()] == [kernels_in_trace("t")] * 2
    assert "libsecond.so reads its own clock" in done.stderr and "libstrict" not in done.stderr


def test_a_cpp_child_of_python_reaches_the_library_once(app, strict_library, cli, script):
    source = f"import subprocess; subprocess.run([{app!r}])"
    assert cli("run", "-o", "t", "--tool", strict_library, script(source)).returncode == 0
    assert (
        kernels_in_logs(finished_logs()) == kernels_in_trace("t")
        and len(kernels_in_trace("t")) == 4
    )


def test_a_cpp_program_is_counted_both_when_run_directly_and_when_run_by_python(
    app, strict_library, cli, script
):
    script(f"import subprocess; subprocess.run([{app!r}])")
    job = script(f"{app}\n{sys.executable} script.py", "job.sh")
    assert cli("run", "-o", "t", "--tool", strict_library, "--", "sh", job).returncode == 0
    assert kernels_in_logs(finished_logs()) == kernels_in_trace("t") and set(
        kernels_in_trace("t").values()
    ) == {2}


@pytest.mark.parametrize("through_a_shell", [False, True])
def test_kokkos_inside_python_reaches_the_library_once(
    strict_library, cli, script, through_a_shell
):
    if not any(Path(folder, "pennylane_lightning").is_dir() for folder in sys.path):
        pytest.skip("needs pennylane-lightning-kokkos")
    program = [script(CIRCUIT)]
    if through_a_shell:  # the launcher cannot tell that this is Python, and sets the chain
        program = ["--", "sh", script(f"{sys.executable} script.py", "job.sh")]
    flags = ["-o", "t", "--tool", strict_library]
    done = cli("run", *flags, *program, env={"OMP_PROC_BIND": "false"})
    assert done.returncode == 0, done.stderr
    (log,) = finished_logs()
    assert (
        kernels_in_logs([log]) == kernels_in_trace("t") and sum(kernels_in_trace("t").values()) > 6
    )
    assert "region circuit" in log and any(line.startswith("fact ") for line in log)
    assert "spans late" in done.stderr
    report = cli("report", "t", "--full", env={"COLUMNS": "96"}).stdout
    kernels = report.partition("Top kernels")[2].partition("\n\n")[0]
    assert "<applyCNOT>" in kernels and "Pennylane::" not in kernels


def test_kokkos_loads_the_library_only_in_processes_where_kprof_does_not_call_it(
    strict_library, script, cli
):
    show = 'echo "${KOKKOS_TOOLS_LIBS##*/}"'
    script(f"import os; os.system({show!r})")
    script(f"{show}\n{sys.executable} script.py", "job.sh")
    outside, inside, _ = cli("run", "--tool", strict_library, "--", "sh", "job.sh").stdout.split(
        "\n", 2
    )
    assert (outside, inside in ("libkprof.so", "")) == ("libstrict.so", True)
    users_chain = {"KOKKOS_TOOLS_LIBS": "/opt/libtheirs.so"}
    done = cli("run", "--tool", strict_library, "--", "sh", "-c", show, env=users_chain)
    assert done.stdout == "libtheirs.so\n"
