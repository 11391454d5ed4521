"""Utilities that every layer uses. They import only the standard library, so they load fast."""
