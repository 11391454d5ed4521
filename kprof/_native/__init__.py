"""The C engine: `lib/` is libkprof, the recorder, and `ext/` its Python module."""
