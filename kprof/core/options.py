"""Reading the size limit that a user gives."""

import re

DEFAULT_MAX_SIZE = 4 << 30
_SMALLEST = 16 << 10
_UNITS = "KMGT"


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as 500M or 1.5GiB. Only kB, MB, GB and TB are decimal."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?B?)|B?)\s*", str(size).upper(), re.ASCII)
    if not match:
        raise ValueError(f"{size!r} is not a size; write it like 500M or 2GiB")
    number, unit, suffix = match.groups()
    scale = (1000 if suffix == "B" else 1024) ** (_UNITS.index(unit) + 1) if unit else 1
    count = int(min(float(number) * scale, 2.0**62))
    if count < _SMALLEST:
        raise ValueError(
            f"a size limit of {count} bytes leaves no room for events; give 16K or more"
        )
    return count
