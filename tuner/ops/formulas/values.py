"""What a formula's function computes with: traced values and tensors, which build terms."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral, Real
from types import FrameType
from typing import Any

import numpy as np

from tuner.core.dims import Dim, Size
from tuner.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType, as_dtype
from tuner.core.errors import InputError
from tuner.ops.activations import ACTIVATIONS
from tuner.ops.formulas.indices import Linear, Picked, interval, is_at_most
from tuner.ops.formulas.terms import (
    Apply,
    Constant,
    Read,
    Source,
    Term,
    computed_as,
    holds,
    position,
)

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# A `quotient` is a `divide` that never becomes a product with a reciprocal.
_ONLY_FLOATS = (
    *("divide", "quotient", "exp", "flushed_exp", "log", "log2", "sqrt", "round"),
    *("tanh", "erf", "sigmoid", *ACTIVATIONS),
)
_ONLY_INTEGERS = ("floor_divide", "remainder", "shift_left", "shift_right")
_BITWISE = ("and", "or", "xor", "invert")


class FormulaError(InputError):
    """A formula is not well formed. It is raised in the user's own line."""


@dataclass
class Notes:
    """What is kept while one formula is traced, to name its stages and to place its faults."""

    is_trusted: bool = False  # a built-in op's indices need no proof
    lines: dict[Read, str] = field(default_factory=dict)
    frames: dict[Source, FrameType] = field(default_factory=dict)  # that made each stage
    origins: dict[Any, str] = field(default_factory=dict)  # the tensor that gave an axis its extent


notes: ContextVar[Notes] = ContextVar("notes")


def current_notes() -> Notes:
    if (found := notes.get(None)) is None:
        raise FormulaError("a formula's functions work only inside a function that has `@f.op`")
    return found


def callers_frame() -> FrameType:
    """The innermost that is not the formula machinery's own."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals["__name__"].startswith(__package__):
        frame = frame.f_back
    return frame


class Extent(int):
    """A size that remembers which input it is of, so that two which disagree can be named."""

    origin: str


def _binary(function: str, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply(function, *((other, self) if is_reflected else (self, other)))


class Value:
    """An element, an index or a run-time size. Its operators build the formula."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to it
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Term | Linear) -> None:
        self.node = node

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __lshift__, __rlshift__ = _binary("shift_left"), _binary("shift_left", True)
    __rshift__, __rrshift__ = _binary("shift_right"), _binary("shift_right", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lt__, __gt__ = _binary("less"), _binary("less", True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")

    def __neg__(self) -> Value:
        return (
            apply("multiply", self, -1)
            if isinstance(self.node, Linear)
            else apply("negative", self)
        )

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("invert", self)

    def __pow__(self, power: Any) -> Value:
        if isinstance(power, Real) and power == 0.5:
            return apply("sqrt", self)
        if not isinstance(power, Real) or float(power) % 1 or power == 0:
            raise FormulaError("a power must be 0.5 or a whole number; use `f.exp` and `f.log`")
        if (whole := int(float(power))) < 0:
            return apply("divide", 1, self**-whole)
        if whole == 1:
            return self
        root = self ** (whole // 2)
        square = apply("multiply", root, root)
        return apply("multiply", square, self) if whole % 2 else square

    def __rpow__(self, base: float) -> Value:
        if not base > 0:
            raise FormulaError("only a positive number can be raised to a formula's value")
        return apply("exp", self * math.log(base))

    def __bool__(self) -> bool:
        raise FormulaError(
            "this value is not known until the kernel runs, so `if`, `and`, `or`, `min`, `max` and "
            "`a < b < c` cannot test it; use `f.where`, `&`, `|`, `f.minimum` and `f.maximum`"
        )

    def __index__(self) -> int:
        raise FormulaError("this value is not known until the kernel runs; loop with `f.sum`")

    def __float__(self) -> float:
        raise FormulaError("this value is not known until the kernel runs; use `f.exp` and its kin")


class Tensor:
    """An input or a stage. `x[i, j]` is an element, and `x.shape` holds its sizes."""

    def __init__(self, source: Source, shape: tuple[Any, ...] | None = None) -> None:
        self.source = source
        self.shape = shape or tuple(as_extent(size, source.name) for size in source.shape)

    @property
    def dtype(self) -> str:
        return self.source.dtype.name

    def __getitem__(self, indices: Any) -> Value:
        source, given = self.source, indices if isinstance(indices, tuple) else (indices,)
        if len(given) != len(source.shape):
            counts = f"{len(source.shape)} dimensions, but is given {len(given)} indices"
            raise FormulaError(f"{source.name or 'the tensor'} has {counts}")
        at = tuple(map(_index, given, source.shape))
        straying = frozenset(n for n, i in enumerate(at) if not is_inside(i, source.shape[n]))
        read, frame = Read(computed_as(source.dtype), source, at, straying), callers_frame()
        current_notes().lines.setdefault(read, f"{frame.f_code.co_filename}, line {frame.f_lineno}")
        return Value(read)

    def _refuse(self, *others: Any) -> None:
        as_term(self)

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __neg__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse

    def __iter__(self) -> Iterator[Any]:
        raise FormulaError("a tensor cannot be looped over; index it inside `f.tensor` or `f.sum`")


def is_inside(index: Linear, extent: Size, facts: tuple[Linear, ...] = ()) -> bool:
    low, high = interval(index, facts)
    return is_at_most(0, low) and is_at_most(high, extent - 1)


def as_size(given: Any) -> Size:
    """An extent, which may be a run-time size."""
    index = _as_linear(given)
    if index is None or index.terms:
        raise FormulaError("an extent must be a whole number, or arithmetic on sizes")
    if isinstance(index.constant, int) and index.constant < 0:
        raise FormulaError(f'an extent cannot be {index.constant}; a "?" may need larger `sizes`')
    return index.constant


def apply(function: str, *operands: Any) -> Value:
    """An element-wise function. On indices it gives an index, wherever that can be one."""
    indices = [*filter(None, map(_as_linear, operands))]
    if len(indices) == len(operands) == 2 and (result := _on_indices(function, *indices)):
        return Value(result)
    dtype = common_dtype(operands)
    if function in _ONLY_FLOATS:
        dtype = FLOAT32
    elif dtype.is_float and function in (*_ONLY_INTEGERS, *_BITWISE):
        raise FormulaError(f"{function.replace('_', ' ')} takes integers or conditions, not floats")
    elif dtype == BOOL and function not in (*_BITWISE, "equal", "not_equal"):
        dtype = INT32
    arguments = tuple(as_term(operand, dtype) for operand in operands)
    return Value(Apply(BOOL if function in COMPARISONS else dtype, function, arguments))


def common_dtype(operands: Any) -> DType:
    """As in PyTorch: a float beats an integer, and a plain number takes the others' dtype."""
    terms = [as_term(operand) for operand in operands]
    typed = [t.dtype for t, o in zip(terms, operands, strict=True) if isinstance(o, Value)]
    if any(term.dtype.is_float for term in terms):
        return FLOAT32
    if set(typed) <= {BOOL}:
        return BOOL if all(term.dtype == BOOL for term in terms) else INT32
    return as_dtype(np.result_type(*(dtype.numpy for dtype in typed)))


def as_term(given: Any, dtype: DType | None = None) -> Term:
    """Return a traced value or a number as a term, converted to `dtype` if one is given."""
    if isinstance(given, Value):
        term = position(given.node) if isinstance(given.node, Linear) else given.node
        return term if dtype in (None, term.dtype) else converted(term, dtype or term.dtype)
    if isinstance(given, Tensor):
        raise FormulaError(f"{given.source.name or 'this'} is a whole tensor; index it")
    if not isinstance(given, Real | np.bool_):
        raise FormulaError(f"a formula computes with numbers, not with {type(given).__name__}")
    is_bool = isinstance(given, bool | np.bool_)
    dtype = dtype or (BOOL if is_bool else INT64 if isinstance(given, Integral) else FLOAT32)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Constant(dtype, float(np.float32(given)))
    number = int(given)  # type: ignore[arg-type]
    if dtype != BOOL and not np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max:
        raise FormulaError(f"{number} does not fit in {dtype}; widen the other side with `f.cast`")
    return Constant(dtype, number)


def converted(term: Term, dtype: DType) -> Term:
    return Apply(computed_as(dtype), dtype.name, (term,))


def _on_indices(function: str, a: Linear, b: Linear) -> Linear | Term | None:
    if not a.terms and not b.terms and function in ("multiply", "floor_divide", "remainder"):
        on_sizes = {"multiply": operator.mul, "floor_divide": operator.floordiv}
        return Linear((), on_sizes.get(function, operator.mod)(a.constant, b.constant))
    number, other = _as_int(b), _as_int(a)
    match function:
        case "add" | "subtract":
            return a + b if function == "add" else a - b
        case "multiply" if number is not None:
            return a * number
        case "multiply" if other is not None:
            return b * other
        case "floor_divide" | "remainder" if number is not None and number > 0:
            return a // number if function == "floor_divide" else a % number
        case "less" | "less_equal":
            return holds(b - a - 1 if function == "less" else b - a)
        case "equal" | "not_equal":
            same = Apply(BOOL, "and", (holds(a - b), holds(b - a)))
            return same if function == "equal" else Apply(BOOL, "invert", (same,))
    return None


def _as_int(index: Linear) -> int | None:
    return index.constant if not index.terms and isinstance(index.constant, int) else None


def _as_linear(given: Any) -> Linear | None:
    if isinstance(given, Integral) and not isinstance(given, bool):
        return Linear((), int(given))
    return given.node if isinstance(given, Value) and isinstance(given.node, Linear) else None


def _index(given: Any, extent: Size) -> Linear:
    if index := _as_linear(given):
        return index
    if isinstance(given, Value) and isinstance(given.node, Term) and given.node.dtype.is_integer:
        return Linear(((Picked(given.node, extent), 1),))
    raise FormulaError("an index must be an integer; a formula has no slices")


def as_extent(size: Size, origin: str = "") -> Any:
    """A size as a formula's function sees it."""
    if isinstance(size, Dim):
        return Value(Linear((), size))
    extent = Extent(size)
    extent.origin = origin
    return extent
