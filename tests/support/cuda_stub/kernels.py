"""Runs a kernel of numba.cuda or numba-cuda-mlir on the CPU, from its NVVM IR.

That is what they give NVIDIA's compiler: LLVM IR with address spaces and some intrinsics. Here the
address spaces are removed, the intrinsics become functions of grid.c, and libdevice's functions
become the C library's.
"""

import ctypes
import inspect
import itertools
import re
from ctypes import c_int, c_size_t, c_uint, c_void_p
from functools import cache, cached_property, partial
from pathlib import Path

import llvmlite.binding as llvm

from support.cuda_stub import library
from support.cuda_stub.memory import POISON

_REWRITES = [
    (r'^(target |!nvvm|@"?llvm\.used\b).*$', ""),
    (r"^(!\d+) = !\{ ?void .*$", r"\1 = !{}"),  # this and the next mark a function as a kernel
    (r"\bptx_kernel ", ""),
    (r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.([xyz])", r"stub_\1_\2"),
    (r'asm "mov\.u32 \$0, %(\w+)\.([xyz]);", "=r"', r"@stub_\1_\2"),
    (r"llvm\.nvvm\.atomic\.load\.add\.(f\d+)\.p\df\d+", r"stub_atomic_add_\1"),
    (r'^declare [^@\n]*@"?(stub_|llvm\.nvvm\.barrier0"?\().*$', ""),  # _DECLARATIONS has them
    (r"= private addrspace\(3\)", "= addrspace(3)"),  # so that its address can be looked up
    (r" addrspace\(\d\)", ""),
    (r"\baddrspacecast\b", "bitcast"),
]
_DECLARATIONS = [
    "declare void @stub_barrier(i32)",
    "declare float @stub_atomic_add_f32(ptr, float)",
    "declare double @stub_atomic_add_f64(ptr, double)",
    *(
        f"declare i32 @stub_{register}_{axis}()"
        for register in ("tid", "ntid", "ctaid", "nctaid")
        for axis in "xyz"
    ),
]
_BARRIER = re.compile(r'(@"?llvm\.nvvm\.barrier0"?|asm sideeffect "bar\.sync 0;", "")\(\)')
_SHARED_ARRAY = re.compile(r'^@"?([^" ]+)"? = (?:private )?addrspace\(3\) global', re.MULTILINE)
_HEAP_FUNCTIONS = ("malloc", "free")  # numba-cuda-mlir's array reductions use the device's heap
# libdevice's functions whose names are not the C library's.
_HOST_NAMES = {
    "isfinited": "finite",
    "isinfd": "isinf",
    "isnand": "isnan",
    "powi": "__powidf2",
    "powif": "__powisf2",
    "signbitd": "__signbit",
    "signbitf": "__signbitf",
}


class CannotRun(Exception):
    """A kernel uses something that the stub lacks."""


class _Launch(ctypes.Structure):
    """`launch_t` in grid.c."""

    _fields_ = (
        ("entry", c_void_p),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("shape", c_uint * 6),
        ("has_barriers", c_int),
        ("poison", c_int),
        ("seed", c_uint),
        ("shared_count", c_uint),
        ("shared", ctypes.POINTER(c_void_p)),
        ("shared_bytes", ctypes.POINTER(c_size_t)),
    )


class Kernel:
    """A kernel that the program has loaded. It is compiled for the CPU when it first has to run."""

    def __init__(self, name):
        self.name = name
        self._get_ir = _ir_source(name)

    def bind(self, shape, parameters):
        """Copy a launch's parameters, as the driver does, and return a function that runs it.

        That function takes a seed for the threads' order, and returns the number of blocks whose
        threads did not all reach the same barriers.
        """
        code = self._code
        pointers = (c_void_p * len(code.parameter_bytes)).from_address(parameters)
        values = [
            ctypes.create_string_buffer(ctypes.string_at(pointer, size), size)
            for pointer, size in zip(pointers, code.parameter_bytes, strict=True)
        ]

        def run(seed):
            launch = _Launch(
                code.entry,
                _array(c_void_p, [ctypes.addressof(value) for value in values]),
                _array(c_uint, shape),
                code.has_barriers,
                POISON,
                seed,
                len(code.shared),
                _array(c_void_p, code.shared),
                _array(c_size_t, code.shared_bytes),
            )
            return _grid().stub_run_grid(ctypes.byref(launch))

        return run

    @cached_property
    def _code(self):
        if self._get_ir is None:
            raise CannotRun("neither numba.cuda nor numba-cuda-mlir loaded it")
        return _HostCode(self.name, self._get_ir())


class _HostCode:
    """A kernel's machine code for the CPU, and what grid.c needs to know to run it."""

    def __init__(self, name, texts):
        barrier_numbers = itertools.count()
        module, *others = [_parse(text, barrier_numbers) for text in texts]
        for other in others:
            module.link_in(other)
        _resolve_declarations(module)
        types = [argument.type for argument in module.get_function(name).arguments]
        module.link_in(llvm.parse_assembly(_entry_point(name, types)))

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=1)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        size_of = machine.target_data.get_abi_size
        shared = [array for text in texts for array in _SHARED_ARRAY.findall(text)]
        self.parameter_bytes = [size_of(each) for each in types]
        self.shared_bytes = [
            size_of(module.get_global_variable(array).global_value_type) for array in shared
        ]
        self.has_barriers = next(barrier_numbers) > 0
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.shared = [self._engine.get_global_value_address(array) for array in shared]
        self.entry = self._engine.get_function_address("stub_entry")


def _ir_source(name):
    """Return a function that gives the IR modules of the kernel that this thread is loading.

    The driver is given only a GPU's machine code. Finding the IR through the callers' frames leaves
    the libraries unpatched, so kprof's hooks meet the same code as on a real device.
    """
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if frame.f_code.co_qualname == "CUDACodeLibrary.get_cufunc":
            return partial(_numba_ir, frame.f_locals["self"].llvm_strs)
        if frame.f_code.co_qualname == "_ArgMarshaller._launch":
            return partial(_mlir_ir, frame.f_locals["self"]._dispatcher, name)
    return None


def _numba_ir(texts):
    from numba.cuda.cudadrv.nvvm import llvm_replace  # it defines numba's own atomics

    return [llvm_replace(text) for text in texts]


def _mlir_ir(dispatcher, name):
    return [next(text for text in dispatcher.inspect_llvm().values() if f"{name}(" in text)]


def _parse(text, barrier_numbers):
    """Return a module of NVVM IR as one for the CPU, with a number for each of its barriers."""
    if "external addrspace(3)" in text:
        raise CannotRun("it uses dynamic shared memory")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    text = _BARRIER.sub(lambda _: f"@stub_barrier(i32 {next(barrier_numbers)})", text)
    if assembly := re.search(r'\bcall\b[^@\n]* asm [^"\n]*("[^"]*")', text):
        raise CannotRun(f"it has the inline PTX {assembly[1]}")
    return llvm.parse_assembly("\n".join([text, *_DECLARATIONS]))


def _resolve_declarations(module):
    """Give LLVM the address of each outside function. It would abort on one that is missing."""
    libraries = (_grid(), ctypes.CDLL("libm.so.6"), ctypes.CDLL("libgcc_s.so.1"))
    for name in [function.name for function in module.functions if function.is_declaration]:
        if name.startswith("llvm.") and not name.startswith("llvm.nvvm."):
            continue
        host_name = name.removeprefix("__nv_")
        host_name = _HOST_NAMES.get(host_name, host_name)
        found = next((each[host_name] for each in libraries if hasattr(each, host_name)), None)
        if found is None or not (name.startswith(("__nv_", "stub_")) or name in _HEAP_FUNCTIONS):
            raise CannotRun(f"it calls {name}")
        llvm.add_symbol(name, ctypes.cast(found, c_void_p).value)


def _entry_point(name, types):
    """Return the IR of `stub_entry`, which calls a kernel with an array of parameter addresses."""
    loads = "".join(
        f"%slot{i} = getelementptr ptr, ptr %parameters, i64 {i}\n"
        f"%address{i} = load ptr, ptr %slot{i}\n"
        f"%value{i} = load {kind}, ptr %address{i}, align 1\n"
        for i, kind in enumerate(types)
    )
    arguments = ", ".join(f"{kind} %value{i}" for i, kind in enumerate(types))
    return f"""
        declare void @"{name}"({", ".join(map(str, types))})
        define void @stub_entry(ptr %parameters) {{
            {loads}
            call void @"{name}"({arguments})
            ret void
        }}
    """


def _array(kind, items):
    return (kind * len(items))(*items)


@cache
def _grid():
    source = Path(__file__).with_name("grid.c").read_text()
    return ctypes.CDLL(library.build(source, "libgrid.so", "-O2"))
