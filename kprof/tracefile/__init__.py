"""The trace format, its Python writer and its reader. docs/trace-format.md describes it."""
