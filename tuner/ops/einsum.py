"""Any contraction, as plain data."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from tuner.core.errors import WorkloadError
from tuner.core.fields import Shape, is_list, known
from tuner.ops.formulas import building
from tuner.ops.formulas.op import FormulaOp, TensorShape
from tuner.ops.formulas.values import Tensor, as_size
from tuner.ops.registry import register_op

_Operand = tuple[str, Tensor]  # with a letter for each of its axes


def _equation(given: Any) -> str:
    """Return an equation with its output spelt out. The command line splits one at its commas."""
    text = "".join((",".join(map(str, given)) if is_list(given) else str(given)).split())
    if not re.fullmatch(r"[A-Za-z,]*(->[A-Za-z]*)?", text):
        raise ValueError(f"must be letters, commas and an arrow, as in 'ij,jk->ik', not {given!r}")
    operands, arrow, output = text.partition("->")
    if not arrow:
        output = "".join(sorted(c for c in operands if c != "," and operands.count(c) == 1))
    for letter in output:
        if letter not in operands or output.count(letter) > 1:
            raise ValueError(f"the output's {letter} must stand once there, and in some operand")
    return f"{operands}->{output}"


@register_op
class Einsum(FormulaOp):
    """As NumPy's, without `...` or broadcasting. Operands are joined in pairs, smallest first."""

    name: ClassVar[str] = "tuner.einsum"

    equation: Annotated[str, BeforeValidator(_equation)]
    shapes: Annotated[tuple[TensorShape, ...], Field(min_length=1)]

    def inputs(self) -> dict[str, Shape]:
        return {f"x{number}": shape for number, shape in enumerate(self.shapes)}

    def define(self, *inputs: Tensor) -> Tensor:
        subscripts, output = _equation(self.equation).split("->")
        if len(letters := subscripts.split(",")) != len(inputs):
            raise WorkloadError("shapes", f"the equation has {len(letters)} operands")
        operands = list(zip(letters, inputs, strict=True))
        extents = _extents(operands)
        while len(operands) > 2:
            choices = (
                (pair, _needed(pair, operands, output))
                for pair in itertools.combinations(operands, 2)
            )
            pair, kept = min(choices, key=lambda choice: _elements(choice[1], extents))
            operands = [*_without(pair, operands), (kept, _contract(pair, kept, extents, "t"))]
        return _contract(operands, output, extents, "y")


def _extents(operands: Sequence[_Operand]) -> dict[str, Any]:
    extents: dict[str, Any] = {}
    for letters, tensor in operands:
        name = tensor.source.name
        if len(letters) != len(tensor.shape):
            problem = f"{name} has {len(tensor.shape)} dimensions, but its letters are {letters!r}"
            raise WorkloadError("shapes", problem)
        for letter, extent in zip(letters, tensor.shape, strict=True):
            if (first := as_size(extents.setdefault(letter, extent))) != as_size(extent):
                problem = f"{letter} is {first}, but {name} makes it {as_size(extent)}"
                raise WorkloadError("shapes", problem)
    return extents


def _without(pair: Sequence[_Operand], operands: Sequence[_Operand]) -> list[_Operand]:
    return [other for other in operands if not any(other is one for one in pair)]


def _needed(pair: Sequence[_Operand], operands: Sequence[_Operand], output: str) -> str:
    """The pair's letters that the output or another operand has."""
    later = output + "".join(own for own, _ in _without(pair, operands))
    return "".join(dict.fromkeys(c for own, _ in pair for c in own if c in later))


def _elements(letters: str, extents: Mapping[str, Any]) -> int:
    return math.prod(known([as_size(extents[letter]) for letter in letters]))


def _contract(
    operands: Sequence[_Operand], output: str, extents: Mapping[str, Any], name: str
) -> Tensor:
    summed = [*dict.fromkeys(c for own, _ in operands for c in own if c not in output)]

    def element(*outer: Any) -> Any:
        def product(*inner: Any) -> Any:
            at = dict(zip([*output, *summed], outer + inner, strict=True))
            return reduce(mul, (x[tuple(at[c] for c in own)] for own, x in operands))

        return building.reduce("add", [extents[c] for c in summed], product, summed)

    return building.tensor([extents[c] for c in output], element, name, output)
