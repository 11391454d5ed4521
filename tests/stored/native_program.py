"""Stands for a C++ program that uses NVTX and Kokkos: under `python -S`, kprof is not imported.

Its argument says which of the two starts the recording. See `store.py`.
"""

import sys

import nvtx

from support.fake_kokkos import Kokkos

if sys.argv[1] == "nvtx":
    nvtx.mark("first")
app = Kokkos().initialize()
for _ in range(3):
    with nvtx.annotate("range", domain="library"):
        app.kernel("functor")
nvtx.end_range(nvtx.start_range("started"))
nvtx.pop_range()
app.call("finalize_library")
