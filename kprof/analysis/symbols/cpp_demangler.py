"""Running the C++ runtime's demangler on symbols that may be damaged or hostile.

A mangled name can refer back to its own earlier parts, so a few hundred characters can expand to
terabytes, and the demangler cannot be interrupted. A symbol with few back references is demangled
in this process. Any other, as deeply nested templates have, goes to a helper process with a time
limit.
"""

import atexit
import contextlib
import functools
import math
import os
import re
import sys
import threading
from collections import Counter

from kprof.analysis.names import cpp

_MANGLED = re.compile(r"_Z[\w$]+", re.ASCII)
# A substitution, a template parameter, or the expansion of a parameter pack.
_BACK_REFERENCE = re.compile(r"S[0-9A-Z]{0,3}_|T\d{0,3}_|Dp")
_MAX_SAFE_EXPANSION = 10**6  # characters
_MAX_LENGTH = 50_000  # of a demangled name that is worth parsing
_MAX_CPU_SECONDS = 0.5  # for one symbol; a real one takes under a millisecond

# The helper's program: a line in, a line out. If its timer expires, the signal kills it.
_HELPER = f"""
import runpy, signal, sys
demangle = runpy.run_path(sys.argv[1])["demangle_raw"]
signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
for line in sys.stdin:
    signal.setitimer(signal.ITIMER_VIRTUAL, {_MAX_CPU_SECONDS})
    print(demangle(line.strip())[: {_MAX_LENGTH + 1}], flush=True)
"""


def demangle_cpp(symbol: str) -> str:
    """Return the demangled form of a C++ symbol, or "" if that cannot be had."""
    if not _MANGLED.fullmatch(symbol):
        return ""
    # Referring to a part n times multiplies the length by at most n + 1.
    counts = Counter(_BACK_REFERENCE.findall(symbol))
    packs = len(symbol) ** min(counts.pop("Dp", 0), 4)  # a pack may have any number of members
    expansion = len(symbol) * packs * math.prod(count + 1 for count in counts.values())
    if expansion <= _MAX_SAFE_EXPANSION:
        text = cpp.demangle_raw(symbol)
    else:
        text = _helper(os.getpid()).demangle(symbol)
    return text if len(text) <= _MAX_LENGTH else ""


class _Helper:
    """The helper process. It is not restarted, so hostile symbols cost its time limit only once."""

    def __init__(self) -> None:
        import subprocess

        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable or "python3", "-I", "-S", "-c", _HELPER, cpp.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that Ctrl-C in a notebook or a terminal spares it
            )
        atexit.register(self._stop, os.getpid())

    def demangle(self, symbol: str) -> str:
        with self._lock:
            process = self._process
            if not (process and process.stdin and process.stdout):
                return ""
            reply = b""
            try:
                with contextlib.suppress(OSError):
                    os.write(process.stdin.fileno(), f"{symbol}\n".encode())
                    reply = process.stdout.readline()
            finally:
                # Either it died, or the wait was interrupted and a late reply would mislead.
                if not reply:
                    self._stop(os.getpid())
            return reply.decode(errors="replace").strip()

    def _stop(self, owner_pid: int) -> None:
        if self._process and owner_pid == os.getpid():  # a forked child leaves it to its parent
            with self._process as process:
                process.kill()
            self._process = None


@functools.cache
def _helper(pid: int) -> _Helper:
    """Return the helper of the process `pid`. A forked child must not share its parent's pipes."""
    return _Helper()
