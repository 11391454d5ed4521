"""Operators that make their own data: files, and random numbers."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from attrs import converters, validators

import kprof
from kprof.workloads.pipeline.batches import Batch
from kprof.workloads.pipeline.operators import (
    FLAG,
    TEXT,
    Operator,
    Stage,
    Step,
    dtype_name,
    whole,
)


def _path(path: str | os.PathLike[str]) -> str:
    return os.fsdecode(path)


@attrs.frozen
class FileReader(Operator):
    """Gives files' bytes and their labels, epoch after epoch.

    `file_list` has a path under `root` and a label on each line. With none, each folder in `root`
    is a class. `shuffle` gives each epoch an order of its own.
    """

    root: str = attrs.field(converter=_path)
    file_list: str | None = attrs.field(default=None, converter=converters.optional(_path))
    labels: str = attrs.field(default="labels", validator=TEXT)
    shuffle: bool = attrs.field(default=False, validator=FLAG)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.name, self.labels

    def prepare(self) -> list[tuple[str, int]]:
        files = _by_folder(Path(self.root)) if self.file_list is None else _listed(self.file_list)
        if not files:
            raise ValueError(
                f"{self.name!r} finds no files in {self.file_list or self.root}. Give a folder "
                "for each class, or a file_list"
            )
        return files

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        count, chosen = len(stage.prepared), []
        for number in range(step.first, step.first + step.size):
            epoch, place = divmod(number, count)
            index = _order(stage.seed, epoch, count)[place] if self.shuffle else place
            chosen.append(stage.prepared[index])
        paths = [Path(self.root, path) for path, _ in chosen]
        batch = stage.pools[self.name].take([(path.stat().st_size,) for path in paths], np.uint8)
        labels = stage.pools[self.labels].take([()] * step.size, np.int32)
        for path, sample in zip(paths, batch.samples, strict=True):
            with path.open("rb") as file, kprof.copying(self.name, "files", sample.nbytes):
                if file.readinto(sample.array) != sample.nbytes or file.read(1):
                    raise OSError(f"{path} changed while it was read")
        for (_, label), sample in zip(chosen, labels.samples, strict=True):
            sample[()] = label
        batch.origins = list(map(str, paths))
        return [batch, labels]


@functools.lru_cache(maxsize=4)
def _order(seed: tuple[int, ...], epoch: int, count: int) -> Any:
    return np.random.default_rng([*seed, epoch]).permutation(count)


def _by_folder(root: Path) -> list[tuple[str, int]]:
    def visible(folder: Path) -> list[Path]:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))

    return [
        (f"{folder.name}/{path.name}", label)
        for label, folder in enumerate(filter(Path.is_dir, visible(root)))
        for path in filter(Path.is_file, visible(folder))
    ]


def _listed(file_list: str) -> list[tuple[str, int]]:
    files = []
    for number, line in enumerate(Path(file_list).read_bytes().splitlines(), 1):
        if line.strip():
            try:
                path, label = line.strip().rsplit(maxsplit=1)
                files.append((os.fsdecode(path), int(np.array(int(label), np.int32))))
            except (ValueError, OverflowError):
                raise ValueError(
                    f"{file_list}, line {number}: expected a path, then a label of 32 bits"
                ) from None
    return files


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(shape)


@attrs.frozen
class Uniform(Operator):
    """Gives seeded random samples, from `low` up to but not including `high`."""

    shape: tuple[int, ...] = attrs.field(
        default=(), converter=_shape, validator=validators.deep_iterable(whole(0))
    )
    low: float = attrs.field(default=-1.0, converter=float)
    high: float = attrs.field(default=1.0, converter=float)
    dtype: str = attrs.field(default="float32", converter=dtype_name)

    def __attrs_post_init__(self) -> None:
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f"{self.name!r} gives float32 or float64, not {self.dtype}")
        most = float(np.finfo(self.dtype).max)
        if not (-most <= self.low < self.high <= most and math.isfinite(self.high - self.low)):
            raise ValueError(f"{self.name!r} needs a finite range, with low below high")

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        batch = stage.pools[self.name].take([self.shape] * step.size, self.dtype)
        assert batch.whole is not None
        values, number = batch.whole.array, batch.dtype.type
        random = np.random.default_rng([*stage.seed, step.first])
        values[:] = random.uniform(self.low, self.high, batch.size)
        # Rounding can reach `high`.
        np.minimum(values, np.nextafter(number(self.high), number(self.low)), out=values)
        return [batch]
