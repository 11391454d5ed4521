"""The Cuda space's memory, copies and kernels. Importing its modules imports numba.cuda."""
