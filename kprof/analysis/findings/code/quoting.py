"""Messages that quote the program's source, such as the name of an array.

A report that must hold no source needs such a message without its quotations. So a check wraps each
one with `quote`, and `resolve_quotes` then gives the finding both forms of its message.
"""

import re

from kprof.analysis.schema import Finding

# The three control characters cannot occur in a quotation, since `ast.unparse` escapes them.
_QUOTE = re.compile("\x02([^\x02-\x04]*)\x03([^\x02-\x04]*)\x04")


def quote(source: str, stand_in: str) -> str:
    """Mark a piece of source in a message. `stand_in` replaces it where source is left out."""
    return f"\x02{source}\x03{stand_in}\x04"


def resolve_quotes(found: Finding) -> Finding:
    """Remove the marks of `quote` from a finding, and add `message_without_source` to its data."""
    message = found["message"]
    if not _QUOTE.search(message):
        return found
    data = found["data"] | {"message_without_source": _QUOTE.sub(r"\2", message)}
    return found | {"message": _QUOTE.sub(r"\1", message), "data": data}
