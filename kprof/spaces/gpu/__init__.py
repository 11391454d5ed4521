"""The Cuda space's memory, copies and kernels. Importing its modules imports a CUDA package."""
