"""The trace format, its Python writer and its reader. See docs/reference/trace-format.md."""
