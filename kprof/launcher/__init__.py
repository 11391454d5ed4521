"""The launcher: runs the profiled program as a child process, and supervises it.

Start reading at `supervisor.py`, which is `kprof run` without its flags and its report. It calls
`record.py` for each run of the program, and that calls `process.py` to start it and wait for it.
This package takes the types in `options.py` and raises `LaunchError`. It parses no arguments.
"""
