"""Tensors: strided views of a buffer, through which a kernel loads and stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeGuard, TypeVar

from tuner.codegen.buffer import Buffer
from tuner.codegen.expressions import cast, clamp_index, constant, shuffle, vector
from tuner.codegen.program import Prefetch, Statement, Store
from tuner.codegen.value_types import INDEX, Type
from tuner.codegen.values import Expr, Index, Load, Value, coerce
from tuner.core.dims import Size
from tuner.core.dtypes import DType

_Bound = TypeVar("_Bound", Expr, Index)


class Emitter(Protocol):
    """What a tensor needs of the builder that it belongs to."""

    def emit(self, statement: Statement) -> None: ...

    def let(self, value: _Bound, name: str = "t") -> _Bound: ...

    def index_of(self, size: Size) -> Index: ...


@dataclass(frozen=True)
class Tensor:
    """A strided view of a buffer.

    `x[i, j]` is a scalar; `x.load(i, j, lanes=8)` is the vector that starts there in memory.

    An index may be an integer from data, which is clamped to its axis. A vector of them gathers.
    """

    builder: Emitter
    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    origin: Index = 0

    @classmethod
    def whole(cls, builder: Emitter, buffer: Buffer) -> Tensor:
        shape = tuple(map(builder.index_of, buffer.type.shape))
        return cls(builder, buffer, shape, _row_major(shape))

    @property
    def dtype(self) -> DType:
        return self.buffer.type.dtype

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Expr:
        return self.load(*(indices if isinstance(indices, tuple) else (indices,)))

    def __setitem__(self, indices: Index | tuple[Index, ...], value: Value) -> None:
        self.store(*(indices if isinstance(indices, tuple) else (indices,)), value=value)

    def load(self, *indices: Index, lanes: int = 1, active: int | None = None) -> Expr:
        """Lanes past the first `active` are masked: they touch no memory, and hold zero."""
        if gathered := [i.type.lanes for i in indices if _is_data(i) and i.type.lanes > 1]:
            if len({*gathered, lanes} - {1}) > 1:
                raise TypeError(f"the indices of a gather from {self.buffer.name} differ in lanes")
            return self._gather(indices, gathered[0], _active(active, gathered[0]))
        active, stored = _active(active, lanes), self.buffer.stored_dtype
        loaded = Load(Type(stored, lanes), self.buffer, self._start(indices, active), active)
        return loaded if stored is self.dtype else cast(loaded, self.dtype)

    def store(self, *indices: Index, value: Value, active: int | None = None) -> None:
        """The value must have the tensor's dtype, or be a Python number that fits it."""
        name, lanes = self.buffer.name, value.type.lanes if isinstance(value, Expr) else 1
        if self.buffer.role == "input":
            raise TypeError(f"{name} is an input, which a kernel may not write")
        try:
            value = coerce(value, Type(self.dtype, lanes))
        except TypeError:
            given = value.type if isinstance(value, Expr) else value
            raise TypeError(f"cannot store {given} in {name}, which holds {self.dtype}") from None
        active, value = _active(active, lanes), cast(value, self.buffer.stored_dtype)
        self.builder.emit(Store(self.buffer, self._start(indices, active), value, active))

    def prefetch(self, *indices: Index) -> None:
        self.builder.emit(Prefetch(self.buffer, self.offset(*indices)))

    def offset(self, *indices: Index) -> Index:
        if len(indices) != len(self.shape):
            name, rank = self.buffer.name, len(self.shape)
            raise IndexError(f"{name} has {rank} dimensions, but was given {len(indices)} indices")
        offset = self.origin
        for index, extent, stride in zip(indices, self.shape, self.strides, strict=True):
            if _is_data(index):
                index = clamp_index(index, extent)
            if index != 0:
                offset = offset + index * stride
        return offset

    def at(self, *indices: Index) -> Tensor:
        """The view whose first element is the one at `indices`. Its address is computed once."""
        if any(map(_is_data, indices)):  # a further step along that axis would not be clamped
            raise TypeError(f"a view of {self.buffer.name} at an index from data needs `part`")
        return self._moved_to(indices)

    def part(self, *indices: Index) -> Tensor:
        """The view with its leading axes fixed at `indices`."""
        fixed = len(indices)
        view = self._moved_to([*indices, *[0] * (len(self.shape) - fixed)])
        return replace(view, shape=self.shape[fixed:], strides=self.strides[fixed:])

    def permute(self, *axes: int) -> Tensor:
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def reshape(self, *shape: Index) -> Tensor:
        """Another shape for a view that has not been permuted."""
        return replace(self, shape=shape, strides=_row_major(shape))

    def strided(self, shape: Sequence[Index], strides: Sequence[Index]) -> Tensor:
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def _moved_to(self, indices: Sequence[Index]) -> Tensor:
        origin = self.builder.let(self.offset(*indices), f"{self.buffer.name}_at")
        return replace(self, origin=origin)

    def _start(self, indices: Sequence[Index], active: int) -> Index:
        """The offset of `active` adjacent elements. Clamping protects only the first of them."""
        for index, stride in zip(indices, self.strides, strict=False):
            if _is_data(index) and isinstance(stride, int) and 0 < stride < active:
                raise TypeError(
                    f"a vector of {self.buffer.name} cannot run along an axis indexed by data: "
                    "gather it with a vector of indices"
                )
        return self.offset(*indices)

    def _gather(self, indices: Sequence[Index], lanes: int, active: int) -> Expr:
        """Load lane by lane, each from its own lane of the indices that are vectors."""
        bound = [self.builder.let(index, "index") for index in indices]
        loads = [self.load(*(_lane(index, lane) for index in bound)) for lane in range(active)]
        return vector([*loads, *[constant(0, dtype=self.dtype)] * (lanes - active)])


def _is_data(index: Index) -> TypeGuard[Expr]:
    return isinstance(index, Expr) and index.type != INDEX


def _lane(index: Index, lane: int) -> Index:
    return shuffle([lane], index) if _is_data(index) and index.type.lanes > 1 else index


def _row_major(shape: Sequence[Index]) -> tuple[Index, ...]:
    strides: list[Index] = []
    stride: Index = 1
    for extent in reversed(shape):
        strides.insert(0, stride)
        stride = stride * extent
    return tuple(strides)


def _active(active: int | None, lanes: int) -> int:
    if active is not None and active < 1:
        raise ValueError(f"at least one lane must be active, not {active}")
    return lanes if active is None else min(active, lanes)
