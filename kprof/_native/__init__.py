"""kprof's C code.

`lib/` is libkprof, the recorder, with its Kokkos tool in `lib/kokkos/`. `ext/` is the Python module
on top of it, `_engine`. Together they are the C engine. `scan/` is the module `_scan`, which has
the inner loops of the analysis.
"""
