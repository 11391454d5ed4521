"""Whether the hot loops of compiled code ran vector or scalar instructions, and why."""
