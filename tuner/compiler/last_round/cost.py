"""Estimates what a last round will take, so that the search can leave it the time.

The estimates are rough. The round itself goes by the clock, and fills or shortens its turns.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tuner.compiler.graph import Graph
from tuner.compiler.last_round.turns import FEWEST_TURNS, TURN_SECONDS
from tuner.core.target import ResolvedTarget
from tuner.ops.workload import Workload

MOST_RUNNERS_UP = 3  # for each workload, so also the further builds of the model

_KERNEL_SECONDS = 0.09  # to generate and compile one, with its packers
_PACKED_BYTES_A_SECOND = 3e8
_FLOPS_A_LANE = 7e9  # a second, on one core
_AMPLE_TURNS = 25
_USUAL_SHARE, _LARGEST_SHARE = 0.11, 0.4  # of the time for tuning
_ALWAYS_AFFORDABLE_SECONDS = 1.5


@dataclass(frozen=True)
class Cost:
    """Seconds to compile all of a model's kernels, to pack its weights, and for one turn."""

    compiling: float
    packing: float
    turn: float

    @classmethod
    def estimate(
        cls, graph: Graph, workloads: Iterable[Workload], target: ResolvedTarget
    ) -> "Cost":
        """`workloads` lists each as often as it is used."""
        listed = list(workloads)
        flops = sum(workload.fields.flops() for workload in listed)
        speed = _FLOPS_A_LANE * target.device.lanes * target.threads
        return cls(
            _KERNEL_SECONDS * len(set(listed)),
            weight_bytes(graph) / _PACKED_BYTES_A_SECOND,
            max(flops / speed, TURN_SECONDS),
        )

    @property
    def least(self) -> float:
        """The shortest round's seconds: the untuned and tuned builds, and a few turns of each."""
        return 2 * (self.compiling + self.packing + (FEWEST_TURNS + 3) * self.turn)

    def allowance(self, tuning_seconds: float) -> float:
        """Return the seconds that the round gets, out of so many for all of tuning."""
        builds = 2 + MOST_RUNNERS_UP
        ample = builds * (self.compiling + self.packing) + (builds + 2) * _AMPLE_TURNS * self.turn
        return max(self.least, min(_USUAL_SHARE * tuning_seconds, ample))

    def reserve(self, time_limit: float) -> float | None:
        """Return the seconds to keep from the search, or None if the round would take too many."""
        largest = _LARGEST_SHARE * time_limit
        if self.least > max(largest, _ALWAYS_AFFORDABLE_SECONDS):
            return None
        return min(self.allowance(time_limit), largest)


def weight_bytes(graph: Graph) -> int:
    values = {value for node in graph.nodes for value in node.inputs}
    return sum(value.data.nbytes for value in values if value.data is not None)
