"""What a kernel's begin and end cost through the Kokkos interface, against a compiled region."""

import ctypes
import random
import time

import numba
import numpy as np

import kprof
from benchmarks.compiled import bare, with_regions
from benchmarks.harness import Result, medians
from kprof.core import kokkos

ITERATIONS = 500_000
ROUNDS = 21
OPENMP = 0x01000001
TEMPLATE = (
    "N9Pennylane15LightningKokkos8Functors15applyNC1FunctorId{:04}" + "N6Kokkos4ViewIPdJEE" * 5
)
LABELS = [f"update_halo_{n}" for n in range(64)]
TEMPLATES = [TEMPLATE.format(n) for n in range(64)]
NAMES = {
    "one labelled kernel": LABELS[:1],
    "a loop of 64 labelled kernels": LABELS,
    f"a loop of 64 names of {len(TEMPLATES[0])} characters": TEMPLATES,
    # The worst case, with no goal: the prediction of the next name always fails.
    "the labelled kernels in random order": random.Random(0).choices(LABELS, k=1 << 14),
    "the long names in random order": random.Random(0).choices(TEMPLATES, k=1 << 14),
}


@numba.njit
def with_kernels(n, x, begin, end, names, event_id):
    """Kokkos too calls its tool through pointers. The count of names is a power of two."""
    for i in range(n):
        begin(names[i & (len(names) - 1)], OPENMP, event_id.ctypes.data)
        x[0] = x[0] * 0.5 + 1
        end(event_id[0])


def cost(loop, *args, spans=ITERATIONS):
    def measure():
        with kprof.record(auto=False) as recording:
            start = time.thread_time_ns()
            loop(ITERATIONS, x, *args)
            elapsed = time.thread_time_ns() - start
        assert sum(row["calls"] for row in recording.summary().to_dict()["rows"]) == spans
        return elapsed / ITERATIONS

    x = np.zeros(2)
    loop(1, x, *args)
    return measure


def run():
    if not kokkos.library():
        return
    library = ctypes.CDLL(kokkos.library())
    word = ctypes.c_uint64
    begin = ctypes.CFUNCTYPE(None, word, ctypes.c_uint32, word)(
        ("kokkosp_begin_parallel_for", library)
    )
    end = ctypes.CFUNCTYPE(None, word)(("kokkosp_end_parallel_for", library))
    texts = {name: ctypes.create_string_buffer(name.encode()) for name in LABELS + TEMPLATES}
    contenders = {"bare": cost(bare, spans=0), "region": cost(with_regions)}
    for case, order in NAMES.items():
        names = np.array([ctypes.addressof(texts[name]) for name in order], np.uint64)
        contenders[case] = cost(with_kernels, begin, end, names, np.zeros(1, np.uint64))
    ns = medians(contenders, ROUNDS)
    region = ns["region"] - ns["bare"]
    for case in NAMES:
        kernel = ns[case] - ns["bare"]
        yield Result(
            f"Kokkos begin and end, {case}",
            f"{kernel:.0f} ns",
            f"a region in @njit: {region:.0f} ns",
            f"{kernel / region:.0%}",
            *(() if "random" in case else ("150%", kernel <= 1.5 * region)),
        )
