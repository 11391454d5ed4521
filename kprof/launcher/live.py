"""`kprof run --live`: a viewer beside the program, in a process of its own."""

import contextlib
import os
import shlex
import signal
import stat
import subprocess
import sys
import termios
import threading
from typing import Any

from kprof.cli import view
from kprof.cli.terminal import is_terminal
from kprof.cli.usage import complain
from kprof.launcher import process
from kprof.launcher.pty_proxy import Relay, in_foreground
from kprof.tracefile.directory.claim import Claim

# Undoes Textual's modes: keys, resize reports, paste, focus, wrapping, the cursor, the screen.
_RESET = b"\x1b[<u\x1b[?2048l\x1b[?2004l\x1b[?1004l\x1b[?7h\x1b[?25h\x1b[0m\x1b[?1049l"
_LAST_LINE_SECONDS = 3  # not worth more, as the report comes next


def companion(claim: Claim, path: str) -> process.Companion:
    """Return the full viewer if there is a terminal to draw on, else plain lines."""
    screens = [stream.fileno() for stream in (sys.stderr, sys.stdout) if is_terminal(stream)]
    if screens and (_is_piped(1) or _is_piped(2)):
        # What `tee` printed would be wiped with the viewer's screen, and `less` would lose keys.
        complain(
            "the output is piped, so printing lines; for the whole viewer, run "
            f"`kprof view {shlex.quote(path)}` in another terminal"
        )
    elif screens and in_foreground(screens[0]):
        try:
            return _Screen(claim, path, screens[0])
        except (OSError, termios.error) as error:
            complain(f"cannot keep the program's output ({error}), so printing lines instead")
    return _Lines(claim)


def _is_piped(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        mode = os.fstat(descriptor).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)  # some shells' pipes are sockets
    return False


class _Lines(process.Companion):
    def __init__(self, claim: Claim) -> None:
        super().__init__()
        self._claim = claim
        self._viewer: subprocess.Popen[bytes] | None = None

    def started(self, pid: int) -> None:
        self._start("--plain", stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)

    def _start(self, *flags: str, **streams: Any) -> None:
        command = [sys.executable, "-P", "-m", "kprof", "view", *flags, self._claim.folder]
        environment = {**os.environ, view.LAUNCHER: str(os.getpid())}
        try:
            self._viewer = subprocess.Popen(command, env=environment, **streams)
        except OSError as error:
            complain(f"cannot start the viewer: {error.strerror}")

    def __exit__(self, *exception: object) -> None:
        if self._viewer:
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                self._viewer.wait(_LAST_LINE_SECONDS)
            self._viewer.kill()
            self._viewer.wait()


class _Screen(_Lines):
    def __init__(self, claim: Claim, path: str, screen: int) -> None:
        super().__init__(claim)
        self._path, self._screen = path, screen
        self._modes = termios.tcgetattr(screen)
        shared = [fd for fd in (0, 1, 2) if os.isatty(fd) and os.path.sameopenfile(fd, screen)]
        self._relay = Relay(screen, 0 if 0 in shared else None, claim.open_output())
        self.streams = dict.fromkeys(shared, self._relay.terminal)
        self._program: int | None = None  # its pid, while it runs
        self._waiter = threading.Thread(target=self._wait_for_viewer, daemon=True)

    def started(self, pid: int) -> None:
        self._start(stdout=self._screen, pass_fds=[self._relay.orders])
        self._program = pid
        self._waiter.start()

    def signalled(self, number: int) -> None:
        if self._viewer and number in (signal.SIGTERM, signal.SIGHUP):
            self._viewer.terminate()

    def _wait_for_viewer(self) -> None:
        status = self._viewer.wait() if self._viewer else 0
        if status < 0:  # it had no chance to do this itself
            with contextlib.suppress(OSError, termios.error):
                os.write(self._screen, _RESET)
                termios.tcsetattr(self._screen, termios.TCSAFLUSH, self._modes)
        if self._program and status == view.INTERRUPT_STATUS:
            self._interrupt(self._program)
        elif self._program and (-status if status < 0 else status - 128) not in process.STOPPING:
            complain(
                "the program is still running, and still recorded. Ctrl-C interrupts it, and "
                f"`kprof view {shlex.quote(self._path)}` in another terminal shows it again"
            )
        self._relay.show()

    def _interrupt(self, pid: int) -> None:
        try:
            os.killpg(os.tcgetpgrp(self._screen), signal.SIGINT)  # just what Ctrl-C does
        except OSError:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGINT)

    def __exit__(self, *exception: object) -> None:
        self._program = None
        if self._waiter.ident is not None:
            # The last picture stays until the user quits. A signal for us closes it.
            closing = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            with process.handling(closing, lambda _: self.signalled(signal.SIGTERM)):
                self._waiter.join()
        with contextlib.suppress(KeyboardInterrupt):
            self._relay.finish()
