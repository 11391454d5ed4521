"""`--live`: runs `kprof view` beside the program, in a process of its own."""

import contextlib
import os
import shlex
import signal
import stat
import subprocess
import sys
import termios
import threading
from collections.abc import Mapping
from typing import Any, Self

from kprof.common.console import is_terminal, print_notice
from kprof.launcher import signals
from kprof.launcher.process import ProgramHooks
from kprof.launcher.pty_proxy import PtyProxy, in_foreground
from kprof.tracefile.directory.claim import Claim

#: The environment variable that tells the viewer the pid of the launcher that started it.
LAUNCHER_PID_VARIABLE = "_KPROF_LAUNCHER"
#: Set for the viewer of `kprof attach`, which must not offer to interrupt the program.
ATTACHED_VARIABLE = "_KPROF_ATTACHED"
#: The exit status with which the viewer asks the launcher to interrupt the program.
INTERRUPT_STATUS = 10

# Undoes the terminal modes that Textual sets.
_RESET_TERMINAL = (
    b"\x1b[<u"  # leave the kitty keyboard protocol
    b"\x1b[?2048l"  # stop reporting resizes
    b"\x1b[?2004l"  # end bracketed paste
    b"\x1b[?1004l"  # stop reporting focus
    b"\x1b[?7h"  # wrap lines
    b"\x1b[?25h"  # show the cursor
    b"\x1b[0m"  # reset colours and styles
    b"\r\x1b[K"  # erase the line, in case the viewer was still loading
    b"\x1b[?1049l"  # leave the alternate screen
)
# How long the plain viewer gets to print its last line. The report follows, so this is short.
_LAST_LINE_SECONDS = 3


def viewer_hooks(claim: Claim, path: str) -> ProgramHooks:
    """Return hooks that run the full-screen viewer if a terminal is free, else the plain one.

    `path` is the trace as the user named it, for messages.
    """
    if (terminal := _free_terminal(path)) is not None:
        try:
            return _FullScreenViewer(claim, path, terminal)
        except (OSError, termios.error) as error:
            print_notice(
                f"cannot save the program's output ({error}), so progress is printed as lines"
            )
    return _PlainViewer(claim)


def _free_terminal(path: str) -> int | None:
    """Return the descriptor of a terminal that the full-screen viewer can have, or None."""
    terminals = [stream.fileno() for stream in (sys.stderr, sys.stdout) if is_terminal(stream)]
    if terminals and (_is_piped(1) or _is_piped(2)):
        # The viewer would erase what `tee` prints, and would take the keys meant for `less`.
        print_notice(
            "the output is piped, so progress is printed as lines; for the full-screen viewer, run "
            f"`kprof view {shlex.quote(path)}` in another terminal"
        )
    elif terminals and in_foreground(terminals[0]):
        return terminals[0]
    return None


def _is_piped(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)  # some shells' pipes are sockets
    return False


def _start_viewer(
    claim: Claim, *flags: str, variables: Mapping[str, str] = {}, **options: Any
) -> subprocess.Popen[bytes] | None:
    """Start `kprof view` with these `Popen` options. If that fails, say so and return None."""
    command = [sys.executable, "-P", "-m", "kprof", "view", *flags, claim.folder]
    environment = {**os.environ, **variables, LAUNCHER_PID_VARIABLE: str(os.getpid())}
    try:
        return subprocess.Popen(command, env=environment, **options)
    except OSError as error:
        print_notice(f"cannot start the viewer: {error.strerror}")
        return None


def _restore_terminal(terminal: int, saved_modes: list[Any]) -> None:
    with contextlib.suppress(OSError, termios.error):
        os.write(terminal, _RESET_TERMINAL)
        termios.tcsetattr(terminal, termios.TCSAFLUSH, saved_modes)


class _PlainViewer(ProgramHooks):
    """Runs `kprof view --plain`, which prints lines of progress to stderr."""

    def __init__(self, claim: Claim) -> None:
        super().__init__()
        self._claim = claim
        self._viewer: subprocess.Popen[bytes] | None = None

    def on_start(self, pid: int) -> None:
        self._viewer = _start_viewer(
            self._claim, "--plain", stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )

    def __exit__(self, *exception: object) -> None:
        if self._viewer:
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                self._viewer.wait(_LAST_LINE_SECONDS)
            self._viewer.kill()
            self._viewer.wait()


class _FullScreenViewer(ProgramHooks):
    """Gives the real terminal to `kprof view`, and a pseudo-terminal to the program."""

    def __init__(self, claim: Claim, path: str, terminal: int) -> None:
        self._claim = claim
        self._path = path
        self._terminal = terminal
        self._saved_modes = termios.tcgetattr(terminal)
        on_terminal = [
            fd for fd in (0, 1, 2) if os.isatty(fd) and os.path.sameopenfile(fd, terminal)
        ]
        keyboard = 0 if 0 in on_terminal else None
        self._proxy = PtyProxy(terminal, keyboard, claim.open_output())
        super().__init__(dict.fromkeys(on_terminal, self._proxy.program_terminal))
        self._viewer: subprocess.Popen[bytes] | None = None
        self._program_pid: int | None = None  # set only while the program runs
        self._waiter = threading.Thread(target=self._wait_for_viewer, daemon=True)

    def on_start(self, pid: int) -> None:
        # Starting Python is slow on busy cores. The viewer's own first line overwrites this one.
        with contextlib.suppress(OSError):
            os.write(self._terminal, b"kprof: loading the viewer\r")
        self._viewer = _start_viewer(
            self._claim, stdout=self._terminal, pass_fds=[self._proxy.command_pipe]
        )
        self._program_pid = pid
        self._waiter.start()

    def on_signal(self, number: int) -> None:
        if self._viewer and number in (signal.SIGTERM, signal.SIGHUP):
            self._viewer.terminate()

    def _wait_for_viewer(self) -> None:
        """In a thread: when the viewer ends, give the real terminal back to the program."""
        status = self._viewer.wait() if self._viewer else 0
        if status < 0:  # the viewer was killed before it could restore the terminal
            _restore_terminal(self._terminal, self._saved_modes)
        ending_signal = -status if status < 0 else status - signals.SIGNAL_STATUS_BASE
        program_pid = self._program_pid
        if program_pid and status == INTERRUPT_STATUS:
            self._interrupt_program(program_pid)
        elif program_pid and ending_signal not in signals.STOP_SIGNALS:
            print_notice(
                "the program is still running, and still recorded. Ctrl-C interrupts it, and "
                f"`kprof view {shlex.quote(self._path)}` in another terminal shows it again"
            )
        self._proxy.show_output()

    def _interrupt_program(self, pid: int) -> None:
        try:
            os.killpg(os.tcgetpgrp(self._terminal), signal.SIGINT)  # exactly what Ctrl-C does
        except OSError:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGINT)

    def __exit__(self, *exception: object) -> None:
        self._program_pid = None
        if self._waiter.ident is not None:
            # The viewer shows its last snapshot until the user quits, or kprof is told to stop.
            numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            with signals.handling(numbers, lambda _: self.on_signal(signal.SIGTERM)):
                self._waiter.join()
        with contextlib.suppress(KeyboardInterrupt):
            self._proxy.finish()


class AttachedViewer:
    """Runs the viewer of `kprof attach` in a `with` block. The program keeps its terminal."""

    def __init__(self, claim: Claim, path: str) -> None:
        self._claim = claim
        self._terminal = _free_terminal(path)
        self._plain = _PlainViewer(claim)
        self._full_screen: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        if self._terminal is None:
            self._plain.on_start(os.getpid())
        else:
            self._saved_modes = termios.tcgetattr(self._terminal)
            self._full_screen = _start_viewer(
                self._claim, variables={ATTACHED_VARIABLE: "1"}, stdout=self._terminal
            )
        return self

    def has_quit(self) -> bool:
        """Whether the user has left the full-screen viewer."""
        return self._full_screen is not None and self._full_screen.poll() is not None

    def __exit__(self, *exception: object) -> None:
        self._plain.__exit__()
        if self._full_screen and self._terminal is not None:
            self._full_screen.terminate()
            if self._full_screen.wait() < 0:  # it was killed before it could restore the terminal
                _restore_terminal(self._terminal, self._saved_modes)
