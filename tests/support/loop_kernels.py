"""Kernels whose hot loop is known to be vector or scalar code, on any x86-64 processor.

A comment on the loop's line says which, and for a scalar loop gives the reasons.

As a program, under `kprof run`, this runs each kernel for the seconds of CPU time that it is given.
LLVM then prints its vectoriser's remarks.
"""

import math
import re
import sys
import time
from pathlib import Path

import llvmlite.binding
import numpy as np
from numba import njit, prange, vectorize

N = 20_000
CALLS = {}  # the arguments of each kernel, by its name


def floats(*shape, dtype=np.float64):
    return np.linspace(0.5, 1.5, math.prod(shape), dtype=dtype).reshape(shape)


def integers(count):
    return np.arange(count) * 7 % count


def called_with(*arguments):
    def register(kernel):
        CALLS[kernel.__name__] = arguments
        return kernel

    return register


def expected_verdicts():
    """Return, by line, whether the loop there is vector code, and the reasons if it is not."""
    lines = enumerate(Path(__file__).read_text().splitlines(), 1)
    marks = ((number, re.search(r"  # (vector|scalar):?(.*)", text)) for number, text in lines)
    return {n: (m[1] == "vector", m[2].split()) for n, m in marks if m and "(" not in m[2]}


def kernel_at(line):
    """Return the name of the kernel that has a line."""
    text = "\n".join(Path(__file__).read_text().splitlines()[:line])
    return re.findall(r"^def (\w+)", text, re.MULTILINE)[-1]


@called_with(floats(N), floats(N))
@njit
def scale(a, out):
    for i in range(a.size):  # vector
        out[i] = 2 * a[i] + 1


@called_with(floats(N, dtype=np.float32), floats(N, dtype=np.float32))
@njit
def scale_float32(a, out):
    for i in range(a.size):  # vector
        out[i] = np.float32(3) * a[i] * a[i]


@called_with(*[floats(N)] * 2)
@njit
def scale_in_place(a, out):
    for i in range(a.size):  # scalar: overlap
        out[i] = 0.5 * a[i] + 1


@called_with(floats(N), floats(N))
@njit
def copy(a, out):
    for i in range(a.size):  # vector
        out[i] = a[i]


@called_with(floats(N))
@njit
def total(a):
    result = 0.0
    for i in range(a.size):  # scalar: sum
        result += a[i]
    return result


@called_with(floats(N), floats(N))
@njit(fastmath=True)
def dot_with_fastmath(a, b):
    result = 0.0
    for i in range(a.size):  # vector
        result += a[i] * b[i]
    return result


@called_with(floats(N, 3), floats(N))
@njit(fastmath=True)
def short_rows(a, out):
    for i in range(a.shape[0]):
        result = 0.0
        for j in range(a.shape[1]):  # scalar: short-loop
            result += a[i, j] * a[i, j]
        out[i] = result


@called_with(floats(N))
@njit
def numpy_sum(a):
    return np.sum(a)  # scalar: sum


@called_with(floats(N), floats(N))
@njit
def array_expression(a, b):
    return a * b + a / b  # vector


@called_with(floats(20, 500), floats(500), floats(20))
@njit
def matrix_times_vector(a, x, out):
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):  # scalar: sum sum-in-array
            out[i] += a[i, j] * x[j]


@called_with(floats(N), floats(N), floats(N))
@njit
def divide(a, b, out):
    for i in range(a.size):  # scalar: zero-check
        out[i] = a[i] / b[i]


@called_with(floats(N), floats(N), floats(N))
@njit(error_model="numpy")
def divide_unchecked(a, b, out):
    for i in range(a.size):  # vector
        out[i] = a[i] / b[i]


@njit
def inverse_distance(x):
    return 1 / math.sqrt(x * x + 0.01)


@called_with(floats(200), floats(200))
@njit
def potential(x, out):
    for i in range(x.size):
        result = 0.0
        for j in range(x.size):  # scalar: zero-check sum
            result += inverse_distance(x[i] - x[j])
        out[i] = result


@called_with(floats(N), floats(N))
@njit
def smooth(a, out):
    level = 0.0
    for i in range(a.size):  # scalar: recurrence
        level = 0.9 * level + 0.1 * a[i]
        out[i] = level


@called_with(floats(N), floats(N))
@njit
def cumulative_sum(a, out):
    for i in range(1, a.size):  # scalar: recurrence
        out[i] = out[i - 1] + a[i]


@called_with(floats(N))
@njit
def compensated_sum(a):
    result = error = 0.0
    for i in range(a.size):  # scalar: recurrence
        term = a[i] - error
        rounded = result + term
        error = (rounded - result) - term
        result = rounded
    return result


@called_with(N)
@njit
def random_bits(count):
    state = 1
    for _ in range(count):  # scalar: recurrence
        state = (state ^ (state >> 7)) * 6364136223846793005 + 1
    return state


@called_with(floats(N))
@njit
def largest(a):
    result = a[0]
    for i in range(a.size):  # scalar: min-max
        result = max(result, a[i])
    return result


@called_with(floats(N))
@njit
def first_large(a):
    i = 0
    while i < a.size and a[i] < 2:  # scalar: early-exit
        i += 1
    return i


@called_with(integers(N), floats(N))
@njit
def histogram(bins, counts):
    for i in range(bins.size):  # scalar: indirect-index
        counts[bins[i]] += 1


@called_with(floats(N), integers(N), floats(N))
@njit
def gather(a, indices, out):
    for i in range(indices.size):  # scalar: indirect-index
        out[i] = a[indices[i]]


@called_with(floats(N), floats(N))
@njit
def exponential(a, out):
    for i in range(a.size):  # scalar: call
        out[i] = math.exp(a[i])


@called_with(integers(N), integers(N))
@njit
def mix_integers(a, out):
    for i in range(a.size):  # vector
        out[i] = (a[i] ^ (a[i] << 3)) + 5


@called_with(integers(N))
@njit
def integer_total(a):
    result = 0
    for i in range(a.size):  # vector
        result += a[i]
    return result


@called_with(integers(N) + 1, integers(N))
@njit(error_model="numpy")
def remainders(a, out):
    for i in range(a.size):  # scalar: integer-division
        out[i] = 10**12 % a[i]


@called_with(floats(10, 1000), floats(10, 1000))
@njit
def stencil(u, out):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):  # vector
            out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]


@called_with(floats(400, 50))
@njit
def down_columns(a):
    for j in range(a.shape[1]):
        for i in range(a.shape[0]):  # scalar: stride
            a[i, j] = 0.5 * a[i, j] + 1


@called_with(floats(50, 2000), floats(50, 2000))
@njit(parallel=True)
def parallel_rows(a, out):
    for i in prange(a.shape[0]):
        for j in range(a.shape[1]):  # vector
            out[i, j] = 1 / a[i, j]


@called_with(floats(100_000))
@njit(parallel=True)
def parallel_total(a):
    result = 0.0
    for i in prange(a.size):  # scalar: sum
        result += math.sqrt(a[i])
    return result


@called_with(floats(N))
@vectorize
def reciprocal(x):
    return 1 / (x + 1)  # vector


def main(seconds, *names):
    for option in ("-pass-remarks", "-pass-remarks-analysis"):
        llvmlite.binding.set_option("kprof", f"{option}=loop-vectorize")
    for name in names or CALLS:
        kernel, arguments = globals()[name], CALLS[name]
        kernel(*arguments)
        end = time.process_time() + float(seconds)
        while time.process_time() < end:
            for _ in range(10):
                kernel(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
