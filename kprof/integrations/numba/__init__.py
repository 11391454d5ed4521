"""numba on the CPU: calls from Python as kernels, and compilation apart from them."""
