"""Annotations, listeners and recording, built on either the C engine or the Python engine."""
