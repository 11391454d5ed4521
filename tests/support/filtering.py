"""Summarising a recorded trace again with a filter."""

from support.helpers import Result


def filtered(result, **keywords):
    """Return the summary of a `Result`'s trace, with the keywords of `Trace.summary`."""
    kept = Result()
    kept.data = result.trace.summary(**keywords).to_dict()
    return kept
