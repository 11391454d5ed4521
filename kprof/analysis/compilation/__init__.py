"""Why numba compiled a function: the cause of each recompilation, and the words for it."""
