"""Exporting a trace in other tools' formats.

Each format's module has a function `encode(source)`, which yields the bytes of the file.
"""
