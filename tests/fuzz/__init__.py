"""Fuzzing the trace reader. `make fuzz` runs it; tests/test_bad_input.py keeps what it found."""
