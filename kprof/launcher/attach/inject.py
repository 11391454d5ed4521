"""Making the target process run bootstrap.py, in the way that its version of Python allows.

The script is kprof's own installed file. A temporary one would have to outlive the command, since
the process may run it much later, and once it was removed another user could put a file there.
"""

import contextlib
import os
import subprocess
import sys

from kprof.launcher.attach import pending_call
from kprof.launcher.attach.target import Target, permission_error
from kprof.launcher.errors import LaunchError

_BOOTSTRAP = os.path.join(os.path.dirname(os.path.realpath(__file__)), "bootstrap.py")
# This runs in `__main__`, where it must define no name, and can rely on none but `__import__`.
_RUN_BOOTSTRAP = f"""\
try: __import__("builtins").exec(__import__("builtins").compile(\
__import__("_frozen_importlib_external").FileLoader("", "").get_data({_BOOTSTRAP!a}), \
"<kprof attach>", "exec"), {{"__name__": ""}})
except __import__("builtins").Exception: pass
"""
_REMOTE_EXEC = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"


def check_possible(target: Target) -> None:
    """Raise LaunchError if the process cannot be made to run the script."""
    if target.version < (3, 14) and (obstacle := pending_call.obstacle(target)):
        raise LaunchError(obstacle)
    if not _can_read_installation(target):
        raise LaunchError(
            f"process {target.pid} cannot read this kprof or its Python; run the process's own, as "
            f"in `{target.python} -m kprof attach {target.pid}`"
        )


def inject(target: Target, timeout: float) -> None:
    """Have the process run the script when it next runs Python code. Raises LaunchError."""
    if target.version < (3, 14):
        pending_call.queue(target, _RUN_BOOTSTRAP, timeout)
    else:
        _remote_exec(target)


def retry_if_main_thread_sleeps(target: Target, timeout: float) -> None:
    """Inject again, with gdb if it is there, if the main thread sleeps beside other threads.

    Only the main thread answers `sys.remote_exec`, but from Python 3.12 any thread runs a pending
    call. In 3.11, the main thread may have begun to wait just too late to be woken.
    """
    with contextlib.suppress(OSError, LaunchError):
        status = target.status()
        is_needed = status["State"][0] == "S" and status["Threads"] != "1"
        if is_needed and not pending_call.obstacle(target):
            pending_call.queue(target, _RUN_BOOTSTRAP, timeout)


def _can_read_installation(target: Target) -> bool:
    """Whether the process sees the script at the same path, and its user may read it.

    That user must be able to read this Python's library too, since the command becomes that user.
    """
    try:
        if not os.path.samefile(_BOOTSTRAP, f"/proc/{target.pid}/root{_BOOTSTRAP}"):
            return False
        if target.user == os.geteuid():
            return True
        test = ["/bin/sh", "-c", 'test -r "$0" && test -r "$1"', _BOOTSTRAP, os.__file__]
        groups = target.groups
        done = subprocess.run(test, user=target.user, group=target.group, extra_groups=groups)
    except OSError:
        return False
    return done.returncode == 0


def _remote_exec(target: Target) -> None:
    """Call `sys.remote_exec`, which works only from the process's own version of Python."""
    own_python = f"run `{target.python} -m kprof attach {target.pid}`"
    try:
        if sys.version_info >= (3, 14) and os.path.samefile(
            "/proc/self/exe", f"/proc/{target.pid}/exe"
        ):
            sys.remote_exec(target.pid, _BOOTSTRAP)
            return
        # Another user's executable must not run with this user's rights.
        if target.user != os.geteuid() or "python" not in os.path.basename(target.executable):
            raise LaunchError(f"process {target.pid} runs another Python; {own_python}")
        command = [target.executable, "-I", "-S", "-c", _REMOTE_EXEC, str(target.pid), _BOOTSTRAP]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    except PermissionError:
        raise permission_error(target.pid, target.user) from None
    except (OSError, RuntimeError) as error:
        if "not enabled" in str(error):
            raise LaunchError(
                f"remote debugging is turned off for process {target.pid} or for kprof; start both "
                "without PYTHON_DISABLE_REMOTE_DEBUG and -X disable-remote-debug"
            ) from None
        raise LaunchError(
            f"cannot attach to process {target.pid} ({error}); {own_python}"
        ) from None
