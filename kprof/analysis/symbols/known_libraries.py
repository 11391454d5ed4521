"""The table of well-known libraries: how to recognise each, and what to call its functions.

To add a library, add one line to `LIBRARIES`. native_stack.py applies the table.
"""

import enum
from typing import NamedTuple


class Role(enum.Enum):
    """How a library's frames take part in naming a stack."""

    #: Its time is named by its rules, or else for the outermost function: the one that was called.
    ENTRY_POINT = enum.auto()
    #: Its time is named for the innermost function, which its author can change. This is the role
    #: of any library that is not in the table.
    INNERMOST = enum.auto()
    #: Its time is named by its rules, or else for its caller.
    MATH = enum.auto()
    #: Python itself. Its time is named by its rules, or else for its caller, or else not at all.
    INTERPRETER = enum.auto()
    #: A thread pool. Its time is named for the library that started the parallel loop, if any.
    POOL = enum.auto()
    #: A language's runtime, which copies, allocates and makes system calls for its caller.
    RUNTIME = enum.auto()


class Rule(NamedTuple):
    """Names a stack that has a certain function. Patterns must match a whole qualified name."""

    function: str  # a regular expression
    name: str = r"\1"  # may refer to the groups of `function`
    under: str = ""  # if given, a pattern that one of the function's callers must match


class Library(NamedTuple):
    """A library, or all the extension modules of a package."""

    name: str  # as a user knows it
    path: str  # a regular expression to search for in the path of a file
    role: Role = Role.ENTRY_POINT
    # The first rule that matches any frame wins, applied to the outermost frame that it matches.
    rules: tuple[Rule, ...] = ()
    idle: str = ""  # matches the functions in which the library's own workers wait for work


_BLAS_OPERATIONS = "gemm|gemv|ger|syrk|symv|spmv|sbmv|syr2?|spr2?|trmv|trsm|dot|axpy|scal|a?sum|rot"
_BLAS_RULES = (
    # A routine (scipy_cblas_dgemm64_, dgesdd_), or a part of one (dgemm_kernel_HASWELL). Its first
    # letter is the precision, but "dot_compute" and "syrk_thread" serve every precision.
    Rule(
        rf"(?:scipy_)?(?:cblas_|LAPACKE_|mkl_(?:blas|lapack)_(?:[a-z0-9]+_)?x?|bli_)?"
        rf"(?!(?:{_BLAS_OPERATIONS}|scipy|cblas|support)_)(i?[sdcz][a-z][a-z0-9]{{1,6}}?)(?:(?:64)?_.*)?"
    ),
    Rule(rf"({_BLAS_OPERATIONS})_.*"),
    Rule("blas_memory_.*", "allocator"),
    Rule("blas_thread_server|exec_blas.*|exec_threads|inner_.*thread", "thread pool"),
)

_DTYPE = (
    "(?:BOOL|U?(?:BYTE|SHORT|INT|LONG|LONGLONG)|HALF|C?(?:FLOAT|DOUBLE|LONGDOUBLE)"
    "|DATETIME|TIMEDELTA|OBJECT|STRING|UNICODE|VOID)"
)
_CPU = "(?:_(?:X86|AVX|SSE|FMA|ASIMD|NEON|SVE|VSX)[A-Z0-9_]*)?"  # the instruction set of a loop
_REDUCE = "reduce_loop|PyUFunc_Reduce(?:Wrapper)?|PyUFunc_GenericReduction"
_NUMPY_RULES = (
    Rule(rf"\w*_cast_[a-z]+_to_[a-z]+|{_DTYPE}_to_{_DTYPE}|array_astype", "type conversion"),
    Rule("(?:array|arr)_(cumsum|cumprod|argmax|argmin|argsort|sort|argpartition|partition)"),
    Rule("array_(searchsorted|lexsort|take|put|putmask|repeat|choose|where|nonzero|concatenate)"),
    Rule("(?:array|arr)_(einsum|correlate|bincount|interp|arange|tolist|count_nonzero)2?"),
    Rule("PyArray_ToList", "tolist"),
    Rule("PyArray_Nonzero", "nonzero"),
    Rule("array_(?:assign_|boolean_)?subscript|array_(?:assign_)?item|mapiter_.*", "indexing"),
    Rule("array_(?:matrixproduct|dot)|cblas_matrixproduct", "dot"),
    Rule("array_(?:as|asany|ascontiguous)?array", "array"),
    Rule("pocketfft::.*", "FFT"),
    Rule(rf"{_DTYPE}_(?:add|pairwise_sum){_CPU}", "sum", under=_REDUCE),
    Rule(rf"{_DTYPE}_multiply{_CPU}", "prod", under=_REDUCE),
    Rule(rf"{_DTYPE}_(max|min)imum{_CPU}", under=_REDUCE),
    Rule(rf"{_DTYPE}_logical_or{_CPU}", "any", under=_REDUCE),
    Rule(rf"{_DTYPE}_logical_and{_CPU}", "all", under=_REDUCE),
    Rule(rf"{_DTYPE}_(matmul)\w*"),
    # A ufunc's loop. Those for dates also name their operands' types, as in DATETIME_Mm_M_add.
    Rule(
        rf"{_DTYPE}_(?:[Mmqd]{{2}}_[Mmqd]_)?(?![gs]etitem|copyswap|fill)([a-z][a-z0-9_]*?)"
        rf"(?:_indexed)?{_CPU}"
    ),
    Rule(_REDUCE, "reduction"),
    Rule("ufunc_generic_(?:fast|vector)?call", "ufunc call"),
    Rule("PyArray_(?:AssignRawScalar|FillWithScalar)", "fill"),
    Rule("PyArray_(?:AssignArray|NewCopy|CopyInto|CopyAsFlat)|array_copy(?:to)?", "copy"),
    Rule("array_(?:dealloc|empty|zeros)|PyArray_NewFromDescr(?:_int)?|PyDataMem_.*", "allocator"),
    Rule("(?:gentype|u?(?:byte|short|int|long)|c?(?:float|double))_[a-z_]+", "scalar arithmetic"),
    Rule("(?:array|arr)_([a-z_]+)"),
)

_SCIPY_RULES = (
    Rule("(?:pocketfft|ducc0)::.*|c2c|r2c|c2r", "FFT"),
    Rule(r"xsf::(?:cephes::)?(\w+)"),  # scipy.special
    Rule(r"(?!call_)(\w+)_thunk"),
    Rule(r"Py_(\w+)"),
    Rule(r"f2py_rout_\w+_([a-z0-9]+)"),
)

_NUMBA_RULES = (
    Rule(
        "NRT_(?:MemInfo_)?(?:[aA]lloc|[rR]ealloc|dealloc|Free|call_dtor|new|varsize).*", "allocator"
    ),
    Rule("NRT_(?:incref|decref|atomic_.*|MemInfo_(?:acquire|release))", "reference counts"),
    Rule("NRT_adapt_.*", "argument conversion"),
    Rule("(?:NRT|nrt)_.*", "allocator"),
    Rule("numba_(dict|list|set)_.*", r"typed \1"),
    Rule("numba_rnd_.*|(?:numba_)?get_.*_random_state", "random numbers"),
    Rule("Dispatcher_.*|call_cfunc|typeof_.*", "dispatcher"),
    Rule(r"numba_(\w+)"),
)

_INTERPRETER_RULES = (
    Rule("gc_collect.*|_?PyGC_Collect.*|_Py_RunGC", "garbage collection"),
    Rule("take_gil", "waiting for the GIL"),
    Rule("_?sre_.*", "regular expressions"),
    Rule("builtin_(sorted|sum|min|max|any|all|print|compile|round|divmod|pow)(?:_impl)?"),
    Rule("list_sort(?:_impl)?|PyList_Sort", "list.sort"),
    Rule("list_(index|count|remove|insert)(?:_impl)?", r"list.\1"),
    Rule("list_contains", "searching a list"),
    Rule("unicode_(join|split|replace|encode|translate)(?:_impl)?", r"str.\1"),
    Rule("_io_.*|_Py_(?:read|write)", "file input and output"),
    Rule("time_sleep", "time.sleep"),
    Rule("acquire_timed|lock_PyThread_acquire_lock|rlock_acquire", "waiting for a lock"),
    Rule("os_([a-z]+)(?:_impl)?", r"os.\1"),
    Rule("math_([a-z0-9]+)(?:_impl)?", r"math.\1"),
)

# glibc has variants of each function, such as __ieee754_pow_fma. The "fe" functions read the
# floating-point status, which is part of the caller's work.
_LIBM_VARIANT = r"(?:_(?:fma4?|avx2?|sse[\d_]+|finite|r))?"
_LIBM_RULES = (Rule(rf"_*(?:ieee754_|GI_+)?(?!fe[a-z]{{5}})([a-z][a-z0-9]*){_LIBM_VARIANT}"),)

#: The first library whose `path` is found wins, so those that wheels bundle come before packages.
LIBRARIES = (
    Library(
        "kprof", r"/kprof/_native/[^/]*$|/libkprof\.so", rules=(Rule(".*", "profiling overhead"),)
    ),
    Library(
        "libc", r"/(libc|libpthread|libdl|librt)[.-][^/]*$|/ld-[^/]*$|^linux-vdso", Role.RUNTIME
    ),
    Library("C++ runtime", r"/lib(stdc\+\+|c\+\+|c\+\+abi|gcc_s)[.-][^/]*$", Role.RUNTIME),
    Library("allocator", r"/lib(tbb|je|tc|mi)malloc[^/]*$", Role.RUNTIME),
    Library("ctypes", r"/(libffi|_ctypes|_cffi_backend)[.-][^/]*$", Role.RUNTIME),
    Library("libm", r"/libm(vec)?[.-][^/]*$", Role.MATH, _LIBM_RULES),
    Library("OpenMP", r"/lib(gomp|omp|iomp5)[.-][^/]*$", Role.POOL),
    Library("TBB", r"/libtbb[.-][^/]*$", Role.POOL),
    Library("numba", r"/numba/np/ufunc/(omppool|tbbpool|workqueue)\.[^/]*$", Role.POOL),
    Library(
        "OpenBLAS", r"openblas[^/]*(/lib[^/]*)?$", rules=_BLAS_RULES, idle="blas_thread_server"
    ),
    Library("MKL", r"/libmkl_[^/]*$", rules=_BLAS_RULES),
    Library("BLAS", r"/lib(c?blas|lapacke?|blis|flexiblas)[.-][^/]*$", rules=_BLAS_RULES),
    Library("Kokkos", r"/lib(trilinos_)?kokkos(core|containers)[^/]*$", Role.RUNTIME),
    Library("LLVM", r"/lib(llvmlite|LLVM)[^/]*$", rules=(Rule(".*", "compilation"),)),
    Library(
        "MPI",
        r"/lib(mpi|mpich|open-pal|open-rte)[.-][^/]*$|/mca_[^/]*$",
        rules=(Rule(r"P?(MPI_\w+)"),),
    ),
    Library("zlib", r"/libz[.-][^/]*$"),
    Library("OpenSSL", r"/lib(crypto|ssl)[.-][^/]*$"),
    Library("HDF5", r"/libhdf5[^/]*$"),
    Library(
        "Python",
        r"/(lib)?python(\d[\d.]*[a-z]?)?(\.so[\d.]*)?$",
        Role.INTERPRETER,
        _INTERPRETER_RULES,
    ),
    Library("Python", r"/lib-dynload/[^/]*$", rules=_INTERPRETER_RULES),
    Library("NumPy", r"/numpy/random/[^/]*$", rules=(Rule(".*", "random numbers"),)),
    Library("NumPy", r"/numpy/(_?core|fft|linalg)/[^/]*$", rules=_NUMPY_RULES),
    Library("numba", r"/numba/.*\.so$", rules=_NUMBA_RULES),
    Library("SciPy", r"/scipy/.*\.so$", rules=_SCIPY_RULES),
    Library("scikit-learn", r"/sklearn/.*\.so$"),
    Library("pandas", r"/pandas/_libs/"),
    Library("Arrow", r"/pyarrow/|/libarrow[^/]*$"),
)

#: Functions that only pass a call on or serve their caller, in whatever library they were compiled.
GLUE = (
    r"(?:Kokkos|std|__gnu_cxx|pybind11|nanobind|tbb|xsf::numpy|FunctionRef)::.*"
    r"|__Pyx_.*|__pyx_(?:Fused|tp_|memoryview).*|call_thunk|wrap_legacy_cpp_ufunc"
    r"|dispatcher_vectorcall|_start|__libc_start.*|start_thread|_*clone3?"
)

#: Kokkos's own work. Its templates are compiled into the user's program, so no path shows it.
KOKKOS_RULES = (
    Rule(
        "Kokkos::deep_copy|Kokkos::Impl::(?:ViewCopy|ViewFill|hostspace_parallel_deepcopy).*",
        "deep_copy",
    ),
    Rule("Kokkos::Impl::ViewValueFunctor::.*", "View initialization"),
    Rule(r"Kokkos::\w+Space::(?:impl_)?(?:de)?allocate", "allocator"),
    Rule("Kokkos::(initialize|finalize|fence|sort)"),
)
