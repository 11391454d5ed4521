"""A pytest plugin that puts the Cuda space on numba-cuda-mlir and the stub driver.

Use it as `pytest -p support.on_mlir --stub-gpu`. The space chooses its package once, so these tests
need a process of their own.
"""

import pytest


@pytest.fixture(scope="session", autouse=True)
def _cuda_space_on_mlir():
    from support import cuda_stub

    cuda_stub.install()  # numba-cuda-mlir looks for the driver as it is imported
    import numba_cuda_mlir.cuda  # noqa: F401

    from kprof.spaces.gpu import package

    assert package.IS_MLIR
