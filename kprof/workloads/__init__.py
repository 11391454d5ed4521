"""Real programs on kprof's public names: its demos, end-to-end tests and overhead benchmarks.

They are not public API, and nothing in the profiler depends on them.
"""

from typing import NamedTuple


class Demo(NamedTuple):
    summary: str
    needs: dict[str, str]  # of the `workloads` extra: a package's name by its module's


#: Each is `main(space)` in the module `kprof.workloads.NAME.demo`.
DEMOS = {
    "shapes": Demo("operators that infer their outputs' shapes, with their bandwidth", {}),
    "is_inf": Demo("a tiled kernel on float16, float32 and bfloat16", {"ml_dtypes": "ml_dtypes"}),
    "pipeline": Demo("a prefetching image pipeline that starves its consumer", {"PIL": "pillow"}),
}
DEFAULT = "shapes"
SPACES = {"serial": "Serial", "threads": "Threads", "cuda": "Cuda"}
