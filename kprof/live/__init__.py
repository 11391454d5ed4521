"""The terminal viewer. It draws the pictures of `analysis.watch`, and computes nothing."""
