"""Allocations: live blocks, peaks and leak candidates."""
