"""JSON as the exports spell it."""

import json

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def as_json(value: object) -> bytes:
    # "<" occurs only inside strings; escaped, the text is safe in a page's script element.
    return _ENCODER.encode(value).replace("<", "\\u003c").encode()
