"""Programs on numba.cuda's simulator, which needs no CUDA compiler.

`make test-cuda` runs these tests again, on the simulator of the numba-cuda package.
"""

import os
import subprocess
import sys

import pytest

from kprof.events import BeginFenceEvent, BeginParallelForEvent, DataEvent, device_id
from support.cuda_helpers import rows_of_kind
from support.helpers import Result, kinds
from support.numba_helpers import SIMULATOR

PROGRAM = """\
import numpy as np
from numba import cuda
import kprof

@kprof.kernel
@cuda.jit(device=True)
def twice(value):
    return 2 * value

@cuda.jit
def double(x):
    x[cuda.grid(1)] = twice(x[cuda.grid(1)])

@kprof.kernel("mine", kind="scan", bytes=32)
@cuda.jit
def add(x, y):
    y[cuda.grid(1)] += x[cuda.grid(1)]

host, stream = np.arange(4.0), cuda.stream()
d = cuda.to_device(host)
double[2, 2, stream](d)
stream.synchronize()
add.forall(4)(cuda.In(np.ones(4)), d)
e = cuda.device_array_like(d)
e.copy_to_device(d)
part = e[1:]
del d, e
double[1, 4](host)
cuda.synchronize()
kprof.fence("all")
print(part.copy_to_host(), host)
"""


@pytest.fixture(
    scope="module", params=["default", pytest.param("make test-cuda", marks=pytest.mark.cuda)]
)
def run(tmp_path_factory):
    """A function that runs PROGRAM under `kprof run`, once for each set of flags."""
    folder = tmp_path_factory.mktemp("simulator")
    (folder / "app.py").write_text(PROGRAM)

    def run(*flags):
        trace = folder / f"t{len(flags)}.kprof"
        if not trace.exists():
            command = [sys.executable, "-m", "kprof", "run", "-o", trace, *flags, folder / "app.py"]
            env = os.environ | SIMULATOR
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.stdout == "[3. 5. 7.] [0. 2. 4. 6.]\n", done.stderr
            assert done.stderr.startswith("\nkprof: python")  # no notice before the report
        return Result(trace)

    return run


def test_launches_have_their_shape_and_stream_and_no_device_time(run):
    result = run()
    double, mine = result.row("double"), result.row("mine")
    assert (double["calls"], double["space"], double["line"]) == (2, "Cuda", 10)
    assert (mine["kind"], mine["bytes"], mine["grid"]) == ("scan", 32, [4, 1, 1])
    assert [row["device_ns"] for row in result["rows"]] == [None] * len(result["rows"])
    assert "twice" not in result.calls
    launches = [e for e in result.trace.events() if isinstance(e, BeginParallelForEvent)]
    assert [e.dev_id for e in launches] == [device_id("Cuda", 0, 2), device_id("Cuda", 0, 1)]


def test_copies_have_exact_bytes_and_say_whether_they_were_implicit(run):
    assert {
        row["name"]: (row["bytes"], row["implicit"]) for row in rows_of_kind(run(), "copy")
    } == {
        "copy to device at app.py:20": (32, False),
        "mine: x to device": (32, True),
        "copy on device at app.py:25": (32, False),
        "double: x to device": (32, True),
        "double: x to host": (32, True),
        "copy to host at app.py:31": (24, False),
    }


def test_a_block_lives_as_long_as_any_slice_of_it(run):
    events = [event for event in run().trace.events() if isinstance(event, DataEvent)]
    assert list(zip(kinds(events), (e.alloc.name for e in events), strict=True))[:7] == [
        ("AllocateData", "app.py:20"),
        ("AllocateData", "mine: x"),
        ("DeallocateData", "mine: x"),
        ("AllocateData", "app.py:24"),
        ("DeallocateData", "app.py:20"),
        ("AllocateData", "double: x"),
        ("DeallocateData", "double: x"),
    ]
    assert {(e.alloc.space, e.alloc.size) for e in events} == {("Cuda", 32)}


def test_the_only_fences_are_the_programs(run):
    fences = [e for e in run().trace.events() if isinstance(e, BeginFenceEvent)]
    assert [(e.name, e.dev_id) for e in fences] == [
        ("stream.synchronize at app.py:22", device_id("Cuda", 0, 2)),
        ("cuda.synchronize at app.py:29", device_id("Cuda", 0, 0)),
        ("all", 0),
        ("all", device_id("Cuda", 0, 0)),
    ]


def test_with_no_automatic_hooks_only_annotations_and_their_forced_fences_show(run):
    result = run("--no-auto", "--fence")
    assert result.calls == {"mine": 1, "kprof --fence": 1, "all": 1}
    assert result.row("mine")["space"] == "Cuda" and result["memory"] == []


def test_a_host_program_gets_one_fence_and_never_loads_numba_cuda(python):
    source = """if True:
        import sys, numba, kprof
        from kprof.integrations.cuda import collect, hooks_suppressed, stream_dev_id
        with kprof.record() as recording, hooks_suppressed():
            kprof.fence(), collect()
        print(len(list(recording.trace().events())), "numba.cuda" in sys.modules)
        import numba.cuda
        with kprof.record() as recording:
            kprof.fence()
        print(len(list(recording.trace().events())))
    """
    assert python("-c", source, env=SIMULATOR).stdout == "2 False\n2\n"
