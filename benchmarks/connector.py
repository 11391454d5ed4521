"""What it costs to give a span to a Kokkos Tools library, and to shorten C++ names."""

import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import medians
from benchmarks.listeners import compared, listening
from kprof.analysis.names import cpp
from kprof.analysis.names.shorten import short_names
from kprof.listeners import KernelTimer
from kprof.listeners.kokkos import KokkosTool

TOOL = """
void kokkosp_begin_parallel_for(const char *name, unsigned device, unsigned long *id) { *id = 1; }
void kokkosp_end_parallel_for(unsigned long id) {}
"""
NAMES = [
    f"app::Apply<double, app::gate{n}<Kokkos::OpenMP, double>(Kokkos::View<Kokkos::complex<double>"
    "*>, std::size_t, const std::vector<bool>&)::<lambda(Kokkos::View<double*>, int)>, false>"
    for n in range(1000)
]


def shortening(cold):
    def measure():
        short_names(NAMES)
        if cold:
            cpp.parse.cache_clear()
        start = time.perf_counter_ns()
        short_names(NAMES)
        return (time.perf_counter_ns() - start) / len(NAMES)

    return measure


def run():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libempty.so")
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=TOOL, text=True, check=True)
        makers = {"tool": lambda: KokkosTool(library), "timer": KernelTimer}
        ns = medians({name: listening(make) for name, make in makers.items()}, 7)
    yield compared("a kernel, with an empty Kokkos tool", ns["tool"], "KernelTimer", ns["timer"])

    ns = medians({"again": shortening(False), "first": shortening(True)}, 5)
    yield compared("a C++ name, in the viewer's next frame", ns["again"], "its first", ns["first"])
