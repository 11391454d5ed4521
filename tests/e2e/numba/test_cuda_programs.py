"""numba.cuda programs under `kprof run`, on the stub driver."""

import inspect

import pytest

from kprof.events import DataEvent
from support import cuda_stub
from support.cuda_helpers import SPIN, rows_of_kind
from support.helpers import MS, Result, kinds

pytestmark = pytest.mark.cuda


@pytest.fixture
def run(cli, script):
    """A function that runs source code under `kprof run` on the stub, and returns the Result."""

    def run(source, *flags):
        head = "from support import cuda_stub; stub = cuda_stub.install()\nfrom numba import cuda\n"
        name = script(head + inspect.cleandoc(source) + "\nassert stub.misuse == []\n")
        env = cuda_stub.ENV | {"PYTHONWARNINGS": "ignore"}
        done = cli("run", "--force", "-o", "t.kprof", *flags, name, env=env)
        assert done.returncode == 0 and done.stderr.startswith("\nkprof: python"), done.stderr
        return Result("t.kprof")

    return run


def test_the_driver_starts_only_when_the_program_starts_it_and_a_fork_leaves_it_alone(run):
    result = run("""
        import os, kprof
        from support.cuda_kernels import spin
        from kprof.integrations.cuda import collect, stream_dev_id

        named = kprof.kernel(spin)
        kprof.fence(), collect(), stream_dev_id(0), named[1, 1]
        assert stub.calls == []
        stub.kernel_ns = 7_000_000
        named[1, 1](1, cuda.device_array(1))
        if not os.fork():
            stub.calls.clear()
            kprof.fence(), collect()
            os._exit(len(stub.calls))
        assert os.wait()[1] == 0
        import kprof.integrations.cuda.timing as timing
        timing.sleep = lambda seconds: stub.advance(seconds * 1e9)
    """)
    assert [(row["space"], row["calls"]) for row in rows_of_kind(result, "fence")] == [
        ("Serial", 2)
    ]
    assert result.row(SPIN)["device_ns"] == 7 * MS  # read at exit


def test_closing_a_context_keeps_its_times_frees_its_memory_and_never_uses_its_events(run):
    result = run("""
        from support.cuda_kernels import spin
        stub.drive_clock()
        for reset in (cuda.close, lambda: stub.cuDevicePrimaryCtxReset(0)):
            cuda.select_device(0)
            kept = cuda.device_array(10)[5:]
            cuda.jit(spin.py_func)[1, 1](1, kept)
            if reset is not cuda.close:
                cuda.synchronize()
            old_id = stub.contexts[0].id
            reset()
            if reset is cuda.close:  # cuda.h does not promise a new id after a reset
                stub.contexts[0].id = old_id
                stub.advance(2e9)  # a new anchor is needed, but its stream is gone
        cuda.select_device(0)
        cuda.jit(spin.py_func)[1, 1](1, kept)
    """)
    assert (result.row(SPIN)["calls"], result.row(SPIN)["device_calls"]) == (3, 3)
    data = [event for event in result.trace.events() if isinstance(event, DataEvent)]
    assert kinds(data[:3]) == ["AllocateData", "DeallocateData", "AllocateData"]


def test_the_fence_flag_adds_a_named_wait_after_each_launch_inside_its_region(run):
    source = """
        import kprof
        from support.cuda_kernels import spin
        stub.drive_clock()
        stub.kernel_ns, stream, x = 9_000_000, cuda.stream(), cuda.device_array(1)
        spin.compile("int64, float64[::1]")
        with kprof.region("phase"):
            spin[1, 1, stream](1, x)
            spin[1, 1](1, x)
        assert stub.waits == ["cuStreamSynchronize"] * 2
    """
    result = run(source, "--fence")
    assert result.shape == {"phase": {SPIN: {}, "kprof --fence": {}}}
    assert result.row("phase")["total_ns"] == result.row(SPIN)["device_ns"] == 18 * MS


def test_a_cached_kernel_is_named_and_its_load_counts_as_cached(run):
    source = """
        @cuda.jit(cache=True)
        def fill(x):
            x[0] = 1

        fill[1, 1](cuda.device_array(1))
        cuda.jit(cache=True)(fill.py_func)[1, 1](cuda.device_array(1))
        cuda.synchronize()
    """
    result = run(source)
    assert (result.row("fill", "compile")["calls"], result.row("fill", "compile")["cached"]) == (
        2,
        1,
    )
    assert result.row("fill")["device_ns"] == 200_000
