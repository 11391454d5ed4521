"""A stress test: threads emit events while others fork, and start and stop recordings.

python engine_stress.py SECONDS

It works in the current folder, and prints how many times each job ran in the recording `whole`.
"""

import asyncio
import contextlib
import faulthandler
import functools
import gc
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback

# The sanitizers understand the workqueue layer's locks, and the layer still works after a fork.
os.environ.update(NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="3")
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import kprof
from kprof.core.backend import engine
from support import span_forms

# A sanitizer's own locks do not survive a fork. So under a sanitizer, the other jobs are held
# between actions, inside their spans, during each fork.
HOLD_JOBS_AT_FORK = "LD_PRELOAD" in os.environ
TIMEOUT = 120  # seconds, after which a process is taken to be deadlocked


class Job(threading.Thread):
    """A thread that repeats an action until `stopping` is set.

    It sleeps for up to `max_sleep` seconds between actions. Holding its `lock` holds it up.
    """

    def __init__(self, action, max_sleep=0.001):
        super().__init__()
        self.action = action
        self.max_sleep = max_sleep
        self.lock = threading.Lock()
        self.runs = 0
        self.stopping = False

    def run(self):
        while not self.stopping:
            with kprof.region("job"), self.lock:
                self.action()
            self.runs += 1
            time.sleep(random.random() * self.max_sleep)


def every_form():
    for use in span_forms.FORMS.values():
        use()


def compiled():
    span_forms.loop(50)


def tasks():
    """Run some asyncio tasks, and abandon one with a region open."""
    span_forms.tasks(10)
    loop = asyncio.new_event_loop()
    loop.create_task(never_ends())._log_destroy_pending = False
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()  # a garbage collection on any thread can now free the task's track


async def never_ends():
    kprof.push_region("abandoned")
    await asyncio.Future()


def short_thread():
    """Run a thread that exits with a region open, and wait until the OS has ended it."""
    thread = threading.Thread(target=kprof.push_region, args=["abandoned"])
    thread.start()
    thread.join()
    while os.path.exists(f"/proc/self/task/{thread.native_id}"):
        time.sleep(0.001)


def short_recording():
    options = {name: random.random() < 0.5 for name in ("auto", "memory")}
    size = random.choice([1 << 14, 1 << 30])
    with kprof.record(max_size=size, **options) as recording:
        every_form()
        time.sleep(random.random() / 50)
    recording.summary()


def short_listener():
    with kprof.register(lambda event: span_forms.decorated(event)):
        every_form()
        time.sleep(random.random() / 100)


def short_pause():
    kprof.pause()
    time.sleep(random.random() / 200)
    kprof.resume()
    gc.collect(1)


def fork(others):
    """Fork a child that makes a recording of its own. `others` are the other jobs."""
    with contextlib.ExitStack() as stack:
        for job in others if HOLD_JOBS_AT_FORK else ():
            stack.enter_context(job.lock)
        pid = os.fork()
    if pid == 0:
        signal.alarm(TIMEOUT)
        try:
            folder = f"child-{os.getpid()}"
            with kprof.record(folder, memory=True), kprof.register(id), kprof.region("child"):
                span_forms.annotated_inside(3)
                span_forms.arrays()
            shutil.rmtree(folder)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def stress(seconds, *extra_actions):
    """Run the standard jobs and `extra_actions` at once. Return how many times each ran."""
    jobs = {action.__name__: Job(action) for action in (every_form, compiled, tasks, short_thread)}
    jobs |= {action.__name__: Job(action, 0.05) for action in extra_actions}
    jobs["fork"] = Job(functools.partial(fork, list(jobs.values())), 0.2)
    for job in jobs.values():
        job.start()
    end = time.monotonic() + seconds
    while time.monotonic() < end or any(job.runs < 3 for job in jobs.values()):
        time.sleep(0.05)
    for job in jobs.values():
        job.stopping = True
    for job in jobs.values():
        job.join()
    return {name: job.runs for name, job in jobs.items()}


def exit_on_error(failure):
    """Exit at once after an exception in any thread or finalizer."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def one_at_a_time(function):
    """Return a wrapper that lets only one thread at a time call `function`."""
    lock = threading.Lock()

    def call(*arguments):
        with lock:
            return function(*arguments)

    return call


def main(seconds):
    if engine.NAME != "c":  # without libkprof, this layer aborts if two threads enter it
        span_forms.loop = one_at_a_time(span_forms.loop)
    faulthandler.dump_traceback_later(seconds + 2 * TIMEOUT, exit=True)
    threading.excepthook = sys.unraisablehook = exit_on_error
    # Finish all lazy imports now, so that no child is forked in the middle of one.
    with kprof.record(memory=True) as recording:
        short_listener()
        tasks()
    recording.summary()
    sys.setswitchinterval(1e-4)
    # With no other recording open, these jobs switch the engine between idle and active.
    stress(seconds / 2, short_recording, short_listener, short_pause)
    with (
        kprof.record("whole", memory=True, max_size=1 << 40),
        kprof.record("totals", memory=True, totals_only=True),
    ):
        print(json.dumps(stress(seconds / 2, short_recording, short_listener)))


if __name__ == "__main__":
    main(float(sys.argv[1]))
