"""The pass over one process's file, and the totals that it accumulates."""
