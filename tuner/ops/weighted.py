"""What dense and convolution share: a weight, an optional bias and a fused activation."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np

from tuner.core.fields import Shape, known, one_of
from tuner.core.op import Array, Op

_erfc = np.vectorize(math.erfc, otypes=[np.float64])

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "gelu": lambda y: y * _erfc(-y / math.sqrt(2)) / 2,
    "silu": lambda y: y * (1 + np.tanh(y / 2)) / 2,
}


class WeightedOp(Op):
    """An op of the form `activation(sum(x * weight) + bias)`, output channels first in `weight`."""

    bias: bool = False
    activation: Annotated[str, one_of(*ACTIVATIONS)] = "none"

    def flops(self) -> int:
        return 2 * math.prod(known(self.outputs()["y"])) * self.terms()

    def terms(self) -> int:
        return math.prod(known(self.inputs()["weight"])[1:])

    def term_scale(self) -> float:
        # Sums then spread over about ±6, where activations bend; a power of two keeps data exact.
        return 2.0 ** round(math.log2(4 / math.sqrt(self.terms())))

    def random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        arrays = super().random_inputs(rng)
        for name in arrays.keys() - {"x"}:
            arrays[name] *= np.float32(self.term_scale())
        return arrays

    def identity(self) -> dict[str, object]:
        # Shapes read better ahead of these inherited fields.
        fields = super().identity()
        return dict(sorted(fields.items(), key=lambda item: item[0] in WeightedOp.model_fields))

    def _inputs(self, x: Shape, weight: Shape) -> dict[str, Shape]:
        return {"x": x, "weight": weight} | ({"bias": weight[:1]} if self.bias else {})

    def _finish(self, sums: Array, bias: Array | None) -> Array:
        """Add the bias along the last axis, and activate."""
        return ACTIVATIONS[self.activation](sums if bias is None else sums + bias)
