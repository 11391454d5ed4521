"""Example programs, used as kprof's demos, end-to-end tests and overhead benchmarks.

They use only kprof's public API. They are not public API themselves, and the profiler does not
depend on them.
"""

from typing import NamedTuple


class Demo(NamedTuple):
    """What `kprof demo` needs to know about a demo without importing it."""

    summary: str
    needs: dict[str, str]  # its dependencies in the `workloads` extra: {module name: package name}


#: To run the demo NAME, call `main(space)` in the module `kprof.workloads.NAME.demo`.
DEMOS = {
    "shapes": Demo("operators that infer their outputs' shapes, with their bandwidth", {}),
    "is_inf": Demo("a tiled kernel on float16, float32 and bfloat16", {"ml_dtypes": "ml_dtypes"}),
    "pipeline": Demo("a prefetching image pipeline that starves its consumer", {"PIL": "pillow"}),
}
DEFAULT = "shapes"
#: The name of the class in `kprof` for each choice of `--space`.
SPACES = {"serial": "Serial", "threads": "Threads", "cuda": "Cuda"}
