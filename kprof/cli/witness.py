"""Telling a signal sent to kprof alone from one sent to its whole process group.

Schedulers and `kill -- -PGID` signal every process, the program included. A forwarded second copy
would interrupt its clean-up. The receiver cannot tell the two apart, but a bystander can.
"""

import os
import select
import signal

_PATIENCE_SECONDS = 0.2


class Witness:
    """An idle child process that reports each signal it gets. Set the handlers before making it."""

    def __init__(self) -> None:
        self._reports, report = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._lifeline)
                os.set_blocking(report, False)
                signal.set_wakeup_fd(report)
                os.read(lifeline, 1)  # returns when kprof ends, however it does
            finally:
                os._exit(0)
        os.close(report)
        os.close(lifeline)
        self._seen = bytearray()

    def also_got(self, number: int) -> bool:
        while number not in self._seen:
            ready, _, _ = select.select([self._reports], [], [], _PATIENCE_SECONDS)
            if not (ready and (report := os.read(self._reports, 64))):
                return False
            self._seen += report
        self._seen.remove(number)
        return True

    def dismiss(self) -> None:
        os.close(self._lifeline)
        os.close(self._reports)
        os.waitpid(self._pid, 0)
