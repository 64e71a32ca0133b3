"""Dense: `y = activation(x @ weight.T + bias + residual)`."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from tuner.core.fields import Batch, Dims, Extent, Shape, check_elements
from tuner.core.op import Array
from tuner.core.registry import register_op
from tuner.ops.weighted import WeightedOp


@register_op
class Dense(WeightedOp):
    name: ClassVar[str] = "dense"

    m: Batch
    n: Extent
    k: Extent

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        check_elements("n", "weight", (self.n, self.k))
        check_elements("m", "x or y", (self.m, max(self.n, self.k)))
        return self

    def inputs(self) -> dict[str, Shape]:
        return self._inputs(x=(self.m, self.k), weight=(self.n, self.k))

    def outputs(self) -> dict[str, Shape]:
        return {"y": (self.m, self.n)}

    def least_flops(self) -> float:
        return self.flops()

    def reference(self, x: Array, weight: Array, *addends: Array) -> Array:
        return self._finish(x @ weight.T, addends)

    @classmethod
    def infer(cls, *shapes: Dims, **attributes: Any) -> dict[str, Any]:
        extras = cls._extras(shapes, 2, attributes)
        return {"m": shapes[0][0], "n": shapes[1][0], "k": shapes[1][1]} | extras

    @classmethod
    def channel_axis(cls, **attributes: Any) -> int:
        return 1
