"""Starting and stopping recordings in the profiled process."""
