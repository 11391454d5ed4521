"""Filtering a run's records before they are analysed: `--within`, `--skip-first`, and a window."""
