"""The Python engine, which kprof uses when the C engine is not built.

It has the same interface as the C engine (`_native/ext/`), and is the readable definition of its
behaviour. Start with `state.py`, which explains epochs.
"""

from kprof.core.pyengine.calls import (
    end_intercepts,
    have_forms,
    hook,
    intercept,
    pattern,
    shortcut,
    traced,
)
from kprof.core.pyengine.delivery import set_muted, set_routes
from kprof.core.pyengine.sinks import close_sink, open_sink, set_ending, write_meta
from kprof.core.pyengine.spans import (
    Span,
    emit,
    emit_section,
    mark,
    open_detailed,
    pop_region,
    push_region,
    set_paused,
)
from kprof.core.pyengine.state import clock_name, live_epoch, next_epoch, now, read_clock, set_time
from kprof.core.pyengine.stubs import (
    delivering_late,
    emit_native_blocks,
    emit_native_spans,
    flush,
    heard_numpy,
    kokkos_connected,
    name_loop,
    native_symbols,
    next_section_id,
    record_all_loops,
    rename_block,
    repeat_kokkos_notes,
    set_native_event_builder,
    set_place_rules,
    set_task_table,
    watch_blocks,
    watch_nrt,
    watch_numpy,
    watch_parallel_for,
    watching_blocks,
)
from kprof.core.pyengine.tracks import Track, set_task_finder

NAME = "python"

__all__ = [
    "NAME",
    "Span",
    "Track",
    "clock_name",
    "close_sink",
    "delivering_late",
    "emit",
    "emit_native_blocks",
    "emit_native_spans",
    "emit_section",
    "end_intercepts",
    "flush",
    "have_forms",
    "heard_numpy",
    "hook",
    "intercept",
    "kokkos_connected",
    "live_epoch",
    "mark",
    "name_loop",
    "native_symbols",
    "next_epoch",
    "next_section_id",
    "now",
    "open_detailed",
    "open_sink",
    "pattern",
    "pop_region",
    "push_region",
    "read_clock",
    "record_all_loops",
    "rename_block",
    "repeat_kokkos_notes",
    "set_ending",
    "set_muted",
    "set_native_event_builder",
    "set_paused",
    "set_place_rules",
    "set_routes",
    "set_task_finder",
    "set_task_table",
    "set_time",
    "shortcut",
    "traced",
    "watch_blocks",
    "watch_nrt",
    "watch_numpy",
    "watch_parallel_for",
    "watching_blocks",
    "write_meta",
]
