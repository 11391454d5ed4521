"""Finishing the trace of a program that records itself, in a short-lived child process.

Finishing (kprof/report/finish.py) needs NumPy and an ELF reader, which must stay out of the
profiled program. The child is not recorded, has none of the program's standard streams, and is
killed if it takes too long. It is started with `posix_spawn`, which runs no fork handlers and,
unlike `subprocess`, needs no import that a file of the program's could shadow.
"""

import contextlib
import os
import sys
import time

from kprof.common.console import notify
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.core.options import RecordingOptions
from kprof.integrations import lines

_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.005
# The sampler runs only on x86-64 Linux, so these numbers are fixed.
_SIGKILL = 9
_SIGCHLD = 17
_RECORDING_VARIABLES = ("KPROF_", "_KPROF_", "KOKKOS_TOOLS_")  # prefixes


def is_needed(options: RecordingOptions) -> bool:
    """Return whether the line sampler is writing to this running recording."""
    return options in lines.SOURCE.recordings


def finish(options: RecordingOptions) -> None:
    """Finish the trace of a recording that has ended, or say how the user can do so later.

    This raises only what a signal handler raises, such as KeyboardInterrupt.
    """
    if not os.path.isdir(options.folder):  # the program has removed its trace
        return
    try:
        problem = _obstacle() or _wait_for(_spawn(options))
    except (OSError, ValueError, RuntimeError) as error:  # the last is from an audit hook
        problem = f"no helper process could be started ({error})"
    if problem:
        missing = "pyinstrument session" if options.sample else "names of library functions"
        notify(
            f"the trace lacks its {missing}, as {problem}; "
            f"to finish it, run `kprof gather` on {options.folder}"
        )


def _obstacle() -> str | None:
    """Return the reason why no child may be started, if there is one."""
    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or ""):
        return "Python is embedded in another program"
    with open("/proc/self/status", "rb") as status:  # it also lists handlers that C code has set
        for line in status:
            if line.startswith(b"SigCgt:") and int(line.split()[1], 16) >> (_SIGCHLD - 1) & 1:
                return "the program handles SIGCHLD, and would notice a helper process"
    return None


def _spawn(options: RecordingOptions) -> int:
    """Start the child, and return its pid."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_RECORDING_VARIABLES)
    }
    environment["OPENBLAS_NUM_THREADS"] = "1"  # starting BLAS threads is slow
    # The program may have found kprof and NumPy by changing `sys.path`. Appending the folders keeps
    # a module in one of them from shadowing the standard library's.
    packages = [PACKAGE_DIRECTORY, *getattr(sys.modules.get("numpy"), "__path__", ())]
    parents = [os.path.dirname(os.path.abspath(package)) for package in packages]
    code = (
        f"import runpy, sys; sys.path += {parents!r}; "
        "runpy.run_module('kprof.report.finish', run_name='__main__')"
    )
    rank = [] if options.claim is None else [str(options.claim)]
    flags = ["-P", "-B"] if sys.dont_write_bytecode else ["-P"]
    return os.posix_spawn(
        sys.executable,
        [sys.executable, *flags, "-c", code, options.folder, *rank],
        environment,
        file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)],
    )


def _wait_for(pid: int) -> str | None:
    """Wait for the child, and return None or what went wrong. It never outlives this call."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    is_running = True
    try:
        while time.monotonic() < deadline:
            ended_pid, status = os.waitpid(pid, os.WNOHANG)
            if ended_pid:
                is_running = False
                return "the helper process failed" if status else None
            time.sleep(_POLL_SECONDS)
        return f"the helper process took more than {_TIMEOUT_SECONDS:g} s"
    except ChildProcessError:  # SIGCHLD is ignored, so the system has already reaped the child
        is_running = False
        return None
    finally:
        if is_running:
            with contextlib.suppress(OSError):
                os.kill(pid, _SIGKILL)
                os.waitpid(pid, 0)
