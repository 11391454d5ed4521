"""Ready-made listeners, and the matchers that select events for them.

Listeners: `Recorder` keeps events, `Logger` prints them, and `Timer`, `KernelTimer`, `RegionTimer`
and `SequenceTimer` time spans. Pass one to `kprof.register`, or to a trace's `replay`.

A listener of your own that has the method `on_span` is called with a `Span` for each finished span.

Matchers: `named`, `name_matches`, `of_type`, `on_space`, `with_id` and `where` test the event
itself. `in_region`, `in_section`, `paired` and `end_of` depend on the events before it.

`filtered` and `every_nth` wrap any listener so that it gets fewer events. The modules `kokkos` and
`nvtx` forward events to Kokkos Tools libraries and to NVIDIA's Nsight tools.
"""

from kprof.core.finished_spans import Span
from kprof.listeners._filters import Filtered, every_nth, filtered
from kprof.listeners._matchers import (
    Matcher,
    MatcherLike,
    name_matches,
    named,
    of_type,
    on_space,
    where,
    with_id,
)
from kprof.listeners._recorder import Logger, Recorder
from kprof.listeners._scopes import end_of, in_region, in_section, paired
from kprof.listeners._sequence import SequenceTimer
from kprof.listeners._timers import KernelTimer, RegionTimer, Timer
from kprof.listeners._timing import Timing

__all__ = [
    "Filtered",
    "KernelTimer",
    "Logger",
    "Matcher",
    "MatcherLike",
    "Recorder",
    "RegionTimer",
    "SequenceTimer",
    "Span",
    "Timer",
    "Timing",
    "end_of",
    "every_nth",
    "filtered",
    "in_region",
    "in_section",
    "name_matches",
    "named",
    "of_type",
    "on_space",
    "paired",
    "where",
    "with_id",
]
