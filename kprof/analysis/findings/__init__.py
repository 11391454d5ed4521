"""Findings: what was lost, what is slow, and what to change."""
