"""The Python engine's folding of records into totals; see docs/internals/folded-format.md.

`folding.py` decides what to fold and which chunks to release. `records.py` adds each record to the
entries in `table.py`, and `log.py` saves those in the file. A process imports this package only
when a file starts folding, and it uses only the standard library.
"""
