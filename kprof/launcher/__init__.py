"""Running the profiled program as a child process, and supervising it."""
