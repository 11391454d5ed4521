"""Formatting a summary or a trace as text, HTML, JSON, CSV or another tool's format."""
