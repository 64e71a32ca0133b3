"""PyTorch's symbolic sizes, as `Dim`s."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions

from tuner.core import dims
from tuner.core.dims import Dim, Size

_FUNCTIONS: dict[Any, Callable[[list[Any]], Any]] = {
    sympy.Add: sum,
    sympy.Mul: math.prod,
    functions.FloorDiv: lambda operands: operands[0] // operands[1],
    functions.Max: lambda operands: reduce(dims.maximum, operands),
    functions.Min: lambda operands: reduce(dims.minimum, operands),
}


class Symbols:
    """The symbols that a graph takes as arguments, so that a piece can be given them too."""

    def __init__(self, graph: fx.Graph) -> None:
        values = ((node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder"))
        self.nodes = {
            str(value.node.expr): node
            for node, value in values
            if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol
            if value.node.shape_env.bound_sympy(value.node.expr).lower >= 0
        }

    def size(self, given: Any) -> Size | None:
        """Convert a PyTorch size. Return None for anything but arithmetic on the symbols."""
        if isinstance(given, torch.SymInt):
            return self._converted(given.node.expr)
        return given if isinstance(given, int) else None

    def shape(self, sizes: Iterable[Any]) -> list[Size]:
        """An extent that is no such arithmetic is a size of its own."""
        return [Dim(str(n)) if (size := self.size(n)) is None else size for n in sizes]

    def _converted(self, expression: Any) -> Size | None:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return Dim(str(expression)) if str(expression) in self.nodes else None
        operands: list[Any] = [*map(self._converted, expression.args)]
        if None in operands:
            return None
        if expression.is_Pow and isinstance(operands[1], int) and operands[1] > 0:
            power: Size = math.prod(operands[:1] * operands[1])
            return power
        function = _FUNCTIONS.get(expression.func)
        return function(operands) if function else None
