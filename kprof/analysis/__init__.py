"""Turning a trace's records into summaries, timelines and comparisons. It prints nothing."""
