"""The `--tool` flag: finding, checking, loading and running listeners by name."""
