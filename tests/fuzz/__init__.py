"""Fuzzing the trace reader, with `make fuzz`.

tests/tracefile/test_bad_input.py has regression tests for what it has found.
"""
