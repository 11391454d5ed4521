"""A tiled kernel that finds infinities, as mixed-precision training does to detect overflow."""

from kprof.workloads.is_inf.kernels import any_inf, is_inf
from kprof.workloads.is_inf.tiling import Key, Tiling, tile

__all__ = ["Key", "Tiling", "any_inf", "is_inf", "tile"]
