"""kprof against real Kokkos: Debian's old version in C++, and a new version inside PennyLane."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from kprof import events as ev
from kprof.core import kokkos
from support import mpi_helpers
from support.helpers import SUPPORT, Result
from support.kokkos_helpers import build_counter, counts_in

pytestmark = pytest.mark.slow
mpirun = mpi_helpers.mpirun  # a fixture

HEADERS = "/usr/include/trilinos"
TOOL_FENCE = "Kokkos::Tools::invoke_kokkosp_callback: Kokkos Profile Tool Fence"
CIRCUIT = """
    import sys
    import numpy as np
    from pennylane_lightning.lightning_kokkos_ops import MeasurementsC128, StateVectorC128

    def circuit():
        global state  # so that it is freed only when Python exits
        state = StateVectorC128(8)
        for layer in range(10):
            for wire in range(7):
                state.Hadamard([wire], False, [])
                state.RX([wire], False, [0.1 * layer])
                state.CNOT([wire, wire + 1], False, [])
        amplitudes = np.zeros(256, complex)
        state.DeviceToHost(amplitudes)
        state.HostToDevice(amplitudes)
        print("result", round(MeasurementsC128(state).expval("PauliZ", [0]), 9))

    if sys.argv[1] == "plain":
        circuit()
    else:
        import kprof
        if sys.argv[1] == "late":
            StateVectorC128(1)
        received = []
        with kprof.record("t"), kprof.register(received.append), kprof.region("circuit"):
            circuit()
        print("received all", received == list(kprof.load("t").events()))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder with `kokkos_app.cpp` built as the program `app` and the library `libapp.so`."""
    if not (shutil.which("c++") and os.path.exists(f"{HEADERS}/Kokkos_Core.hpp")):
        pytest.skip("needs g++ and libtrilinos-kokkos-dev")
    folder = tmp_path_factory.mktemp("kokkos")
    source = SUPPORT / "kokkos_app.cpp"
    link = ["app.o", "-ltrilinos_kokkoscore"]
    for words in (
        ["-std=c++17", "-w", "-fPIC", "-I", HEADERS, "-c", source, "-o", "app.o"],
        [*link, "-o", "app"],
        [*link, "-shared", "-o", "libapp.so"],
    ):
        subprocess.run(["c++", *words], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return build_counter(tmp_path_factory.mktemp("tool"), "-DDECLINE")


@pytest.fixture
def circuit(script, monkeypatch):
    """A script that uses Kokkos through PennyLane. Its argument is plain, record or late."""
    if not any(Path(folder, "pennylane_lightning").is_dir() for folder in sys.path):
        pytest.skip("needs `pip install --no-deps pennylane-lightning-kokkos`")
    for name, value in {"PROC_BIND": "false", "NUM_THREADS": "2", "WAIT_POLICY": "passive"}.items():
        monkeypatch.setenv(f"OMP_{name}", value)
    return script(CIRCUIT)


def kprof_counts(result):
    """Return kprof's counts from a summary, with the keys that the counting tool uses."""
    counts = Counter({("mark", mark["name"]): mark["count"] for mark in result["marks"]})
    counts.update(("metadata", key) for key in result["meta"]["metadata"])
    for row in result["rows"]:
        if row["kind"] == "copy":
            counts.update({("total", "copies"): row["calls"], ("total", "copied"): row["bytes"]})
        else:
            counts[row["kind"], row["name"]] += row["calls"]
    for memory in result["memory"]:
        counts["allocations", memory["space"]] = memory["allocations"]
        counts["allocated", memory["space"]] = memory["allocated_bytes"]
        counts["freed", memory["space"]] = memory["allocated_bytes"] - memory["live_bytes"]
    return dict(counts)


def tool_counts(done):
    """Return the counts that the counting tool printed, leaving out those that a summary lacks."""
    assert done.returncode == 0, done.stderr
    counts = counts_in(done.stdout).items()
    return {
        (kind, name): 1 if kind == "metadata" else count
        for (kind, name), count in counts
        if kind != "argument" and name not in ("position", "fence-address", "pops")
    }


def run(*command, **variables):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_an_unmodified_cpp_program_gives_the_counting_tools_counts(built, counter, cli):
    expected = tool_counts(run(built / "app", KOKKOS_PROFILE_LIBRARY=counter))
    done = cli("run", "-o", "t", "--", built / "app")
    assert (done.returncode, done.stdout) == (0, "sum 2497500\n")
    result = Result("t")
    assert kprof_counts(result) == expected
    assert expected["scan", "prefix"] == expected["section", "stepping"] == 5
    assert (result["complete"], result.codes) == (True, [])
    assert {"prefix", "10UnlabelledIdE"} <= set(result.shape["solve"]["step"])
    assert result["meta"]["metadata"]["mesh"] == "1000 cells"

    events = list(result.trace.events())
    blocks = {e.alloc.name: e.alloc for e in events if isinstance(e, ev.AllocateDataEvent)}
    copy, synced = (e for e in events if isinstance(e, ev.BeginDeepCopyEvent))
    assert copy.dst == ev.AllocDescriptor("Host", "saved", blocks["saved"].ptr + 128, 8000)
    assert (synced.src.space, synced.dst.space) == ("Host", "Device")
    assert [e for e in events if isinstance(e, ev.DualViewEvent)] == [
        ev.DualViewModifyEvent("dual_mirror", blocks["dual_mirror"].ptr, False),
        ev.DualViewSyncEvent("dual", blocks["dual"].ptr, True),
    ]

    for command in ("export --format perfetto -o p", "export --format chrome -o c"):
        assert cli(*command.split(), "t").returncode == 0
    assert '"prefix"' in Path("c").read_text()
    assert "stepping" in cli("report", "t", "--format", "html").stdout
    assert "prefix" in cli("view", "t").stdout


def test_a_cpp_program_gives_the_same_counts_with_totals_only(built, counter, cli):
    expected = tool_counts(run(built / "app", KOKKOS_PROFILE_LIBRARY=counter))
    assert cli("run", "--totals-only", "-o", "t", "--", built / "app").returncode == 0
    result = Result("t")
    assert (kprof_counts(result), result["folding"]["totals_only"]) == (expected, True)


def test_a_job_script_can_chain_to_the_users_tool(built, counter):
    tools = f"{kokkos.library()};{counter}"
    done = run(built / "app", KOKKOS_PROFILE_LIBRARY=tools, KPROF_OUTPUT="t")
    assert (kprof_counts(Result("t")), done.stderr) == (tool_counts(done), "")


@pytest.mark.parametrize("kprof_inside", [False, True])
def test_the_ranks_of_a_cpp_program_give_one_trace(built, mpirun, kprof_inside):
    mpi_launcher = [*mpirun, "-n", "3"]
    profiler = [sys.executable, "-m", "kprof", "run", "-o", "t", "--"]
    command = mpi_launcher + profiler if kprof_inside else profiler + mpi_launcher
    done = run(*command, built / "app")
    assert done.returncode == 0, done.stderr
    result = Result("t")
    assert sorted(process["rank"] for process in result["meta"]["processes"]) == [0, 1, 2]
    assert (result.calls["prefix"], result["complete"]) == (15, True)


def test_cpp_regions_nest_under_pythons(built, cli, script):
    source = f"""
        import ctypes, kprof
        app = ctypes.CDLL("{built}/libapp.so")
        app.start()
        with kprof.region("python"):
            app.solve()
    """
    assert cli("run", "-o", "t", script(source)).returncode == 0
    result = Result("t")
    assert "prefix" in result.shape["python"]["solve"]["step"]
    assert (result["processes"], result.codes) == (1, [])


def test_pennylane_gives_the_counting_tools_counts(circuit, counter, python, cli):
    alone = python(circuit, "plain", env={kokkos.TOOLS_VARIABLE: counter})
    expected = tool_counts(alone)
    assert sum(count for (kind, _), count in expected.items() if kind == "for") >= 210
    assert {"reduce", "fence", "freed", "metadata"} <= {kind for kind, _ in expected}

    done = cli("run", "-o", "t", circuit, "plain")
    assert done.stdout == alone.stdout.splitlines(keepends=True)[0]
    assert "Warning" not in done.stderr
    result = Result("t")
    assert kprof_counts(result) == expected
    assert (result["complete"], result.codes) == (True, [])
    assert result["meta"]["versions"]["kokkos"] == "5.1.0"
    assert TOOL_FENCE not in result.calls

    chained = cli("run", "-o", "both", circuit, "plain", env={kokkos.TOOLS_VARIABLE: counter})
    assert tool_counts(chained) == kprof_counts(Result("both")) == expected


def test_a_program_that_chooses_its_own_tool_is_not_aborted(built, circuit, counter, cli, script):
    choice = f"import os; os.environ['KOKKOS_PROFILE_LIBRARY'] = {counter!r}\n"
    new = [script(choice + Path(circuit).read_text(), "own.py"), "plain"]
    old = ["--", built / "app", f"--kokkos-tools-library={counter}"]
    for program in (new, old):
        done = cli("run", *program)
        assert tool_counts(done)["total", "copies"] and "not adding kprof" in done.stderr


def test_the_fence_flag_gives_the_counts_of_a_tool_that_accepts_fences(circuit, python, cli):
    expected = tool_counts(
        python(circuit, "plain", env={kokkos.TOOLS_VARIABLE: build_counter(".")})
    )
    cli("run", "-o", "t", "--fence", circuit, "plain")
    assert kprof_counts(Result("t")) == expected
    assert expected["fence", TOOL_FENCE] >= 420


def test_record_gets_kokkos_events_if_kokkos_starts_inside_the_block(circuit, python):
    done = python(circuit, "record")
    assert (done.stdout.splitlines()[-1], done.stderr) == ("received all True", "")
    result = Result("t")
    assert list(result.shape) == ["circuit"]
    ids = [e.event_id for e in result.trace.events() if isinstance(e, ev.BeginEvent)]
    assert len(ids) == len(set(ids)) > 210


@pytest.mark.parametrize(
    ("when", "engine", "words"),
    [("late", "c", "it started before"), ("record", "python", "engine cannot record Kokkos")],
)
def test_a_recording_that_misses_kokkos_says_so(circuit, python, when, engine, words):
    done = python(circuit, when, env={"KPROF_ENGINE": engine})
    assert (done.returncode, done.stderr.count(words)) == (0, 1)
    assert Result("t").calls == {"circuit": 1}
