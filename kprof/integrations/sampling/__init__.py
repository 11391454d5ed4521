"""The source for `sample`: samples of Python's call stack, which pyinstrument takes.

sampler.py    takes the samples, on each thread
stacks.py     writes them to the trace
session.py    saves them in pyinstrument's own format too
"""

from importlib import import_module

from kprof.core.options import RecordingOptions
from kprof.integrations.base import BaseSource


class SamplingSource(BaseSource):
    """Runs the sampler. pyinstrument is imported only when a recording wants samples."""

    needs_open_file = True

    def __init__(self) -> None:
        self._has_started = False

    def wanted(self, options: RecordingOptions) -> bool:
        return options.sample

    def prepare(self) -> None:
        import_module("kprof.integrations.sampling.sampler")

    def start(self, options: RecordingOptions, worker: bool) -> None:
        from kprof.integrations.sampling import sampler

        self._has_started = True
        sampler.start(options, worker)

    def stop(self, options: RecordingOptions) -> None:
        from kprof.integrations.sampling import sampler

        sampler.stop(options)

    def after_fork(self) -> None:
        if self._has_started:
            from kprof.integrations.sampling import sampler

            sampler.drop_sessions()


SOURCE = SamplingSource()
