"""Filtering a run's records before they are analysed: `--within` and `--skip-first`."""
