"""Turning a body, and the helpers that it calls, into functions of their arguments alone.

numba freezes whatever a function captures. Here captured data becomes extra arguments instead, by
a change of bytecode. That needs no source, and its result suits every one of numba's targets.
"""
