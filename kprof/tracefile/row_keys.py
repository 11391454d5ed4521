"""Which row of the report a span belongs to. Listeners and the analysis must agree on that.

This is apart from `event_map`, since the event classes are slow to import and reports need none.
"""

from kprof.common.devices import space_name
from kprof.tracefile import layout as fmt


def row_key_of(category: int, name: str, dev_id: int) -> tuple[str, str, str]:
    """Return the name, kind and space of the report's row for a span."""
    has_space = fmt.is_numbered(category) or category in (fmt.LOOP, fmt.COPY)
    return name, fmt.category_name(category), space_name(dev_id) if has_space else ""
