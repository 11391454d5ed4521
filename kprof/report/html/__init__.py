"""The summary as HTML: a page with a timeline, and a fragment for notebooks."""
