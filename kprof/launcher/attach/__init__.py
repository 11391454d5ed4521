"""`kprof attach`: recording a Python process that was started without kprof.

`target` inspects the process, and `inject` makes it run `bootstrap`, through `sys.remote_exec` or
through `pending_call`, which uses gdb. The two processes then talk through the file in `request`.
`session` runs these steps in order. kprof/runtime/attached.py records inside the process.
"""
