"""What the PyTorch back end did with each node."""

from collections import deque

from tuner.compiler.report import Entry

entries: deque[Entry] = deque(maxlen=100_000)


def torch_report(clear: bool = False) -> list[Entry]:
    """For every graph that has run so far. What stayed behind has the source `pytorch`."""
    report = list(entries)
    if clear:
        entries.clear()
    return report


def note_left(node: str, op: str, reason: str) -> None:
    entries.append(Entry(node, op, "pytorch", reason))
