"""What the PyTorch back end did with each node."""

import warnings
from collections import deque

from tuner.compiler.report import Entry
from tuner.core.errors import TunerWarning

entries: deque[Entry] = deque(maxlen=100_000)


def torch_report(clear: bool = False) -> list[Entry]:
    """Return an entry for each node of every graph that has run so far.

    A node that stayed in PyTorch has the source `pytorch`.
    """
    report = list(entries)
    if clear:
        entries.clear()
    return report


def note_left(node: str, op: str, reason: str) -> None:
    entries.append(Entry(node, op, "pytorch", reason))


def warn_of_nothing(reason: str) -> None:
    problem = f"tuner took nothing of this graph, which runs as in eager PyTorch: {reason}"
    warnings.warn(f"{problem}. `tuner.torch_report()` has each node", TunerWarning, stacklevel=2)
