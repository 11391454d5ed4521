"""Names for the native frames of samples: in libraries, and in the code that numba compiled."""
