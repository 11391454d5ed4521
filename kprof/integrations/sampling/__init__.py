"""The fallback for `sample`: pyinstrument's profile hook, where the line sampler cannot run.

Normally the line sampler (kprof/integrations/lines.py) takes the samples, and nothing here runs.

sampler.py    takes the samples, on each thread
headroom.py   keeps that from reaching the recursion limit
stacks.py     writes them to the trace
session.py    saves them in pyinstrument's own format too
"""

from importlib import import_module

from kprof.common.console import notify
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations import has_gil, lines
from kprof.integrations.base import BaseSource
from kprof.tracefile import layout as fmt


class SamplingSource(BaseSource):
    """Runs the hook for recordings that the line sampler's source, which starts first, has failed.

    pyinstrument is imported only then, and never on free-threaded Python, where importing it would
    turn the GIL on.
    """

    needs_open_file = True

    def __init__(self) -> None:
        self._has_started = False

    def wanted(self, options: RecordingOptions) -> bool:
        return options.sample

    def prepare(self) -> None:
        if lines.unsupported_reason() and has_gil():
            import_module("kprof.integrations.sampling.sampler")

    def start(self, options: RecordingOptions, worker: bool) -> None:
        if options in lines.SOURCE.recordings:
            return
        reason = lines.unsupported_reason() or lines.SOURCE.latest_problem
        if options.attached:  # the hook would reach only the thread of `kprof attach`
            problem = f"{reason}, and pyinstrument cannot sample threads that are already running"
            engine.write_meta(fmt.SAMPLING_PROBLEM, problem)
            return
        if not has_gil():
            problem = f"{reason}, and pyinstrument's would turn the GIL on"
            engine.write_meta(fmt.SAMPLING_PROBLEM, problem)
            if not worker:
                notify(f"samples are missing, as {problem}. To allow that, set PYTHON_GIL=1.")
            return
        from kprof.integrations.sampling import sampler

        if not worker:
            notify(f"sampling with pyinstrument, which slows Python calls, as {reason}")
        self._has_started = True
        sampler.start(options, worker)

    def stop(self, options: RecordingOptions) -> None:
        if self._has_started:
            from kprof.integrations.sampling import sampler

            sampler.stop(options)

    def after_fork(self) -> None:
        if self._has_started:
            from kprof.integrations.sampling import sampler

            sampler.drop_sessions()


SOURCE = SamplingSource()
