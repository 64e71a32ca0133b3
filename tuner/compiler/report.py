"""What a build did with each node of a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tuner.compiler.nodes import Node
from tuner.ops.registry import short_name
from tuner.schedule import Schedule


@dataclass(frozen=True)
class Entry:
    """One node's row in a build's report.

    `source` is its schedule's; or `generated`, for a kernel with nothing to tune; `view`, where
    nothing is computed; `reference`, for NumPy; or `deferred`, until a call gives the shapes.
    """

    node: str
    op: str
    source: str
    reason: str
    schedule: Schedule | None = None

    def to_dict(self) -> dict[str, Any]:
        own = {"node": self.node, "op": self.op, "source": self.source, "reason": self.reason}
        return own | {"schedule": self.schedule and self.schedule.to_dict()}


_REASONS = {
    "generated": "there is only one kernel",
    "view": "there is nothing to compute",
    "reference": "no template computes it, so it runs in NumPy",
    "deferred": "it is built when a call gives the shapes",
}


def entries(node: Node, schedules: Iterable[Schedule], otherwise: str) -> list[Entry]:
    """One for each typical size, of a node that can be tuned."""
    op = short_name(node.op)
    tuned = [Entry(node.name, op, s.source, s.reason, s) for s in schedules]
    return tuned or [Entry(node.name, op, otherwise, _REASONS[otherwise])]
