"""Pairing begin and end records into spans, and placing them in the call tree."""
