"""A source for `lines` that tells the sampler which code is the program's own, in two cases that
its rules for folders get wrong.

IPython and Dask run the program from a script of their own, which is outside `site-packages`. Its
one line would otherwise get all the time of the shell or the worker. And a function that reaches a
worker by value, through cloudpickle, may have lost the name of its file.
"""

import os
import sys
from collections.abc import Iterator

from kprof.common.files import PICKLED_FILE
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations.base import BaseSource
from kprof.integrations.cells import running_frames

_RUNNER_PACKAGES = ("IPython", "ipykernel")  # these need not be in `site-packages` either
_RUNNER_COMMANDS = ("ipython", "ipython3", "dask", "dask-worker", "dask-cuda-worker")


class OwnFilesSource(BaseSource):
    """Sets the rules before the sampler starts, since it classifies each function only once."""

    def wanted(self, options: RecordingOptions) -> bool:
        return options.lines and engine.NAME == "c" and hasattr(engine, "set_own_files")

    def start(self, options: RecordingOptions, worker: bool) -> None:
        engine.set_own_files(os.fsencode(PICKLED_FILE), True)
        for prefix in _runner_files():
            engine.set_own_files(os.fsencode(prefix), False)

    def stop(self, options: RecordingOptions) -> None:
        pass


def _runner_files() -> Iterator[str]:
    """Yield the folders and scripts of the shell or worker that is running the program, if any."""
    for module in filter(None, map(sys.modules.get, _RUNNER_PACKAGES)):
        for folder in getattr(module, "__path__", ()):
            yield os.path.join(folder, "")
    for frame in running_frames():
        if os.path.basename(frame.f_code.co_filename) in _RUNNER_COMMANDS:
            yield frame.f_code.co_filename


SOURCE = OwnFilesSource()
