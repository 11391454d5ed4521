"""Short display names for C++ kernels."""
