"""Helpers, fakes and programs that the tests share."""
