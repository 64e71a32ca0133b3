"""Bases for ops whose fields hold their inputs' shapes, and which a graph therefore fills in."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from tuner.core.fields import AnyDType, Dims, Shape, check_elements
from tuner.core.op import Array, Op
from tuner.core.tensor_type import TensorType
from tuner.core.tracing import broadcast_traced, holds_traced_size


class ShapedOp(Op):
    """Its shape function raises `ValueError` for inputs that do not fit."""

    @abstractmethod
    def shape(self) -> Sequence[int]:
        """Return the output's shape."""

    def outputs(self) -> dict[str, Shape]:
        return {"y": tuple(self.shape())}

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        for name, given in self.outputs().items():
            shape: Any = given.shape if isinstance(given, TensorType) else given
            check_elements(next(iter(self.model_fields_set)), name, shape)
        return self


class MovingOp(ShapedOp):
    """It only moves elements about, so it takes any dtype and rounds nothing."""

    dtype: AnyDType = "float32"

    def expected(self, *inputs: Array) -> tuple[Array, ...]:
        result = self.reference(*map(np.asarray, inputs))
        return result if isinstance(result, tuple) else (result,)


class OneInputOp(ShapedOp):
    input: Dims

    def inputs(self) -> dict[str, Shape]:
        return {"x": self.input}

    def shape(self) -> Sequence[int]:
        return self.input


class ManyInputOp(ShapedOp):
    shapes: Annotated[tuple[Dims, ...], Field(min_length=1)]

    def inputs(self) -> dict[str, Shape]:
        return {f"x{number}": shape for number, shape in enumerate(self.shapes)}


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcast shapes by NumPy's rule."""
    rank, result = max(map(len, shapes)), []
    for extents in zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True):
        fixed = [*dict.fromkeys(n for n in extents if not holds_traced_size(n) and n != 1)]
        if len(fixed) > 1:
            raise ValueError(f"sizes {fixed[0]} and {fixed[1]} do not broadcast")
        result.append(broadcast_traced(extents) if holds_traced_size(extents) else [*fixed, 1][0])
    return tuple(result)
