"""Converts between a tensor's symbolic sizes and the IR's indices."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tuner.codegen import expressions
from tuner.codegen.opcodes import Opcode
from tuner.codegen.values import Const, Index, Operation, Var
from tuner.core import dims
from tuner.core.dims import Dim, Factor, Size, Symbol

_AS_INDEX: dict[Any, Callable[..., Any]] = {
    dims.floor_divide: operator.floordiv,
    dims.minimum: expressions.minimum,
    dims.maximum: expressions.maximum,
    dims.if_zero: lambda test, a, b: expressions.select(expressions.equal(test, 0), a, b),
    dims.if_negative: lambda test, a, b: expressions.select(test < 0, a, b),
}
_AS_SIZE: dict[Opcode, Callable[..., Any]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.QUOTIENT: operator.floordiv,
    Opcode.REMAINDER: operator.mod,
    Opcode.MINIMUM: dims.minimum,
    Opcode.MAXIMUM: dims.maximum,
}


def as_index(size: Size, variables: Mapping[str, Var]) -> Index:
    """Return a symbolic size as an IR index. `variables` holds each named size in the kernel."""

    def of_factor(factor: Factor) -> Any:
        if isinstance(factor, Symbol):
            return variables[factor.name]
        return _AS_INDEX[factor.function](*(as_index(a, variables) for a in factor.operands))

    if not isinstance(size, Dim):
        return size
    terms = dims.ordered_terms(size)
    return sum(math.prod(map(of_factor, factors)) * coefficient for coefficient, factors in terms)


def as_size(index: Index, variables: Mapping[str, Var]) -> Size:
    """Return an IR index as a symbolic size, which a caller can work out before the kernel runs."""
    match index:
        case int():
            return index
        case Const():
            return int(index.value)
        case Operation(opcode=opcode, operands=operands) if opcode in _AS_SIZE:
            size: Size = _AS_SIZE[opcode](*(as_size(a, variables) for a in operands))
            return size
    for name, variable in variables.items():
        if variable is index:
            return Dim(name)
    raise TypeError("a buffer's extent must be a number, or arithmetic on run-time sizes")
