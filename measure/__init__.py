"""Checks and times candidates in a disposable process."""
