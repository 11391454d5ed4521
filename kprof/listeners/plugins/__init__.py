"""The `--tool` flag: finding, checking, loading and running listeners by name.

The launcher finds each tool (`find`) and tries it in a separate process (`check`). Each process of
the program then imports the tool and builds its listener (`load`), and runs it (`host`). `chain`
decides whether kprof or Kokkos calls a Kokkos Tools library.
"""
