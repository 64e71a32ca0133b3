"""NumPy's broadcasting, for formulas whose sizes may be known only at run time."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tuner.core import dims
from tuner.core.dims import Dim
from tuner.ops.formulas import functions as f
from tuner.ops.formulas.values import Tensor, Value, as_extent, as_size


def joint_shape(*shapes: Sequence[Any]) -> list[Any]:
    """Return the broadcast of shapes that are known to be compatible."""
    rank, result = max(map(len, shapes)), []
    for extents in zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True):
        sizes = [size for size in map(as_size, extents) if size != 1]
        fixed = [size for size in sizes if isinstance(size, int)]
        result.append(as_extent(fixed[0] if fixed else reduce(dims.maximum, sizes or [1])))
    return result


def broadcast_indices(own: Sequence[Any], at: Sequence[Value], shape: Sequence[Any]) -> list[Any]:
    """Where a place in `shape` lies in a tensor of its `own` shape."""
    skipped = len(shape) - len(own)
    return [
        0 if as_size(extent) == 1 else clamped(index) if _may_repeat(extent, whole) else index
        for index, extent, whole in zip(at[skipped:], own, shape[skipped:], strict=True)
    ]


def broadcast_read(x: Tensor, at: Sequence[Value], shape: Sequence[Any]) -> Any:
    """The element of `x` at a place in `shape`."""
    indices = broadcast_indices(x.shape, at, shape)
    if not indices or not _may_repeat(x.shape[-1], shape[-1]):
        return x[tuple(indices)]
    # Along the last axis a clamped index would be read lane by lane.
    return f.where(x.shape[-1] > 1, x[(*indices[:-1], at[-1])], x[(*indices[:-1], 0)])


def clamped(index: Value) -> Value:
    """An index that counts as data, and so is held to its axis."""
    return f.cast(index, "int64")


def _may_repeat(extent: Any, whole: Any) -> bool:
    """A run-time extent that is not the result's own may turn out to be 1."""
    return isinstance(as_size(extent), Dim) and as_size(extent) != as_size(whole)
