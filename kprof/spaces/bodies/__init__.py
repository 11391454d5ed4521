"""Turns a body, and the helpers that it calls, into functions that depend only on their arguments.

numba compiles whatever a function captures (globals, closure variables and defaults) in as
constants. Here the bytecode is changed so that captured data is passed as extra arguments instead.
That needs no source code, and the result works with every numba target.

`captures` finds what is captured, `reader` generates the code that reads it again at each launch,
and `rewrite` changes the bytecode.
"""
