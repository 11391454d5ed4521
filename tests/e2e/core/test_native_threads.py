"""Events from threads that Python did not start."""

from support.helpers import c_engine_only

pytestmark = c_engine_only


def test_a_native_thread_can_emit_while_the_thread_that_waits_for_it_holds_the_gil(python):
    done = python(
        "-c",
        "import ctypes, kprof; from kprof.core.kokkos import library\n"
        "libc, thread = ctypes.PyDLL(None), ctypes.c_ulong()\n"  # PyDLL keeps the GIL
        "mark = ctypes.CDLL(library()).kokkosp_profile_event\n"
        "with kprof.register(print):\n"
        "    libc.pthread_create(ctypes.byref(thread), None, mark, b'from a worker')\n"
        "    libc.pthread_join(thread, None)\n",
        timeout=60,
    )
    assert done.stdout == 'ProfileEvent: {name = "from a worker"}\n'
