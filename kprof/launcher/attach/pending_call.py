"""Using gdb to queue a pending call in another Python process, as `Py_AddPendingCall` would.

Python runs a pending call between two bytecodes, with the GIL. PEP 768 runs code there too.

gdb stops the process, writes to its memory and detaches. It calls no function there. A thread can
be stopped inside `malloc`, or with the queue's own lock, and a call would then deadlock. And gdb 13
cannot restore the vector registers after a call on a CPU with AMX: it leaves the thread with wrong
registers, and fails its system call with errno 514. It sets no breakpoint either, since one that a
killed gdb leaves behind kills the process.
"""

import contextlib
import os
import platform
import shutil
import struct
import subprocess
import tempfile
import time
from typing import NamedTuple

from kprof.launcher.attach.target import Target, permission_error
from kprof.launcher.errors import LaunchError


class Layout(NamedTuple):
    """Byte offsets in CPython's internal structures, on x86-64. A test compares the headers'.

    All but the first are in `PyInterpreterState`, and those from `lock` on are in its queue of
    pending calls, `ceval.pending`. That is a ring buffer.
    """

    interpreter: int  # `interpreters.main` in `_PyRuntime`; from 3.13, in its debug offsets
    threads: int  # `threads.head`; likewise
    eval_breaker: int  # the flag that makes the interpreter loop look; from 3.13, in each thread
    lock: int  # a pointer to a semaphore; from 3.13, a `PyMutex`
    pending: int  # `calls_to_do`, a flag; from 3.13, `npending`
    calls: int
    call_size: int
    capacity: int
    first: int  # the index of the oldest call. The index of the next free slot follows it


LAYOUTS = {
    (3, 11): Layout(48, 16, 100, 112, 120, 128, 16, 32, 640),
    (3, 12): Layout(48, 72, 368, 408, 416, 424, 16, 32, 936),
    (3, 13): Layout(40, 72, 24, 40, 44, 56, 24, 300, 7256),
    (3, 14): Layout(40, 72, 24, 40, 44, 56, 24, 300, 7256),
}
_NEXT_THREAD, _THREAD_INTERPRETER = 8, 16  # offsets in `PyThreadState`
_CALLS_TO_DO_BIT = 4  # in the eval breaker, from 3.13
_LOCK_SEMAPHORE, _TYPE_NAME = 16, 24  # offsets in a `threading.Lock`, and in `PyTypeObject`
_STACK_WORDS = 128  # how far from the top of the stack to look for such a lock

_FUTEX = 202
_EINTR, _ERESTARTNOHAND = 4, 514
# Linux fails these calls with EINTR when their thread is stopped, and restarts the others. If one
# has no timeout, a restart is exact. Each entry tests the call's number and its timeout argument.
_CALLS_TO_RESTART = (
    "$orig_rax == 65",  # semop
    "$orig_rax == 128 && $rdx == 0",  # rt_sigtimedwait
    "$orig_rax == 208 && $r8 == 0",  # io_getevents
    "$orig_rax == 220 && $r10 == 0",  # semtimedop
    "$orig_rax == 232 && (int) $r10 < 0",  # epoll_wait
    "$orig_rax == 281 && (int) $r10 < 0",  # epoll_pwait
    "$orig_rax == 441 && $r10 == 0",  # epoll_pwait2
)
_GDB_SETTINGS = (
    "confirm off",
    "auto-load off",  # the process's folders may hold scripts for gdb
    "auto-solib-add off",
    "language c",
)
_QUEUED, _BUSY = "kprof: queued", "kprof: busy"
_MIN_GDB_SECONDS = 20.0  # on a cold disk, gdb alone can take several seconds to start


def obstacle(target: Target) -> str | None:
    """Return why gdb cannot be used on the process, and the fix, or None if it can."""
    python = "Python {}.{}".format(*target.version)
    if target.version not in LAYOUTS or platform.machine() != "x86_64":
        return f"attaching to {python} works only on x86-64; use Python 3.14, or `kprof run`"
    if not shutil.which("gdb"):
        return f"attaching to {python} needs gdb; install it, as with `sudo apt install gdb`"
    if (tracer := target.status()["TracerPid"]) != "0":
        return f"process {target.pid} is being traced; first quit the debugger, process {tracer}"
    return None


def queue(target: Target, code: str, timeout: float) -> None:
    """Have the process run `code` in `__main__` when it next runs Python code. It must not raise.

    `code` replaces that of an earlier call which has not run yet. Raises LaunchError.
    """
    deadline = time.monotonic() + max(timeout, _MIN_GDB_SECONDS)
    while True:
        output = _run_gdb(target, _script(target, code.encode()), deadline)
        if _QUEUED in output:
            return
        if _BUSY not in output or time.monotonic() > deadline:
            break
    if "ptrace: Operation not permitted" in output:
        raise permission_error(target.pid, target.user)
    last_line = output.strip().rpartition("\n")[2]
    raise LaunchError(
        f"gdb failed on process {target.pid} ({last_line}); check that `gdb -p {target.pid}` works"
    )


def _run_gdb(target: Target, script: str, deadline: float) -> str:
    """Run a script in gdb, and return its output.

    gdb is never killed, and has a session of its own so that it finishes even if kprof is. If it
    died while it attached, the process could stay stopped.
    """
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "DEBUGINFOD_"))  # gdb has a Python of its own
    }
    command = ["gdb", "-nx", "-batch", "--readnever"]
    command += [f"-iex=set {setting}" for setting in _GDB_SETTINGS]
    # gdb reads the executable before it attaches, so that the process is stopped for less time.
    command += [f"--se=/proc/{target.pid}/exe", "-x", "/dev/stdin"]
    with tempfile.TemporaryFile("w+") as commands, tempfile.TemporaryFile() as output:
        commands.write(script)
        commands.seek(0)
        try:
            subprocess.Popen(
                command,
                stdin=commands,
                stdout=output,
                stderr=output,
                env={**environment, "LC_ALL": "C"},
                start_new_session=True,
            ).wait(deadline - time.monotonic())
        except OSError as error:
            raise LaunchError(f"cannot run gdb: {error.strerror}; install it again") from None
        except subprocess.TimeoutExpired:
            raise LaunchError(
                f"gdb could not stop process {target.pid}, which may be waiting for a disk; try "
                "again later"
            ) from None
        output.seek(0)
        return output.read().decode(errors="replace")


def _script(target: Target, code: bytes) -> str:
    """Return gdb's commands. Each write leaves the queue valid, in case gdb gets no further."""
    layout = LAYOUTS[target.version]
    interpreter, threads = _find_interpreter(target, layout)
    first, free_slot, count, lock = (
        interpreter + offset
        for offset in (layout.first, layout.first + 4, layout.pending, layout.lock)
    )
    function = target.symbols["PyRun_SimpleString"]
    address = target.padding.start + -target.padding.start % 8
    words = [word for (word,) in struct.iter_unpack("Q", code + bytes(8 - len(code) % 8))]
    if address + 8 * len(words) > target.padding.stop:
        raise LaunchError("the path of kprof is too long to attach; install it in a shorter one")
    writes = (f"set *(long *) {address + 8 * i} = {word:#x}" for i, word in enumerate(words))
    slot = f"({interpreter + layout.calls} + {layout.call_size} * $slot)"
    newest_slot = slot.replace("$slot", f"(($slot + {layout.capacity - 1}) % {layout.capacity})")
    if target.version < (3, 13):
        is_locked = f"**(int **) {lock} == 0"
        count_call = f"set *(int *) {count} = 1"
        signal_threads = f"set *(int *) {interpreter + layout.eval_breaker} = 1"
    else:
        is_locked = f"*(char *) {lock} & 1"
        count_call = f"set *(int *) ({slot} + 16) = 0\nset *(int *) {count} += 1"  # no flags
        signal_threads = f"""
            set $state = *(long *) {threads}
            while $state
                set *(long *) ($state + {layout.eval_breaker}) |= {_CALLS_TO_DO_BIT}
                set $state = *(long *) ($state + {_NEXT_THREAD})
            end"""
    newline = "\n"
    return f"""
        handle all nostop noprint pass
        handle SIGINT SIGTRAP nostop noprint pass
        define restart_system_call
            if $rax == -{_EINTR} && ({" || ".join(_CALLS_TO_RESTART)})
                set $rax = -{_ERESTARTNOHAND}
            end
        end
        attach {target.pid}
        thread apply all -q -s restart_system_call
        set $slot = *(int *) {free_slot}
        if ({is_locked}) || ($slot + 1) % {layout.capacity} == *(int *) {first}
            echo {_BUSY}\\n
        else
            {newline.join(writes)}
            if $slot == *(int *) {first} || *(long *) ({newest_slot} + 8) != {address}
                set *(long *) {slot} = {function}
                set *(long *) ({slot} + 8) = {address}
                set *(int *) {free_slot} = ($slot + 1) % {layout.capacity}
                {count_call}
            end
            {signal_threads}
            {_waking_commands(target)}
            echo {_QUEUED}\\n
        end
        detach
        """


def _find_interpreter(target: Target, layout: Layout) -> tuple[int, int]:
    """Return the addresses of the main interpreter, and of its pointer to its first thread.

    Raise LaunchError unless what is there fits the layout, so that nothing is written blindly.
    """
    runtime = target.symbols["_PyRuntime"]
    with contextlib.suppress(OSError):
        interpreter_offset, threads_offset = layout.interpreter, layout.threads
        if target.version >= (3, 13):
            # That is `interpreters.head`, the newest interpreter. The main one's pointer is next.
            interpreter_offset = target.read(runtime + layout.interpreter, "Q")[0] + 8
            (threads_offset,) = target.read(runtime + layout.threads, "Q")
        (interpreter,) = target.read(runtime + interpreter_offset, "Q")
        (thread,) = target.read(interpreter + threads_offset, "Q")
        if target.version >= (3, 13):
            has_queue = target.read(interpreter + layout.pending + 4, "i") == (layout.capacity,)
        else:
            (semaphore,) = target.read(interpreter + layout.lock, "Q")
            has_queue = target.read(semaphore, "i") in ((0,), (1,))
        indices = target.read(interpreter + layout.first, "2I")
        owns_thread = target.read(thread + _THREAD_INTERPRETER, "Q") == (interpreter,)
        if has_queue and owns_thread and max(indices) < layout.capacity:
            return interpreter, interpreter + threads_offset
    raise LaunchError(
        f"the Python in process {target.pid} is starting, is exiting, or is a build that kprof "
        "does not know; try again, or start the program with `kprof run`"
    )


def _waking_commands(target: Target) -> str:
    """Return commands that interrupt the main thread's wait for a Python lock, if it is in one.

    In Python 3.11 only the main thread runs pending calls, and it often just waits for workers. An
    interrupted lock runs the pending calls, and then waits again for the time that is left.
    """
    if target.version > (3, 11) or not (semaphore := _awaited_python_lock(target)):
        return ""
    return f"""
        if $orig_rax == {_FUTEX} && $rdi == {semaphore} && $rax <= -512
            set $rax = -{_EINTR}
        end"""


def _awaited_python_lock(target: Target) -> int | None:
    """Return the address on which the main thread waits, if that is a Python lock's semaphore."""
    try:
        with open(f"/proc/{target.pid}/syscall") as file:
            number, *arguments = file.read().split()
        if number != str(_FUTEX):
            return None
        semaphore, stack_pointer = int(arguments[0], 16), int(arguments[-2], 16)
        words = target.read(stack_pointer, f"{_STACK_WORDS}Q")
    except OSError:
        return None
    for word in words:  # the method that is waiting has its lock on the stack
        with contextlib.suppress(OSError):
            if target.read(word + _LOCK_SEMAPHORE, "Q") == (semaphore,):
                (type_address,) = target.read(word + 8, "Q")
                (name,) = target.read(type_address + _TYPE_NAME, "Q")
                if bytes(target.read(name, "8B")) == b"_thread.":
                    return semaphore
    return None
