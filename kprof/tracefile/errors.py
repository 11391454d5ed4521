"""The error that users see for a trace that cannot be read or made."""


class TraceError(Exception):
    """A trace cannot be opened or created. The message names the cause and the fix."""
