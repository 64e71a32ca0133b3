"""The nodes of the IR's expressions, their operators, and the rules that give them types."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from numbers import Integral
from typing import overload

from tuner.codegen.buffer import Buffer
from tuner.codegen.opcodes import COMPARISONS, Opcode
from tuner.codegen.value_types import BOOL, FLOAT, INDEX, Type
from tuner.core.dtypes import FLOAT32, INT64


@dataclass(eq=False, slots=True)
class Expr:
    """A typed value. Its operators mean what NumPy's do, but both sides must have one dtype.

    On indices, `//` and `%` are only for values that are not negative.
    """

    type: Type

    def __add__(self, other: Value) -> Expr:
        return _arithmetic(Opcode.ADD, self, other)

    def __sub__(self, other: Value) -> Expr:
        return _arithmetic(Opcode.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> Expr:
        return _arithmetic(Opcode.SUBTRACT, other, self)

    def __mul__(self, other: Value) -> Expr:
        return _arithmetic(Opcode.MULTIPLY, self, other)

    def __truediv__(self, other: Value) -> Expr:
        return operate(Opcode.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return operate(Opcode.DIVIDE, other, self)

    def __floordiv__(self, other: Index) -> Expr:
        return self if other == 1 else _divide(Opcode.QUOTIENT, Opcode.FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Expr:
        return _divide(Opcode.QUOTIENT, Opcode.FLOOR_DIVIDE, other, self)

    def __mod__(self, other: Index) -> Expr:
        if other == 1 and self.type == INDEX:
            return Const(INDEX, 0)
        return _divide(Opcode.REMAINDER, Opcode.MODULO, self, other)

    def __rmod__(self, other: int) -> Expr:
        return _divide(Opcode.REMAINDER, Opcode.MODULO, other, self)

    def __neg__(self) -> Expr:
        return 0 - self if self.type.kind in ("int", "uint") else self * -1

    def __lt__(self, other: Value) -> Expr:
        return operate(Opcode.LESS, self, other)

    def __le__(self, other: Value) -> Expr:
        return operate(Opcode.LESS_EQUAL, self, other)

    def __gt__(self, other: Value) -> Expr:
        return operate(Opcode.LESS, other, self)

    def __ge__(self, other: Value) -> Expr:
        return operate(Opcode.LESS_EQUAL, other, self)

    @overload
    def __and__(self, other: bool) -> Condition: ...  # type: ignore[overload-overlap]
    @overload
    def __and__(self, other: int | Expr) -> Expr: ...
    def __and__(self, other: int | Expr) -> Condition:
        if isinstance(other, bool) and self.type.kind == "bool":
            return self if other else False
        return operate(Opcode.AND, self, other)

    @overload
    def __or__(self, other: bool) -> Condition: ...  # type: ignore[overload-overlap]
    @overload
    def __or__(self, other: int | Expr) -> Expr: ...
    def __or__(self, other: int | Expr) -> Condition:
        if isinstance(other, bool) and self.type.kind == "bool":
            return True if other else self
        return operate(Opcode.OR, self, other)

    def __xor__(self, other: int | Expr) -> Expr:
        return operate(Opcode.XOR, self, other)

    def __invert__(self) -> Expr:
        if self.type.kind not in Opcode.XOR.kinds:
            raise TypeError(f"~ is not defined for {self.type}")
        return self ^ {"bool": True, "int": -1, "uint": self.type.limits[1]}[self.type.kind]

    def __lshift__(self, count: int | Expr) -> Expr:
        return _shift(Opcode.SHIFT_LEFT, Opcode.SHIFT_LEFT_IN_RANGE, self, count)

    def __rlshift__(self, value: int) -> Expr:
        return operate(Opcode.SHIFT_LEFT, value, self)

    def __rshift__(self, count: int | Expr) -> Expr:
        return _shift(Opcode.SHIFT_RIGHT, Opcode.SHIFT_RIGHT_IN_RANGE, self, count)

    def __rrshift__(self, value: int) -> Expr:
        return operate(Opcode.SHIFT_RIGHT, value, self)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `when` or `select`, not `if`")


Index = int | Expr
Value = float | Expr
Condition = bool | Expr


@dataclass(eq=False, slots=True)
class Const(Expr):
    value: float  # in every lane


@dataclass(eq=False, slots=True)
class Var(Expr):
    name: str
    mutable: bool = False


@dataclass(eq=False, slots=True)
class Operation(Expr):
    opcode: Opcode
    operands: tuple[Expr, ...]


@dataclass(eq=False, slots=True)
class Load(Expr):
    """A load of a scalar or a vector. Only the first `active` lanes read; the others hold zero."""

    buffer: Buffer
    offset: Index
    active: int


@dataclass(eq=False, slots=True)
class Shuffle(Expr):
    """Lane i is lane `pattern[i]` of `first` followed by `second`."""

    first: Expr
    second: Expr
    pattern: tuple[int, ...]


def as_expr(value: Value) -> Expr:
    """A Python bool becomes a condition, an int an index, and any other number a float32."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, int):
        return Const(BOOL if isinstance(value, bool) else INDEX, value)
    return Const(FLOAT, float(value))


def operate(opcode: Opcode, *values: Value) -> Expr:
    """Apply an operation lane by lane. Halves are computed in float32 and rounded, as in NumPy."""
    operands = unify(*values)
    common = operands[0].type
    check_takes(opcode, common)
    if common.is_half:
        result = operate(opcode, *map(widen_half, operands))
        return result if opcode in COMPARISONS else narrow_to_half(result, common)
    return Operation(common.of(BOOL.dtype) if opcode in COMPARISONS else common, opcode, operands)


def check_takes(opcode: Opcode, operand: Type) -> None:
    if operand.kind not in opcode.kinds:
        raise TypeError(f"{opcode.label} is not defined for {operand}")


def widen_half(value: Expr) -> Expr:
    return Operation(value.type.of(FLOAT32), Opcode.WIDEN_HALF, (value,))


def narrow_to_half(value: Expr, half: Type) -> Expr:
    return Operation(half, Opcode.NARROW_TO_HALF, (value,))


def unify(*values: Value) -> tuple[Expr, ...]:
    """Give values one type: Python numbers take that of the others, and scalars broadcast."""
    common = None
    for value in values:
        if isinstance(value, Expr) and (
            common is None or value.type.lanes > common.lanes or common == INDEX
        ):
            common = value.type
    wanted = common or as_expr(values[0]).type
    return tuple([coerce(value, wanted) for value in values])


def coerce(value: Value, wanted: Type) -> Expr:
    """Make the conversions that need no `cast`: of a Python number, of a scalar to a vector, and
    of an index to an int64."""
    if not isinstance(value, Expr):
        return _number(value, wanted)
    if value.type == wanted:
        return value
    if value.type == INDEX and wanted.dtype == INT64:
        return coerce(Operation(Type(INT64), Opcode.CONVERT, (value,)), wanted)
    if value.type != Type(wanted.dtype):
        raise TypeError(f"expected {wanted}, not {value.type}")
    check_takes(Opcode.BROADCAST, value.type)
    return Operation(wanted, Opcode.BROADCAST, (value,))


def split_constant(index: Index) -> tuple[Expr | None, int]:
    """An index as its run-time part, if any, plus a constant."""
    if isinstance(index, int):
        return None, index
    if isinstance(index, Const):
        return None, int(index.value)
    if isinstance(index, Operation) and index.opcode is Opcode.ADD:
        variable, last = index.operands
        if isinstance(last, Const):
            return variable, int(last.value)
    return index, 0


def _number(value: float, wanted: Type) -> Const:
    kind = wanted.kind
    if kind == "float":
        return Const(wanted, float(value))
    if not isinstance(value, int | Integral) or (kind == "bool" and value not in (0, 1)):
        raise TypeError(f"expected {wanted}, not {value!r}")
    if kind != "index" and not wanted.limits[0] <= int(value) <= wanted.limits[1]:
        raise TypeError(f"{value} does not fit in {wanted.dtype}")
    return Const(wanted, int(value))


def _divide(of_indices: Opcode, of_data: Opcode, a: Value, b: Value) -> Expr:
    a, b = unify(a, b)
    return operate(of_indices if a.type == INDEX else of_data, a, b)


def _shift(by_any: Opcode, in_range: Opcode, value: Expr, count: int | Expr) -> Expr:
    check_takes(by_any, value.type)
    is_in_range = isinstance(count, int) and 0 <= count < value.type.bits
    return operate(in_range if is_in_range else by_any, value, count)


_FOLD = {Opcode.ADD: operator.add, Opcode.SUBTRACT: operator.sub, Opcode.MULTIPLY: operator.mul}


def _arithmetic(opcode: Opcode, a: Value, b: Value) -> Expr:
    a, b = unify(a, b)
    if a.type != INDEX:
        return operate(opcode, a, b)
    # Constants move outermost, where they become an address's displacement.
    (left, left_constant), (right, right_constant) = split_constant(a), split_constant(b)
    total = _FOLD[opcode](left_constant, right_constant)
    variable: Expr | None
    if opcode is Opcode.MULTIPLY:
        if left is not None and right is not None:
            return Operation(INDEX, opcode, (a, b))
        variable, factor = (left, right_constant) if right is None else (right, left_constant)
        if variable is not None and factor != 1:
            scaled = Operation(INDEX, opcode, (variable, Const(INDEX, factor)))
            variable = scaled if factor else None
    elif right is None:
        variable = left
    elif left is None:
        if opcode is Opcode.SUBTRACT:
            return Operation(INDEX, opcode, (Const(INDEX, total), right))
        variable = right
    else:
        variable = Operation(INDEX, opcode, (left, right))
    if variable is None:
        return Const(INDEX, total)
    return Operation(INDEX, Opcode.ADD, (variable, Const(INDEX, total))) if total else variable
