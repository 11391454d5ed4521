"""A terminal for the program while the viewer has the real one.

A process of its own saves whatever the program writes, so the program never waits for the viewer,
and is not harmed if the viewer or the launcher is killed. Once the viewer has gone, it shows all
of that output, and passes on what is typed.
"""

import contextlib
import os
import select
import signal
import termios

from kprof.launcher import process

_SHOW, _FINISH = b"s", b"f"
_PIECE = 1 << 16
_SHOWN_AT_ONCE = 1 << 12
_MOST_UNSAVED = 1 << 28  # past it the program waits, which beats running out of memory


def in_foreground(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:
        return True  # not our controlling terminal, so no job control applies


class Relay:
    """The launcher's end. Make it before any thread, as it forks."""

    def __init__(self, screen: int, keyboard: int | None, log: int) -> None:
        master, self.terminal = os.openpty()
        modes = termios.tcgetattr(self.terminal)
        modes[1] &= ~termios.OPOST  # the real terminal will translate newlines, and echo
        modes[3] &= ~(termios.ECHO | termios.ISIG)
        termios.tcsetattr(self.terminal, termios.TCSANOW, modes)
        _copy_size(screen, master)
        #: The viewer holds it too, so that a killed launcher does not free the terminal early.
        orders, self.orders = os.pipe()
        self._answers, answers = os.pipe()
        if os.fork() == 0:
            try:
                for descriptor in (self.terminal, self.orders, self._answers):
                    os.close(descriptor)
                _Pump(master, screen, keyboard, log).run(orders, answers)
            finally:
                os._exit(0)
        for descriptor in (master, orders, answers, log):
            os.close(descriptor)

    def show(self) -> None:
        """Say that the real terminal is free again."""
        with contextlib.suppress(OSError):
            os.write(self.orders, _SHOW)

    def finish(self) -> None:
        """Wait until all that the program wrote is shown. Workers that linger can still write."""
        os.close(self.terminal)
        with contextlib.suppress(OSError):
            os.write(self.orders, _SHOW + _FINISH)
            os.read(self._answers, 1)


class _Pump:
    def __init__(self, master: int, screen: int, keyboard: int | None, log: int) -> None:
        self._master: int | None = master
        self._screen = os.dup(screen)
        self._keyboard = None if keyboard is None else os.dup(keyboard)
        self._log = log
        self._saved = self._shown = 0  # offsets in the log
        self._unsaved = bytearray()  # what came after the disk filled up
        self._disk_is_full = False
        self._typed = b""
        os.set_blocking(master, False)
        process.outlive(signal.SIGTTIN, signal.SIGTTOU)
        signal.signal(signal.SIGWINCH, lambda *_: _copy_size(self._screen, master))
        for descriptor in (0, 1, 2):  # or a pipe's reader would wait for this process too
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    @property
    def _has_backlog(self) -> bool:
        return self._shown < self._saved or bool(self._unsaved)

    def run(self, orders: int, answers: int) -> None:
        showing = finishing = caught_up = False
        while self._master is not None or self._has_backlog:
            # Once the old output is shown, the real terminal sets the pace, as it would alone.
            caught_up |= showing and not self._has_backlog
            takes = not (self._has_backlog and (caught_up or finishing))
            takes &= len(self._unsaved) < _MOST_UNSAVED
            readers = [self._master if takes else None, None if finishing else orders]
            if showing and not self._typed and in_foreground(self._screen):
                readers.append(self._keyboard)
            writers = [self._screen if showing and self._has_backlog else None]
            writers.append(self._master if self._typed else None)
            readable, writable, _ = select.select(_open(readers), _open(writers), [], 0.5)

            if orders in readable:
                order = os.read(orders, 16)  # empty if the launcher was killed
                showing = True
                if not order or _FINISH in order:
                    finishing, self._keyboard = True, None
                    for _ in range(64):  # more than a terminal holds; a worker may write for ever
                        self._take()
            if self._master in readable:
                self._take()
            if self._screen in writable:
                self._show()
            if self._keyboard in readable or self._master in writable:
                self._pass_on_typing()
            if finishing and not self._has_backlog and answers >= 0:
                os.close(answers)
                answers = -1

    def _take(self) -> None:
        try:
            data = b"" if self._master is None else os.read(self._master, _PIECE)
        except BlockingIOError:
            return
        except OSError:  # how Linux says that the last writer has gone
            data = b""
        if not data:
            self._master = self._keyboard = None
        while data and not self._disk_is_full:
            try:
                count = os.write(self._log, data)
                self._saved, data = self._saved + count, data[count:]
            except OSError:
                self._disk_is_full = True
        self._unsaved += data

    def _show(self) -> None:
        try:
            if self._shown < self._saved:
                data = os.pread(self._log, _SHOWN_AT_ONCE, self._shown)
                self._shown += os.write(self._screen, data) if data else self._saved - self._shown
            else:
                del self._unsaved[: os.write(self._screen, self._unsaved[:_SHOWN_AT_ONCE])]
        except BlockingIOError:
            pass
        except OSError:  # the terminal has gone; the log still has the output
            self._shown, self._unsaved = self._saved, bytearray()

    def _pass_on_typing(self) -> None:
        if self._keyboard is None or self._master is None:
            self._typed = b""
            return
        try:
            if not self._typed:
                line = os.read(self._keyboard, _PIECE)
                modes = termios.tcgetattr(self._keyboard)  # fails if that was a hang-up
                by_ctrl_d = modes[3] & termios.ICANON and not line.endswith(b"\n")
                self._typed = line + b"\x04" * bool(by_ctrl_d)
            self._typed = self._typed[os.write(self._master, self._typed) :]
        except BlockingIOError:
            pass
        except (OSError, termios.error):
            if in_foreground(self._screen):
                self._keyboard = None


def _open(descriptors: list[int | None]) -> list[int]:
    return [descriptor for descriptor in descriptors if descriptor is not None]


def _copy_size(source: int, target: int) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(target, termios.tcgetwinsize(source))
