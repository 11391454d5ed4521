"""Comparing two runs, for `kprof diff`."""
