"""A numba.cuda program that knows nothing of kprof. `steps` runs it under `kprof run`."""

import sys

import numpy as np

vars(np).setdefault("row_stack", np.vstack)  # numba-cuda needs it, and NumPy 2.5 removed it

if "--stub" in sys.argv:
    from support import cuda_stub

    cuda_stub.install().run_kernels()

from numba import cuda  # noqa: E402


@cuda.jit
def double(x):
    i = cuda.grid(1)
    if i < x.size:
        x[i] *= 2


x = cuda.to_device(np.ones(100_000))
for _ in range(5):
    double.forall(x.size)(x)
assert (x.copy_to_host() == 32).all()
