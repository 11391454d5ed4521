"""Programs that a sampler could harm or misread. Each checks its own behaviour with `assert`.

Usage: sampler_programs.py FUNCTION TRACE RATE SCALE [LIBRARY]

The function runs inside a recording. SCALE multiplies its CPU time, and LIBRARY is a build of
sampler_library.cpp. A call of `last_work` shows that sampling went on to the end.
"""

import contextlib
import ctypes
import functools
import operator
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
import warnings
from pathlib import Path

import kprof

NAME, TRACE = sys.argv[1:3]
RATE, SCALE = map(int, sys.argv[3:5])
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
CORES = sorted(os.sched_getaffinity(0))
libc = ctypes.CDLL(None)


def repeat(action, seconds=0.04):
    """Call `action` until this thread has used `seconds` times SCALE of CPU time."""
    end = time.thread_time() + seconds * SCALE
    while time.thread_time() < end:
        action()


def add_up():
    return sum(range(2000))  # the busy line


def work(seconds=0.04):
    repeat(add_up, seconds)


def last_work():
    work()


def child_work():
    """Work in a process that will not run its exit handlers, and let the samples be written."""
    work(0.06)
    time.sleep(0.03 * SCALE)


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def fork_and_wait(child):
    if not (pid := os.fork()):
        child()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def library():
    return ctypes.CDLL(sys.argv[5])


# Forking and exec


def forks():
    for _ in range(20):
        fork_and_wait(int)
    fork_and_wait(child_work)


def forks_with_callbacks():
    os.register_at_fork(before=add_up, after_in_parent=add_up, after_in_child=add_up)
    forks()


def forks_from_a_thread():
    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of this without kprof too
    in_thread(forks)


def daemonises():
    reading, writing = os.pipe()

    def detach():
        os.setsid()
        if not os.fork():
            os.chdir("/")
            os.closerange(0, writing)
            os.closerange(writing + 1, 1024)
            child_work()
            os.write(writing, b"done")

    fork_and_wait(detach)
    os.close(writing)
    assert os.read(reading, 4) == b"done"


def forks_and_then_blocks_in_c():
    """No bytecode runs between these calls, so the sampler's restart stays pending."""
    calls = [os.fork, functools.partial(libc.usleep, 30_000)]
    pid, interrupted = map(operator.call, calls)
    if not pid:
        child_work()
        os._exit(interrupted)
    assert (interrupted, os.waitpid(pid, 0)[1]) == (0, 0)


def uses_preexec_fn():
    for _ in range(3):
        subprocess.run(["true"], preexec_fn=lambda: work(0.01), check=True)


def execs():
    """The new program has default handlers, unblocks every signal, and uses the CPU."""
    last_work()
    time.sleep(0.03 * SCALE)
    libc.sigprocmask(signal.SIG_BLOCK, b"\xff" * 128, None)
    work(0.005)
    code = "import signal; signal.pthread_sigmask(signal.SIG_SETMASK, []); sum(range(3_000_000))"
    os.execve(sys.executable, [sys.executable, "-S", "-c", code], {})


@contextlib.contextmanager
def loader_lock_held(hold):
    """Have another thread call `hold` under the dynamic loader's lock, as threadpoolctl does."""
    warnings.simplefilter("ignore", DeprecationWarning)
    is_inside = threading.Event()

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    def callback(*_):
        is_inside.set()
        hold()
        return 1

    thread = threading.Thread(target=libc.dl_iterate_phdr, args=(callback, None))
    thread.start()
    is_inside.wait()
    time.sleep(0.03)  # the sampler's thread now waits for the lock
    yield
    thread.join()


def forks_while_the_loader_needs_the_gil():
    with loader_lock_held(lambda: time.sleep(0.1)):
        fork_and_wait(int)


def forks_while_the_loader_stays_locked():
    last_work()
    time.sleep(0.03 * SCALE)
    has_forked = threading.Event()
    with loader_lock_held(has_forked.wait):
        fork_and_wait(int)
        has_forked.set()


# Signals


def profiles_itself():
    received = []
    for number, timer in [
        (signal.SIGPROF, signal.ITIMER_PROF),
        (signal.SIGVTALRM, signal.ITIMER_VIRTUAL),
        (signal.SIGALRM, signal.ITIMER_REAL),
    ]:
        signal.signal(number, lambda number, _: received.append(number))
        signal.setitimer(timer, 0.001, 0.001)
        while received.count(number) < 5:
            add_up()
        signal.setitimer(timer, 0)


def handles_every_signal():
    last_work()
    received = []
    for number in CATCHABLE - {signal.SIGCHLD}:
        signal.signal(number, lambda number, _: received.append(number))
    work()
    fork_and_wait(int)
    work()
    signal.raise_signal(signal.SIGURG)
    assert received == [signal.SIGURG]


def resets_every_signal():
    for action in (signal.SIG_IGN, signal.SIG_DFL):
        for number in CATCHABLE:
            signal.signal(number, action)
        work(0.02)


def resets_every_signal_in_c():
    for number in CATCHABLE:
        libc.signal(number, None)
    work()


def waits_for_every_signal():
    signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)

    def check():
        add_up()
        assert not signal.sigpending()

    def serve():
        for _ in range(5):
            assert signal.sigtimedwait(CATCHABLE, 0.02) is None
            work(0.005)

    repeat(check)
    in_thread(serve)
    os.kill(os.getpid(), signal.SIGUSR1)  # this would kill the process if any thread accepted it
    assert signal.sigwait(CATCHABLE) == signal.SIGUSR1
    signal.pthread_sigmask(signal.SIG_UNBLOCK, CATCHABLE)


def blocks_every_signal_in_c():
    libc.sigprocmask(signal.SIG_BLOCK, b"\xff" * 128, None)
    work()
    while signal.sigpending():  # the sampler discards its signal once it sees the mask
        add_up()
    libc.sigprocmask(signal.SIG_UNBLOCK, b"\xff" * 128, None)


def makes_system_calls():
    repeat(
        lambda: (add_up(), expect_zero(libc.poll(None, 0, 0)), expect_zero(libc.usleep(20))), 0.1
    )


def expect_zero(result):
    assert result == 0


# Threads, stacks and descriptors


def uses_small_stacks():
    threading.stack_size(1 << 16 if sys.version_info < (3, 14) else 1 << 18)
    in_thread(work)


def starts_short_threads():
    for _ in range(2000):
        in_thread(int)


def keeps_many_threads():
    release = threading.Event()
    threads = [threading.Thread(target=release.wait) for _ in range(1500)]
    for thread in threads:
        thread.start()
    work(0.2)
    release.set()
    for thread in threads:
        thread.join()


def recurses():
    def descend(depth):
        return descend(depth - 1) if depth else work()

    sys.setrecursionlimit(101_000)
    descend(100_000)


def closes_every_descriptor():
    for _ in range(3):
        os.closerange(3, 1024)
        with open("data", "wb", buffering=0) as file:
            assert file.fileno() == 3
            work(0.02)
        assert os.path.getsize("data") == 0


def switches_greenlets():
    import greenlet

    def run():
        while True:
            add_up()
            greenlet.getcurrent().parent.switch()

    greenlets = [greenlet.greenlet(run) for _ in range(10)]
    repeat(lambda: [one.switch() for one in greenlets], 0.2)


# Native code, from sampler_library.cpp


def throws_exceptions():
    throw = library().throw_and_catch
    thread = threading.Thread(target=repeat, args=(lambda: throw(100), 0.2))
    thread.start()
    repeat(lambda: expect_zero(throw(100) - 100), 0.2)
    thread.join()


def loads_libraries():
    import _ctypes

    def load(path):
        loaded = ctypes.CDLL(path)
        expect_zero(loaded.throw_and_catch(20) - 20)
        _ctypes.dlclose(loaded._handle)

    paths = [shutil.copy(sys.argv[5], f"./copy{number}.so") for number in range(3)]
    thread = threading.Thread(target=repeat, args=(lambda: load(paths[0]), 0.2))
    thread.start()
    repeat(lambda: [load(path) for path in paths[1:]], 0.2)
    thread.join()


def polls_in_c():
    repeat(lambda: expect_zero(library().count_interrupted_calls(200)), 0.3)


def uses_the_smallest_stack():
    expect_zero(library().spin_on_smallest_stack(100 * SCALE))


def uses_a_signal_stack():
    expect_zero(library().spin_with_signal_stack(50 * SCALE))


def separate_from_the_sampler():
    """The sampler's thread can look at a running thread only from another core."""
    for thread_id in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread_id, CORES[:1] if thread_id == os.getpid() else CORES[-1:])


def keeps_in_step_with_the_tick():
    """Each tick falls in the long part of the loop, so the timer never sees the short part."""
    spin_until = library().spin_until_phase
    separate_from_the_sampler()
    start, cpu_start = time.monotonic(), time.thread_time()
    while time.monotonic() < start + 2.5 * SCALE:
        spin_until(30)
        spin_until(70)
    share = (time.thread_time() - cpu_start) / (time.monotonic() - start)
    Path("share-of-a-core").write_text(str(share if len(CORES) > 1 else 0))


def keeps_out_of_step():
    spin = library().spin_microseconds
    separate_from_the_sampler()
    for number in range(800):
        spin(1000 + number * 7919 % 2000)
        spin(500 + number * 104729 % 1500)


# Endings, and what is recorded


def exits_at_once():
    last_work()
    time.sleep(0.03 * SCALE)
    os._exit(0)


def is_killed():
    last_work()
    time.sleep(0.03 * SCALE)
    os.kill(os.getpid(), signal.SIGKILL)


def leaves_daemon_threads():
    for _ in range(2):
        threading.Thread(target=work, args=(1000,), daemon=True).start()


def works_and_waits():
    with kprof.region("outer"):
        with kprof.region("busy"):
            work()
        time.sleep(0.06 * SCALE)  # the waiting line


def pauses():
    def while_paused():
        work()
        time.sleep(0.04)

    work()
    kprof.pause()
    while_paused()
    kprof.resume()


def nests_and_restarts():
    def inside():
        work()

    threading.Thread(target=work, args=(0.05,)).start()
    for _ in range(10):
        with kprof.record(lines=True, auto=False):
            add_up()
    with kprof.record("inner", lines=True, auto=False, force=True):
        inside()


def restarts():
    """This runs before the recording, so each of these starts the sampler afresh."""
    threading.Thread(target=work, args=(0.1,)).start()
    for _ in range(20):
        with kprof.record(lines=True, auto=False, rate=RATE):
            add_up()
    assert not libc.signal(signal.SIGURG, None)  # its action is the default again


def frees_its_code():
    """Each function is freed soon after it runs, and other strings take the memory of its name."""
    size, other_strings = 400, [None] * 50  # few other objects are of this size

    def template():
        sum(range(200_000))

    for number in range(30 * SCALE):
        code = template.__code__.replace(co_qualname=f"short_lived{number}".ljust(size, "0"))
        types.FunctionType(code, globals())()
        del code
        for index in range(len(other_strings)):
            other_strings[index] = "other_string".ljust(size, "0")
        time.sleep(0.015)
        for index in range(len(other_strings)):
            other_strings[index] = None


def lacks_perf_events():
    expect_zero(library().forbid_perf_events())


def lacks_guarded_reads():
    expect_zero(library().forbid_process_vm_readv())


if __name__ == "__main__":
    program = globals()[NAME]
    if program in (restarts, lacks_perf_events, lacks_guarded_reads):
        program()
        program = work
    recording = kprof.record(TRACE, lines=True, rate=RATE, auto=False)
    recording.__enter__()
    program()
    last_work()
    if program is not leaves_daemon_threads:  # that one is still recording as Python shuts down
        recording.__exit__(None, None, None)
