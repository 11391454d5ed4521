"""Analysing a trace that is still being written, for the viewer."""
