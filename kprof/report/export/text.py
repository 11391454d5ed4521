"""JSON as the exports spell it."""

import json

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def as_json(value: object) -> bytes:
    # Perfetto shows \uXXXX escapes undecoded, so none is used: not even for the "<" of <lambda>.
    return _ENCODER.encode(value).encode()
