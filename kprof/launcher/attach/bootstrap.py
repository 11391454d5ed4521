"""The script that `kprof attach` makes the target process run. It is never imported.

It interrupts the program between two bytecodes, where the program may hold any lock. So it only
starts a thread, which does the rest. It must print nothing, and work where kprof is not installed.
It may also run long after `kprof attach` has given up, and then it finds no request.

request.py, beside this file, describes the request and its messages. Every blocking call here is
on a lock of the system's, since a library such as gevent may have replaced `time.sleep`.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys
import time

TYPE_CHECKING = False  # the interrupted thread must import nothing that is not loaded already
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_HOLD_SECONDS = 5.0  # in case the main thread has a lock that this script needs
_MAX_IMPORT_WAIT_SECONDS = 3.0  # some programs do all their work inside an import
_POLL_SECONDS = 0.005
_COMMAND_BYTE, _TARGET_BYTE = 0, 1
# With these set, `import kprof` would start a recording that nobody stops.
_RECORDING_VARIABLES = ("KPROF_OUTPUT", "_KPROF_INHERITED", "_KPROF_TOOLS")


def _unpatched(name: str) -> "Any":
    """Return a function of `_thread` as it was before gevent replaced it."""
    replaced = getattr(sys.modules.get("gevent.monkey"), "saved", {}).get("_thread", {})
    return replaced.get(name) or getattr(_thread, name)


def _taken_lock() -> "Any":
    lock = _unpatched("allocate_lock")()
    lock.acquire()
    return lock


class _MainThreadHold:
    """Makes the main thread wait inside the `with` block, as soon as it next runs Python code.

    Otherwise each file that an import reads would hand the GIL to the program for a whole call of
    a compiled function, and starting would take minutes. The wait is a pending call, so an
    exception that a signal handler raises in it reaches the program.
    """

    def __enter__(self) -> None:
        if sys.version_info >= (3, 13) and "threading" not in sys.modules:
            # Newer versions of ctypes import this. It finds the main thread by itself, but gives
            # that the native id of the thread that imports it.
            import threading

            threading.main_thread()._native_id = os.getpid()
        import ctypes

        self._released = _taken_lock()
        api = ctypes.PyDLL(None)
        api.Py_IncRef(ctypes.py_object(self))  # the call can stay queued for any length of time
        api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self))

    def __exit__(self, *exception: object) -> None:
        self._released.release()

    def __bool__(self) -> bool:
        # kprof needs this module. Before Python 3.13, it takes its importer for the main thread.
        import threading  # noqa: F401

        self._released.acquire(timeout=_MAX_HOLD_SECONDS)
        return False  # to Python, a pending call that returns 0 has succeeded


class _Request:
    """This process's end of a request that it has taken."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._status = os.fstat(descriptor)
        self._lock(os.F_LOCK, _TARGET_BYTE)
        self.send(state="taken")

    def _checked_descriptor(self) -> int:
        """The program may have closed the descriptor, and opened a file of its own in its place."""
        if not os.path.samestat(os.fstat(self._descriptor), self._status):
            raise OSError("the program closed the request")
        return self._descriptor

    def _lock(self, operation: int, byte: int) -> None:
        os.lseek(self._checked_descriptor(), byte, os.SEEK_SET)
        os.lockf(self._descriptor, operation, 1)

    def send(self, **message: str) -> None:
        os.write(self._checked_descriptor(), f"{message!a}\n".encode())

    def receive(self, key: str) -> "Any":
        """Wait for a message with `key`, and return its value, or None if the command gives up."""
        import ast

        while self.is_wanted():
            text = os.pread(self._descriptor, 1 << 20, 0).decode()
            for message in map(ast.literal_eval, text.split("\n")[:-1]):
                if key in message:
                    return message[key]
            _taken_lock().acquire(timeout=_POLL_SECONDS)
        return None

    def is_wanted(self) -> bool:
        try:
            self._lock(os.F_TEST, _COMMAND_BYTE)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def wait_until_unwanted(self) -> None:
        self._lock(os.F_LOCK, _COMMAND_BYTE)

    def close(self) -> None:
        os.close(self._checked_descriptor())


def _take_request() -> "_Request | None":
    """Remove this user's requests for this process, and return the first that is still wanted."""
    for name in os.listdir("/tmp"):
        if not name.startswith(f"kprof-attach-{os.getpid()}-"):
            continue
        path, taken_path = f"/tmp/{name}", f"/tmp/kprof-taken-{os.urandom(8).hex()}"
        try:
            if not _is_private(os.lstat(path)):
                continue
            os.rename(path, taken_path)  # atomic, so that only one thread ever opens the file
            descriptor = os.open(taken_path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW)
        except OSError:
            continue
        is_private = _is_private(os.fstat(descriptor))  # it may have been replaced in between
        os.unlink(taken_path)
        if is_private and (request := _Request(descriptor)).is_wanted():
            return request
        os.close(descriptor)
    return None


def _is_private(status: os.stat_result) -> bool:
    """Whether this is a regular file that only this process's user can have written."""
    return (status.st_uid, status.st_mode, status.st_nlink) == (os.geteuid(), 0o100600, 1)


def _wait_for_imports() -> None:
    """Let the program finish its imports, since a half-imported library cannot be hooked."""
    deadline = time.monotonic() + _MAX_IMPORT_WAIT_SECONDS
    while _is_importing() and time.monotonic() < deadline:
        _taken_lock().acquire(timeout=_POLL_SECONDS)
    for name in ("numba", "kprof"):
        if name in sys.modules:
            __import__(name)  # this waits for as long as it takes


def _is_importing() -> bool:
    return bool(sys.modules["_frozen_importlib"]._module_locks)


def _start(request: _Request) -> "Callable[[], None] | None":
    """Start recording, and return the function that stops it. Return None if it did not start."""
    # If `threading` is missing, the main thread imports it as soon as it is held.
    while "threading" not in sys.modules and request.is_wanted():
        _taken_lock().acquire(timeout=_POLL_SECONDS)
    if not request.is_wanted():
        return None
    hidden_names = () if "kprof" in sys.modules else _RECORDING_VARIABLES
    hidden = {name: os.environ.pop(name) for name in hidden_names if name in os.environ}
    try:
        from kprof.runtime import attached
    except ImportError as error:
        is_absent = error.name == "kprof"
        request.send(error="no-kprof" if is_absent else "old-kprof", detail=sys.executable or "")
        return None
    finally:
        os.environ.update(hidden)
    try:
        attached.check_not_recording()
        request.send(state="ready", engine_problem=attached.engine_problem())
        settings = request.receive("settings")
        return settings and attached.start(settings, _start.__code__.co_filename)
    except attached.AlreadyRecording as error:
        request.send(error="recorded", detail=str(error))
        return None


def _serve() -> None:
    """Take a request, and record until its command ends."""
    request = stop = None
    try:
        with _MainThreadHold():
            if not (request := _take_request()):
                return
            if not (must_wait := _is_importing()):
                stop = _start(request)
        if must_wait:
            _wait_for_imports()
            with _MainThreadHold():
                stop = _start(request)
        if stop:
            try:
                request.send(state="recording")
                request.wait_until_unwanted()
            finally:
                with _MainThreadHold():
                    stop()
            request.send(state="stopped")
    except Exception as error:
        if request := request or _take_request():
            request.send(error="failed", detail=str(error) or repr(error))
    finally:
        if request:
            request.close()


def _run_thread() -> None:
    try:
        # Signals are for the program's threads.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        _serve()
    except BaseException:
        return  # there is nobody to tell, and Python would print it


if __name__ != "kprof.launcher.attach.bootstrap":
    try:  # noqa: SIM105
        _unpatched("start_new_thread")(_run_thread, ())
    except RuntimeError:  # Python is shutting down, or the user may start no more threads
        pass
