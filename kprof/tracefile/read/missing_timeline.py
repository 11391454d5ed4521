"""Which part of a run's timeline has been folded into totals, and how to say so."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kprof.common import units
from kprof.tracefile.read.run import Process, Run

if TYPE_CHECKING:  # the reports that need no NumPy import this module too
    from kprof.tracefile.read.folded import Folding


class MissingTimeline(NamedTuple):
    """What a run lacks of its timeline. Nothing is lost from its totals."""

    totals_only: bool  # no process has a timeline
    # The timeline is whole after this time from the run's start. None if a process has no timeline.
    until_ns: int | None

    @property
    def message(self) -> str:
        """Say what is missing and why, in a sentence without its full stop."""
        if self.until_ns is not None:
            return (
                f"The timeline is whole only after {units.duration(self.until_ns)}: "
                "at the size limit, earlier events were folded into the totals"
            )
        if self.totals_only:
            return "There is no timeline: the run was recorded with --totals-only"
        return "Some processes have no timeline: they were recorded with --totals-only"


def missing_timeline(
    run: Run, files: Sequence[tuple[Process, "Folding | None"]]
) -> MissingTimeline | None:
    """Return what is missing, if anything, given `Reader.folded` for each of a run's files."""
    folded = [(process, folding) for process, folding in files if folding]
    if without_timeline := sum(folding.totals_only for _, folding in folded):
        return MissingTimeline(without_timeline == len(files), None)
    ends = [folding.until_ns + process.shift_ns for process, folding in folded if folding.until_ns]
    return MissingTimeline(False, max(max(ends) - run.start_ns, 0)) if ends else None


def has_only_totals(run: Run) -> bool:
    """Return whether every process of a run was recorded without a timeline."""
    return bool(run.processes) and all(each.header.is_totals_only for each in run.processes)
