"""The blocks that are alive, kept so that a batch pays for the ones it touches and not for all."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kprof.tracefile.batch import Column


class Blocks(NamedTuple):
    address: Column
    size: Column
    label: Column  # its latest name
    site: Column  # the label it was allocated with << 32 | the node of the span round that
    serial: Column  # the place of its allocation among the records
    time_ns: Column

    def where(self, chosen: Column) -> "Blocks":
        return Blocks(*(column[chosen] for column in self))


_NONE = Blocks(*np.zeros((len(Blocks._fields), 0), np.int64))


def joined(parts: Iterable[Blocks]) -> Blocks:
    return Blocks(*map(np.concatenate, zip(_NONE, *parts, strict=True)))


class Alive:
    """Runs that are sorted by address, each under half as long as the one before."""

    def __init__(self) -> None:
        self._runs: list[tuple[Blocks, Column]] = []  # each with which of its blocks remain

    def take(self, addresses: Column) -> Blocks:
        """Remove and return the blocks at these addresses, which are distinct and sorted."""
        taken = []
        for run, remains in self._runs:
            places = run.address.searchsorted(addresses).clip(max=len(remains) - 1)
            places = places[(run.address[places] == addresses) & remains[places]]
            remains[places] = False
            taken.append(run.where(places))
        return joined(taken)

    def put(self, blocks: Blocks) -> None:
        while self._runs and len(self._runs[-1][1]) <= 2 * len(blocks.size):
            run, remains = self._runs.pop()
            blocks = joined([run.where(remains), blocks])
        if count := len(blocks.size):
            order = np.argsort(blocks.address, kind="stable")
            self._runs.append((blocks.where(order), np.ones(count, bool)))

    def all(self) -> Blocks:
        return joined(run.where(remains) for run, remains in self._runs)
