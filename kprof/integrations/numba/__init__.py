"""numba on the CPU: records calls from Python, compilation and parallel loops.

`calls`, `compilation` and `loops` patch numba while a recording is running. `jit` makes annotations
work inside compiled code, and stays installed for the life of the process.
"""
