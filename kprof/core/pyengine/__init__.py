"""The Python engine, which kprof uses when the C engine is not built.

It has the same interface as the C engine (`_native/ext/`), and is the readable definition of its
behaviour. Start with `state.py`, which explains epochs.
"""

from kprof.core.pyengine.calls import (
    annotation_shortcut,
    end_intercepts,
    have_forms,
    hook,
    intercept,
    pattern_shortcut,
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
    emit_native_blocks,
    emit_native_spans,
    flush,
    is_delivering_queued,
    kokkos_connected,
    name_loop,
    native_symbols,
    next_section_id,
    numpy_has_reported,
    record_all_loops,
    rename_block,
    rewrite_kokkos_metadata,
    set_allocation_site_rules,
    set_native_event_builder,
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
    "annotation_shortcut",
    "clock_name",
    "close_sink",
    "emit",
    "emit_native_blocks",
    "emit_native_spans",
    "emit_section",
    "end_intercepts",
    "flush",
    "have_forms",
    "hook",
    "intercept",
    "is_delivering_queued",
    "kokkos_connected",
    "live_epoch",
    "mark",
    "name_loop",
    "native_symbols",
    "next_epoch",
    "next_section_id",
    "now",
    "numpy_has_reported",
    "open_detailed",
    "open_sink",
    "pattern_shortcut",
    "pop_region",
    "push_region",
    "read_clock",
    "record_all_loops",
    "rename_block",
    "rewrite_kokkos_metadata",
    "set_allocation_site_rules",
    "set_ending",
    "set_muted",
    "set_native_event_builder",
    "set_paused",
    "set_routes",
    "set_task_finder",
    "set_task_table",
    "set_time",
    "traced",
    "watch_blocks",
    "watch_nrt",
    "watch_numpy",
    "watch_parallel_for",
    "watching_blocks",
    "write_meta",
]
