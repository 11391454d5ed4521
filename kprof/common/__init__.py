"""What every layer needs, on the standard library alone, so that it loads fast."""
