"""Counts in messages."""


def counted(number: int, noun: str) -> str:
    """Return `1 thread` or `2 threads`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
