"""What kprof's line tables say about a compiled function, for both their writer and their reader.

Each function's DWARF linkage name is one of these prefixes, followed by a serial number.

If the function calls mathematical functions such as `exp`, a space and a JSON object follow. For
each of those it lists the function's calls, and each call is a list of frames, innermost first:
`[name, prefix, file, first line, line]`. This is needed because numba puts a loop of one iteration
around a scalar `np.exp(x)`, and LLVM drops the line of any call that it moves out of a loop.
"""

#: A function of the program, or of a library other than numba.
USER_PREFIX = "kprof.user."
#: One of numba's implementations or wrappers, or a kernel that kprof generated.
NUMBA_PREFIX = "kprof.numba."
#: A parallel loop's body or an array expression, which numba moved out of a user's function. It
#: has the name of that function.
OUTLINED_PREFIX = "kprof.outlined."

#: How the names start that numba gives to the functions that it generates.
PARALLEL_LOOP_NAME = "__numba_parfor_gufunc_"
ARRAY_EXPRESSION_NAME = "__numba_array_expr_"
STENCIL_NAME = "__numba_stencil_"

#: This may follow an object file that has line tables. After it come a JSON object with the
#: target's `cpu` and `features` and a `size`, a zero byte, and that many bytes of LLVM bitcode.
BITCODE_MARKER = b"\0kprof.bitcode\0"
#: Larger bitcode is not kept, since LLVM would take seconds to optimise it again.
MAX_BITCODE_BYTES = 512 << 10
#: This may follow an object file that has no line tables, with a JSON object that gives the
#: `[file, first line]` of its functions by their symbols.
LOCATIONS_MARKER = b"\0kprof.locations\0"
#: This may come last after an object file, with the name of the function that its code came from.
ORIGIN_MARKER = b"\0kprof.origin\0"

#: The name of the compilation span in which numba starts its compiler, once in each process.
NUMBA_STARTUP = "numba start-up"


def compilation_title(name: str) -> str:
    """Return what a compilation's span is called beside others, since `name` is its function's."""
    return name if name == NUMBA_STARTUP else f"compiling {name}"
