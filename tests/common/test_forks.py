"""Locks and callbacks in a forked child."""

import json
import os
import signal
import threading
import weakref

import pytest

from kprof.common.forks import after_fork, fork_safe_lock

# Python 3.12 warns of a fork while other threads run, which is the case under test.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def result_in_child(function):
    """Fork, call `function` in the child, and return its result, which must be JSON data."""
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # a deadlock fails the test, and does not hang it
            os.write(write_end, json.dumps(function()).encode())
            status = 0
        finally:
            os._exit(status)
    os.close(write_end)
    with open(read_end) as pipe:
        output = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0
    return json.loads(output)


def is_free(lock):
    """Whether a thread other than this one can take the lock."""
    results = []

    def try_lock():
        results.append(lock.acquire(blocking=False))
        if results[0]:
            lock.release()

    thread = threading.Thread(target=try_lock)
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def held_by_another_thread():
    """A fork-safe lock that another thread holds, twice over, until the test ends."""
    lock = fork_safe_lock()
    holding, finished = threading.Event(), threading.Event()

    def hold():
        with lock, lock:
            holding.set()
            finished.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    holding.wait()
    yield lock
    finished.set()
    thread.join()


@pytest.fixture
def on_fork():
    """Like `after_fork`, which cannot be undone, but the callback runs only during this test."""
    active = True

    def register(callback):
        after_fork(lambda: callback() if active else None)

    yield register
    active = False


def test_a_lock_that_another_thread_held_is_free_in_the_child_only(held_by_another_thread):
    lock = held_by_another_thread
    assert result_in_child(lambda: lock.acquire(blocking=False)) is True
    assert not lock.acquire(blocking=False)


def test_a_lock_that_the_forking_thread_held_stays_held_until_that_thread_releases_it():
    lock = fork_safe_lock()

    def release_twice():
        states = [is_free(lock)]
        for _ in range(2):
            lock.release()
            states.append(is_free(lock))
        return states

    with lock, lock:
        assert result_in_child(release_twice) == [False, False, True]
    assert is_free(lock)


def test_a_free_lock_is_still_free_in_the_child():
    lock = fork_safe_lock()
    assert result_in_child(lambda: is_free(lock)) is True


def test_callbacks_run_in_order_of_registration_and_only_in_the_child(on_fork):
    calls = []
    on_fork(lambda: calls.append("first"))
    on_fork(lambda: calls.append("second"))
    assert result_in_child(lambda: calls) == ["first", "second"]
    assert calls == []


def test_locks_are_released_before_any_callback_runs(on_fork, held_by_another_thread):
    acquired = []
    on_fork(lambda: acquired.append(held_by_another_thread.acquire(blocking=False)))
    assert result_in_child(lambda: acquired) == [True]


def test_an_unused_lock_is_not_kept_alive():
    reference = weakref.ref(fork_safe_lock())
    assert reference() is None
