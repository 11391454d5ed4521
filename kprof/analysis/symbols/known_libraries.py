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


class Where(enum.Enum):
    """Which of a library's frames a rule applies to."""

    OUTERMOST = enum.auto()  # the outermost one that matches
    INNERMOST = enum.auto()  # the innermost one that matches
    RUNNING = enum.auto()  # the innermost of all, if it matches
    #: The innermost one whose mangled symbol matches. That still has the template arguments.
    SYMBOL = enum.auto()


class Rule(NamedTuple):
    """Names a stack that has a certain function. Patterns must match a whole qualified name."""

    function: str  # a regular expression
    name: str = r"\1"  # may refer to the groups of `function`
    under: str = ""  # if given, a pattern that one of the function's callers must match
    where: Where = Where.OUTERMOST


class Library(NamedTuple):
    """A library, or all the extension modules of a package."""

    name: str  # as a user knows it
    path: str  # a regular expression to search for in the path of a file
    role: Role = Role.ENTRY_POINT
    rules: tuple[Rule, ...] = ()  # the first that matches wins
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

# Each of PyTorch's operators is entered through a function such as at::_ops::add__Tensor::call,
# whose name has the operator, an underscore if it works in place, and the overload.
_OVERLOAD = "__.*|_[A-Z].*|_(?:dim|dtype|float|int|out|self)(?:_.*)?|_"
_OPERATOR = f"at::_ops::_*(?:{{}})(?:{_OVERLOAD})?::(?:call|redispatch)"
# These compute no elements, so all their time is the fixed cost of a call.
_VIEW_OPERATORS = (
    "alias|as_strided|detach|empty(?:_like|_strided|_memory_format)?|expand|narrow|permute|select"
    "|resolve_(?:conj|neg)|slice|t|transpose|unbind|(?:un)?squeeze|(?:unsafe_)?(?:chunk|split|view)"
)
_TORCH_BOOKKEEPING = (
    r"c10::(?!function_ref|BFloat16|Half|complex|Parallel).*|torch::(?!nn).*|THP.*"
    r"|at::(?:_ops|meta|impl|structured_\w+|ThreadLocalState|RecordFunction)::.*"
    r"|at::\w*(?:Callback|Hooks)\w*::.*"
    r"|at::(?:TensorIterator\w*::(?!\w*for_each)|TensorBase::|detail::empty|wrapper_|infer_size).*"
)
_BLAS_PRODUCT = r"(?i:(?:mkl_blas_(?:[a-z0-9]+_)?x?|cblas_)?{}gem[mv].*)"
_VECTOR_MATH = ("cos", "erf", "exp", "sin", "sqrt", "tan", "tanh")
_TORCH_RULES = (
    Rule("c10::(?:alloc|free)_cpu", "allocator"),
    Rule(_TORCH_BOOKKEEPING, "autograd overhead", "torch::autograd::Engine::.*", Where.RUNNING),
    Rule(_TORCH_BOOKKEEPING, "operator overhead", where=Where.RUNNING),
    Rule(_OPERATOR.format(_VIEW_OPERATORS), "operator overhead"),
    # These are made of matrix products, which would hide them.
    Rule(_OPERATOR.format("(convolution(?:_backward)?)")),
    Rule(r"at::native::.*::cpu_flash_attention.*|.*scaled_dot_product_flash.*", "attention"),
    # A worker's stack has no operator, so only the routine gives all threads the same name.
    Rule(_BLAS_PRODUCT.format("d"), "float64 matmul"),
    Rule(_BLAS_PRODUCT.format("[scz]"), "matmul"),
    Rule(_OPERATOR.format("(?:native_)?([a-z][a-z0-9_]*?)"), where=Where.INNERMOST),
    Rule(r".*?2at6native.*?\d(?:cpu_)?(?!cpu_)([a-z][a-z_]*?)_kernel.*", where=Where.SYMBOL),
    # The stack cannot be unwound beyond one of MKL's math functions.
    *(Rule(f"mkl_vml_kernel_[sd]{name.title()}_.*", name) for name in _VECTOR_MATH),
    Rule("mkl_vml_kernel_[sd]Ln_.*", "log"),
    Rule("dnnl::.*conv.*", "convolution"),
    Rule(r"at::native::(?:[A-Z]\w*::)?(?:cpu_)?([a-z]\w*)(?:::.*)?", where=Where.INNERMOST),
    Rule(r"(?:dnnl|mkl)(?:::|_).*", "oneDNN or MKL"),
    Rule(".*", "other operators"),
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
    Library("torch", r"/torch/(lib/lib(torch|c10)|_C\.)[^/]*$", rules=_TORCH_RULES),
    Library("Arrow", r"/pyarrow/|/libarrow[^/]*$"),
)

#: Functions that only pass a call on or serve their caller, in whatever library they were compiled.
GLUE = (
    r"(?:Kokkos|std|__gnu_cxx|pybind11|nanobind|tbb|xsf::numpy|FunctionRef)::.*"
    r"|__Pyx_.*|__pyx_(?:Fused|tp_|memoryview).*|call_thunk|wrap_legacy_cpp_ufunc"
    r"|__tls_init|dispatcher_vectorcall|_start|__libc_start.*|start_thread|_*clone3?"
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
