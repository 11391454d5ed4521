"""The operators that have no input: `FileReader` and `Uniform`."""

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
    IS_BOOL,
    IS_STR,
    Operator,
    Stage,
    Step,
    dtype_name,
    int_at_least,
)


def _path(path: str | os.PathLike[str]) -> str:
    return os.fsdecode(path)


@attrs.frozen
class FileReader(Operator):
    """Outputs the bytes of files, and their integer labels, repeating them in endless epochs.

    Each line of `file_list` has a path relative to `root`, and then a label. Without a list, each
    folder in `root` is one class, numbered in sorted order. `labels` is the name of the second
    output. With `shuffle`, each epoch has a different order.
    """

    root: str = attrs.field(converter=_path)
    file_list: str | None = attrs.field(default=None, converter=converters.optional(_path))
    labels: str = attrs.field(default="labels", validator=IS_STR)
    shuffle: bool = attrs.field(default=False, validator=IS_BOOL)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.name, self.labels

    def prepare(self) -> list[tuple[str, int]]:
        files = (
            _files_by_folder(Path(self.root))
            if self.file_list is None
            else _files_in_list(self.file_list)
        )
        if not files:
            raise ValueError(
                f"{self.name!r} finds no files in {self.file_list or self.root}. Give a folder "
                "for each class, or a file_list"
            )
        return files

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        count = len(stage.prepared)
        chosen = []
        for number in range(step.first_sample, step.first_sample + step.size):
            epoch, position = divmod(number, count)
            index = (
                _shuffled_order(stage.seed, epoch, count)[position] if self.shuffle else position
            )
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
def _shuffled_order(seed: tuple[int, ...], epoch: int, count: int) -> Any:
    return np.random.default_rng([*seed, epoch]).permutation(count)


def _files_by_folder(root: Path) -> list[tuple[str, int]]:
    """Return (relative path, label) for each file in the folders of `root`. Skip hidden ones."""

    def visible_entries(folder: Path) -> list[Path]:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))

    return [
        (f"{folder.name}/{path.name}", label)
        for label, folder in enumerate(filter(Path.is_dir, visible_entries(root)))
        for path in filter(Path.is_file, visible_entries(folder))
    ]


def _files_in_list(file_list: str) -> list[tuple[str, int]]:
    """Return (relative path, label) for each line of a file list."""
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
    """Outputs uniformly random samples of `shape`, from `low` up to but not including `high`."""

    shape: tuple[int, ...] = attrs.field(
        default=(), converter=_shape, validator=validators.deep_iterable(int_at_least(0))
    )
    low: float = attrs.field(default=-1.0, converter=float)
    high: float = attrs.field(default=1.0, converter=float)
    dtype: str = attrs.field(default="float32", converter=dtype_name)

    def __attrs_post_init__(self) -> None:
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f"{self.name!r} gives float32 or float64, not {self.dtype}")
        largest = float(np.finfo(self.dtype).max)
        if not (
            -largest <= self.low < self.high <= largest and math.isfinite(self.high - self.low)
        ):
            raise ValueError(f"{self.name!r} needs a finite range, with low below high")

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        batch = stage.pools[self.name].take([self.shape] * step.size, self.dtype)
        assert batch.whole is not None
        values = batch.whole.array
        scalar = batch.dtype.type
        random = np.random.default_rng([*stage.seed, step.first_sample])
        values[:] = random.uniform(self.low, self.high, batch.size)
        # Rounding to the dtype can give `high` itself, so clamp to the value just below it.
        np.minimum(values, np.nextafter(scalar(self.high), scalar(self.low)), out=values)
        return [batch]
