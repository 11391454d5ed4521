"""A pseudo-terminal for the program, while the live viewer has the real terminal.

A separate proxy process saves all of the program's output to a log in the trace. So the program
never waits for the viewer, and is not harmed if the viewer or the launcher is killed. After the
viewer has ended, the proxy prints the saved output. From then on it copies new output to the real
terminal, and keyboard input to the program.
"""

import contextlib
import os
import select
import signal
import termios

from kprof.launcher import signals

# The commands that the launcher sends to the proxy process.
_SHOW_OUTPUT = b"s"
_FINISH = b"f"

_READ_BYTES = 1 << 16
_WRITE_BYTES = 1 << 12
# When the disk is full, output is kept in memory up to this limit. Beyond it the program has to
# wait, which is better than running out of memory.
_MAX_UNSAVED_BYTES = 1 << 28
# Enough reads to empty the pseudo-terminal's buffer. They are limited, because a worker that
# outlives the program may write for ever.
_MAX_FINAL_READS = 64
_SELECT_TIMEOUT_SECONDS = 0.5

_OUTPUT_FLAGS, _LOCAL_FLAGS = 1, 3  # indices in the list from `termios.tcgetattr`
_CTRL_D = b"\x04"


def in_foreground(terminal: int) -> bool:
    """Return whether job control lets this process read from the terminal and draw on it."""
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:
        return True  # it is not the controlling terminal, so job control does not apply


class PtyProxy:
    """Starts the proxy process, and controls it. Create it before any thread, because it forks.

    The arguments are descriptors: `screen` is the real terminal, `keyboard` is the input to pass
    to the program, if any, and `log` is the file for the output. This object closes `log`.
    """

    def __init__(self, screen: int, keyboard: int | None, log: int) -> None:
        #: The descriptor that the program gets in place of the real terminal.
        self.program_terminal: int
        #: Where commands are written. The proxy starts printing once nobody holds this open, so
        #: the viewer must inherit it: else killing the launcher would print over the viewer.
        self.command_pipe: int

        master, self.program_terminal = os.openpty()
        # The real terminal translates newlines, echoes keys and sends signals, so this must not.
        modes = termios.tcgetattr(self.program_terminal)
        modes[_OUTPUT_FLAGS] &= ~termios.OPOST
        modes[_LOCAL_FLAGS] &= ~(termios.ECHO | termios.ISIG)
        termios.tcsetattr(self.program_terminal, termios.TCSANOW, modes)
        _copy_window_size(screen, master)
        command_read, self.command_pipe = os.pipe()
        self._done_read, done_write = os.pipe()
        if os.fork() == 0:
            try:
                for descriptor in (self.program_terminal, self.command_pipe, self._done_read):
                    os.close(descriptor)
                _ProxyLoop(master, screen, keyboard, log).run(command_read, done_write)
            finally:
                os._exit(0)
        for descriptor in (master, command_read, done_write, log):
            os.close(descriptor)

    def show_output(self) -> None:
        """Tell the proxy that the real terminal is free, so that it starts printing."""
        with contextlib.suppress(OSError):
            os.write(self.command_pipe, _SHOW_OUTPUT)

    def finish(self) -> None:
        """Wait until all of the program's output is printed.

        The proxy keeps running for as long as any of the program's workers has the terminal open.
        """
        os.close(self.program_terminal)
        with contextlib.suppress(OSError):
            os.write(self.command_pipe, _SHOW_OUTPUT + _FINISH)
            os.read(self._done_read, 1)


class _ProxyLoop:
    """The proxy process. `master` is the pseudo-terminal; the rest are as for `PtyProxy`."""

    def __init__(self, master: int, screen: int, keyboard: int | None, log: int) -> None:
        self._master: int | None = master  # None once every writer has closed it
        self._screen = os.dup(screen)
        self._keyboard = None if keyboard is None else os.dup(keyboard)
        self._log = log
        self._saved_bytes = 0  # the size of the log
        self._shown_bytes = 0  # how much of the log is printed
        self._unsaved = bytearray()  # output that came after the disk filled up, not yet printed
        self._disk_is_full = False
        self._pending_input = b""  # typed, but not yet passed to the program
        os.set_blocking(master, False)
        signals.ignore_job_signals(signal.SIGTTIN, signal.SIGTTOU)
        signal.signal(signal.SIGWINCH, lambda *_: _copy_window_size(self._screen, master))
        # If kprof's output is piped, the reader must not have to wait for this process to end.
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    @property
    def _has_backlog(self) -> bool:
        """Whether any output has been read but not yet printed."""
        return self._shown_bytes < self._saved_bytes or bool(self._unsaved)

    def run(self, command_pipe: int, done_pipe: int) -> None:
        """Copy data until every writer has closed the pseudo-terminal and all output is printed.

        `done_pipe` is closed when the output from before the finish command has been printed.
        """
        showing = finishing = caught_up = done = False
        while self._master is not None or self._has_backlog:
            if showing and not self._has_backlog:
                caught_up = True
            # Once the saved output is printed, read no faster than the real terminal prints, so
            # that the program runs at the pace that it would have without kprof.
            waits_for_screen = self._has_backlog and (caught_up or finishing)

            readers: list[int | None] = []
            if not waits_for_screen and len(self._unsaved) < _MAX_UNSAVED_BYTES:
                readers.append(self._master)
            if not finishing:
                readers.append(command_pipe)
            if showing and not self._pending_input and in_foreground(self._screen):
                readers.append(self._keyboard)
            writers: list[int | None] = []
            if showing and self._has_backlog:
                writers.append(self._screen)
            if self._pending_input:
                writers.append(self._master)
            readable, writable, _ = select.select(
                _without_none(readers), _without_none(writers), [], _SELECT_TIMEOUT_SECONDS
            )

            if command_pipe in readable:
                commands = os.read(command_pipe, 16)  # empty if the launcher was killed
                showing = True
                if not commands or _FINISH in commands:
                    finishing = True
                    self._keyboard = None
                    for _ in range(_MAX_FINAL_READS):
                        self._save_output()
            if self._master in readable:
                self._save_output()
            if self._screen in writable:
                self._print_output()
            if self._keyboard in readable or self._master in writable:
                self._forward_input()
            if finishing and not self._has_backlog and not done:
                os.close(done_pipe)
                done = True

    def _save_output(self) -> None:
        """Read once from the program, into the log or, if the disk is full, into memory."""
        try:
            data = b"" if self._master is None else os.read(self._master, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:  # Linux gives EIO when the last writer has closed the pseudo-terminal
            data = b""
        if not data:
            self._master = self._keyboard = None
        while data and not self._disk_is_full:
            try:
                count = os.write(self._log, data)
            except OSError:
                self._disk_is_full = True
            else:
                self._saved_bytes += count
                data = data[count:]
        self._unsaved += data

    def _print_output(self) -> None:
        """Write the next piece of the backlog to the real terminal."""
        try:
            if self._shown_bytes >= self._saved_bytes:
                count = os.write(self._screen, self._unsaved[:_WRITE_BYTES])
                del self._unsaved[:count]
            elif data := os.pread(self._log, _WRITE_BYTES, self._shown_bytes):
                self._shown_bytes += os.write(self._screen, data)
            else:  # somebody has truncated the log
                self._shown_bytes = self._saved_bytes
        except BlockingIOError:
            pass
        except OSError:  # the terminal is closed; the output is still in the log
            self._shown_bytes = self._saved_bytes
            self._unsaved.clear()

    def _forward_input(self) -> None:
        """Pass what the user has typed to the program."""
        if self._keyboard is None or self._master is None:
            self._pending_input = b""
            return
        try:
            if not self._pending_input:
                line = os.read(self._keyboard, _READ_BYTES)
                modes = termios.tcgetattr(self._keyboard)  # fails if the read ended by a hang-up
                # In line mode, a read without a newline means that the user pressed Ctrl-D.
                if modes[_LOCAL_FLAGS] & termios.ICANON and not line.endswith(b"\n"):
                    line += _CTRL_D
                self._pending_input = line
            count = os.write(self._master, self._pending_input)
            self._pending_input = self._pending_input[count:]
        except BlockingIOError:
            pass
        except (OSError, termios.error):
            if in_foreground(self._screen):  # in the background, reads fail only for a while
                self._keyboard = None


def _without_none(descriptors: list[int | None]) -> list[int]:
    return [descriptor for descriptor in descriptors if descriptor is not None]


def _copy_window_size(source: int, destination: int) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(destination, termios.tcgetwinsize(source))
