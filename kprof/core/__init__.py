"""Annotations, listeners and recording, on top of one of the two engines."""
