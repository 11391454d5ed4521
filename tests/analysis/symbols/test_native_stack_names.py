"""What native stacks and their frames are called.

real_stacks.json holds stacks that the sampler recorded in NumPy, SciPy, pandas, scikit-learn,
numba, PyTorch and Kokkos programs. Each has the statement that was running, and its frames as
"SYMBOL FILE", where FILE is an index into "paths" and "?" is a stripped function.
"""

import json
from pathlib import Path

import pytest

from kprof.analysis.symbols.demangle import function_name
from kprof.analysis.symbols.native_stack import is_idle_pool, name_stack

REAL = json.loads(Path(__file__).with_name("real_stacks.json").read_text())
PACKAGES = "/env/lib/python3.11/site-packages"
LIBC, LIBM = "/usr/lib/libc.so.6", "/usr/lib/libm.so.6"
PYTHON = "/usr/lib/libpython3.11.so.1.0"
NUMPY = f"{PACKAGES}/numpy/_core/_multiarray_umath.cpython-311-x86_64-linux-gnu.so"
OPENBLAS = f"{PACKAGES}/numpy.libs/libscipy_openblas64_-32a4b2a6.so"
KPROF = f"{PACKAGES}/kprof/_native/_engine.cpython-311-x86_64-linux-gnu.so"
THREAD_START = [(None, LIBC), (None, LIBC)]
COMPILED = ("_ZN8__main__4stepB2v1E", "")


def frames_of(case):
    pairs = (frame.split() for frame in case["frames"])
    return [(None if symbol == "?" else symbol, REAL["paths"][int(i)]) for symbol, i in pairs]


@pytest.mark.parametrize("case", REAL["stacks"], ids=lambda case: str(case["name"]))
def test_real_stacks(case, monkeypatch):
    # These symbols are known to be harmless, so no helper process is needed.
    monkeypatch.setattr("kprof.analysis.symbols.cpp_demangler._MAX_SAFE_EXPANSION", float("inf"))
    assert name_stack(frames_of(case)) == (case["name"] and tuple(case["name"]))
    assert is_idle_pool(frames_of(case)) == case["idle"]


@pytest.mark.parametrize(
    ("frames", "called", "expected"),
    [
        ([(None, LIBM), (None, LIBM)], "pow", ("pow", "libm")),
        ([(None, LIBM), ("pow", LIBM), COMPILED], None, ("pow", "libm")),
        ([(None, LIBM), COMPILED], None, ("math functions", "libm")),
        ([(None, LIBM), ("DOUBLE_sin_X86_V3", NUMPY)], None, ("sin", "NumPy")),
        ([(None, LIBC), COMPILED], "memcpy", ("memcpy", "libc")),
        ([("free", LIBC), ("PyMem_RawFree", PYTHON)], "NRT_Free", ("allocator", "numba")),
        ([("NRT_decref", ""), COMPILED], None, ("reference counts", "numba")),
        (
            [("free", LIBC), ("NRT_MemInfo_call_dtor", ""), ("NRT_decref", "")],
            None,
            ("allocator", "numba"),
        ),
        ([COMPILED, ("DOUBLE_add", NUMPY)], None, None),
        ([(None, "")], None, ("unknown code", "")),
        ([], None, None),
        ([("__memcpy_avx_unaligned_erms", LIBC), ("list_extend", PYTHON)], None, None),
        ([(None, "/usr/bin/python3.11")], None, None),
        (
            [("tupledealloc", PYTHON), ("_PyObject_MakeTpCall", PYTHON), ("hook_call", KPROF)],
            None,
            None,
        ),
        ([("clock_gettime", LIBC), ("hook_call", KPROF)], None, ("profiling overhead", "kprof")),
        ([("DOUBLE_pairwise_sum", NUMPY), ("reduce_loop", NUMPY)], None, ("sum", "NumPy")),
        ([("DOUBLE_multiply_AVX512F", NUMPY)], None, ("multiply", "NumPy")),
        ([("LONG_floor_divide_indexed", NUMPY)], None, ("floor_divide", "NumPy")),
        ([(None, OPENBLAS), (None, NUMPY)], None, ("libscipy_openblas64_", "OpenBLAS")),
        (
            [("dgemm_", "/usr/lib/blas/libblas.so.3"), ("dgesv_", "/usr/lib/liblapack.so.3")],
            None,
            ("dgesv", "BLAS"),
        ),
        ([("mkl_blas_avx2_dgemm_kernel_0", "/opt/libmkl_avx2.so.2")], None, ("dgemm", "MKL")),
        ([(None, f"{PACKAGES}/fast/_inner.abi3.so")], None, ("_inner", "fast")),
        ([("flux", "/home/me/app"), ("main", "/home/me/app")], None, ("flux", "app")),
    ],
)
def test_stacks(frames, called, expected):
    assert name_stack(frames, called) == expected


@pytest.mark.parametrize(
    ("frames", "is_idle"),
    [
        ([("sched_yield", LIBC), ("blas_thread_server", OPENBLAS), *THREAD_START], True),
        ([("__kmp_fork_barrier", "/usr/lib/libomp.so.5"), *THREAD_START], True),
        ([("sched_yield", LIBC), (None, "/usr/lib/libtbb.so.12"), *THREAD_START], True),
        ([(None, OPENBLAS), *THREAD_START], False),
        ([("blas_thread_server", OPENBLAS), *THREAD_START, COMPILED], True),
        ([("dgemm_kernel_HASWELL", OPENBLAS), *THREAD_START, COMPILED], False),
        ([COMPILED, (None, "/usr/lib/libgomp.so.1"), *THREAD_START], False),
        ([("memset", LIBC), (None, "/usr/lib/libgomp.so.1"), *THREAD_START], False),
        ([(None, "/usr/lib/libgomp.so.1")], False),
        (THREAD_START, False),
        ([], False),
    ],
)
def test_only_a_worker_with_no_work_on_its_stack_is_idle(frames, is_idle):
    assert is_idle_pool(frames) == is_idle


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        ("DOUBLE_matmul_matrixmatrix.isra.0", "DOUBLE_matmul_matrixmatrix"),
        ("_ZN3svm6Solver18select_working_setERiS1_", "Solver::select_working_set"),
        ("_Z10csr_matmatIidEvT_S0_", "csr_matmat"),
        ("_ZN12_GLOBAL__N_14stepEv.cold", "step"),
        ("_ZN4MeshltERKS_", "Mesh::operator<"),
        ("_Znwm", "operator new"),
        ("_ZN4MeshD2Ev", "Mesh::~Mesh"),
        ("_ZZ5solveENKUliE0_clEi", "solve::lambda#2"),
        ("_ZN6Kokkos12parallel_forI5ScaleEEvmRKT_", "Kokkos::parallel_for<Scale>"),
        ("_ZN4Mesh4stepI!!!", "Mesh::step"),
        ("_Z", "_Z"),
        ("_ZN6polars4sort17h0123456789abcdefE", "polars::sort"),
        ("__heat_MOD_step", "heat::step"),
        ("__pyx_pw_5scipy_7spatial_8_ckdtree_7cKDTree_7query", "cKDTree.query"),
        ("__pyx_pw_4demo_3fit_transform", "fit_transform"),
        ("__pyx_pf_7sklearn_3svm_7_libsvm_fit.isra.0", "fit"),
        ("__pyx_fuse_0_1__pyx_f_7sklearn_5utils_5_heap_heap_push", "heap_push"),
    ],
)
def test_the_short_name_of_a_symbol(symbol, expected):
    name = function_name(symbol)
    assert (f"{name.short}<{name.functor}>" if name.functor else name.short) == expected
