"""The op that looks up rows of a quantised embedding."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from tuner.core.dtypes import DType
from tuner.core.fields import Dims, Extent, Shape, one_of
from tuner.core.op import Array
from tuner.core.tensor_type import TensorType
from tuner.ops.low_precision import INT4_ZERO, LEAST_BLOCK, ScaleDType
from tuner.ops.quantising import unpacked
from tuner.ops.registry import register_op
from tuner.ops.shaped import ShapedOp


@register_op
class GatherBlocks(ShapedOp):
    """Rows of an int4 weight as floats. The weight, its scales and any zero points are as `dense`
    takes them, and come before the indices. A negative index counts from the end."""

    name: ClassVar[str] = "tuner.gather_blocks"

    weight: tuple[Extent, Extent]
    indices: Dims
    block: Extent = 32
    scale_dtype: ScaleDType = "float32"
    weight_zeros: bool = False
    index_dtype: Annotated[str, one_of("int64", "int32")] = "int64"

    @property
    def length(self) -> int:
        """The number of values in a row."""
        return 2 * self.weight[1]

    def inputs(self) -> Mapping[str, Shape | TensorType]:
        each = self.weight[0], self.length // self.block
        return {
            "weight": TensorType(self.weight, "uint8"),
            "weight_scale": TensorType(each, self.scale_dtype),
            **({"weight_zero": TensorType(each, "uint8")} if self.weight_zeros else {}),
            "indices": TensorType(self.indices, self.index_dtype),
        }

    def shape(self) -> Sequence[int]:
        if self.block % LEAST_BLOCK or self.length % self.block:
            raise ValueError(f"a block is a multiple of {LEAST_BLOCK} that divides a row")
        return *self.indices, self.length

    def index_bounds(self) -> dict[str, tuple[int, int]]:
        return {"indices": (-self.weight[0], self.weight[0])}

    def reference(self, *inputs: Array) -> Array:
        weight, scale, *zeros = (table[inputs[-1]] for table in inputs[:-1])
        zero = zeros[0][..., None] if zeros else INT4_ZERO
        blocks = unpacked(weight).reshape(*scale.shape, self.block)
        return np.asarray((blocks - zero) * scale[..., None]).reshape(self.shape())

    @classmethod
    def infer(cls, *shapes: Dims, **attributes: Any) -> dict[str, Any]:
        found = {"weight": shapes[0], "indices": shapes[-1], "weight_zeros": len(shapes) > 3}
        return found | attributes

    @classmethod
    def infer_dtypes(cls, *dtypes: DType | None) -> dict[str, Any]:
        return {"index_dtype": dtypes[-1].name} if dtypes[-1] else {}
