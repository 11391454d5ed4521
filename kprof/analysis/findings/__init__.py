"""Findings: messages that tell the user what was lost, what is slow, and what to change."""
