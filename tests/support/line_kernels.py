"""numba kernels of every kind, for the tests of lines in compiled code.

Each function in KERNELS defines a kernel, runs it and returns its result. A comment such as
`# line: name` marks a line that the tests look for.
"""

import contextlib
import math
import warnings

import numba
import numpy as np
from numba import njit, prange
from numba.experimental import jitclass

import kprof

KERNELS = {}


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def line_of(mark):
    """Return the number of the line that ends with `# line: MARK`."""
    with open(__file__, encoding="utf-8") as file:
        (number,) = (n for n, text in enumerate(file, 1) if text.endswith(f"# line: {mark}\n"))
    return number


@kernel
def calls():
    @njit
    def inlined_by_llvm(x):
        return math.sin(x)  # line: llvm callee

    @njit(inline="always")
    def innermost(x):
        return math.exp(x)  # line: innermost

    @njit(inline="always")
    def inlined_by_numba(x):
        return innermost(x) + 1  # line: numba callee

    @njit  # line: caller decorator
    def caller(n):
        total = 0.0
        for i in range(n):
            total += inlined_by_llvm(i)  # line: llvm call
            total += inlined_by_numba(-i)  # line: first numba call
            total += inlined_by_numba(-total)  # line: second numba call
            total += total**0.3  # line: power
        return total

    return caller(5)


@kernel
def scalar_ufuncs():
    @njit(inline="always")
    def damped(x):
        return np.log(x)  # line: scalar callee

    @njit
    def mix(a):
        total = 0.0
        for x in a:
            y = x * 3
            first = np.sin(y)  # line: scalar sin
            second = np.exp(-x * y)  # line: first scalar exp
            third = np.exp(first * second)  # line: second scalar exp
            fourth = np.sinh(x)  # line: scalar sinh
            fifth = damped(x)  # line: scalar call
            total += third * fourth * fifth
        return total

    return mix(np.ones(3))


@kernel
def ufunc():
    @numba.vectorize(["f8(f8)"])
    def wave(x):
        return math.cos(x)  # line: ufunc

    return wave(np.arange(4.0))


@kernel
def parallel_loop():
    @njit(inline="always")
    def term(x):
        return math.tanh(x)  # line: parallel callee

    @njit(parallel=True)
    def total(a):
        result = 0.0
        for i in prange(a.size):  # line: prange
            first = math.tan(a[i])  # line: parallel body
            second = term(a[i])  # line: parallel call
            result += first + second
        return result

    return total(np.zeros(8))


@kernel
def array_expression():
    @njit
    def combine(a):
        b = a + 1
        return np.sinh(b) * a + 2  # line: array expression

    return combine(np.arange(4.0))


@kernel
def parallel_array_expression():
    @njit(parallel=True)
    def combine(a):
        b = np.cosh(a) * a  # line: parallel array expression
        return b, np.sum(a)  # line: parallel sum

    return combine(np.zeros(4))


@kernel
def generalized_ufunc():
    @numba.guvectorize(["(f8[:], f8[:])"], "(n)->(n)", target="parallel")
    def rows(a, out):
        for i in range(a.size):
            out[i] = math.atan(a[i])  # line: gufunc

    return rows(np.ones((2, 3)))


@kernel
def stencil():
    @numba.stencil
    def smooth(a):
        return math.log1p(a[-1] + a[1])  # line: stencil

    @njit
    def apply(a):
        return smooth(a)  # line: stencil call

    return apply(np.arange(5.0))


@kernel
def parallel_stencil():
    @numba.stencil
    def smooth(a):
        return math.expm1(a[-1] + a[1])  # line: parallel stencil

    @njit(parallel=True)
    def apply(a):
        return smooth(a)  # line: parallel stencil call

    return apply(np.arange(5.0))


@kernel
def generator():
    @njit
    def logarithms(n):
        for i in range(1, n):
            yield math.log(i)  # line: generator

    return list(logarithms(4))


@jitclass([("value", numba.float64)])
class Grid:
    def __init__(self, value):
        self.value = value

    def step(self):
        return math.asin(self.value)  # line: method


@kernel
def compiled_class():
    return Grid(0.5).step()


@kernel
def c_callback():
    @numba.cfunc("f8(f8)")
    def callback(x):
        return math.acos(x)  # line: cfunc

    return callback.ctypes(0.5)


@kernel
def inner_function():
    @njit
    def outer(x):
        def inner(y):
            return math.log10(y)  # line: inner function

        return inner(x)  # line: inner call

    return outer(2.0)


@kernel
def pattern():
    a = np.ones(4)

    def body(i):
        a[i] = math.erf(a[i])  # line: pattern body

    kprof.parallel_for("pattern", 4, body)
    return a


@kernel
def debug():
    @njit(debug=True)
    def checked(a):
        b = a * 2 + a
        return math.log2(b[0])  # line: debug

    @njit
    def unchecked(a):
        return checked(a)

    with warnings.catch_warnings(action="ignore"):  # numba finds no source for the expression
        return unchecked(np.ones(2))


@kernel
def containers():
    @njit
    def count(n):
        counts = {"0": 0}
        for key in [i % 3 for i in range(n)]:
            counts[str(key)] = counts.get(str(key), 0) + 1
        return sorted(counts.values(), key=lambda value: -value)

    return count(7)


@kernel
def recursion_and_exceptions():
    @njit
    def factorial(n):
        if n < 0:
            raise ValueError("negative", n)
        return 1 if n == 0 else n * factorial(n - 1)

    @njit
    def guarded(n):
        try:
            return factorial(n)
        except Exception:
            return -1

    with contextlib.suppress(ValueError):
        factorial(-1)
    return guarded(4), guarded(-1)


@kernel
def linear_algebra():
    @njit(fastmath=True)
    def product(a):
        return (a @ a).sum()

    return product(np.eye(3))


@kernel
def object_mode():
    @numba.jit(forceobj=True)
    def lifted(n):
        total = len(repr(n))
        for i in range(n):
            total += i
        return total

    return lifted(4)
