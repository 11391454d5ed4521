"""Analysing part of a run: `--within` and `--skip-first`."""
