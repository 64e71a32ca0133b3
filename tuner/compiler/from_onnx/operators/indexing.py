"""Operators that read or write by index, or make their result from positions."""

import math
from functools import partial
from typing import Any

from tuner.compiler.from_onnx.site import Converter, Site, UnsupportedError, dtype_of
from tuner.compiler.nodes import Value
from tuner.core import dims
from tuner.core.bounds import bounds_of
from tuner.core.dims import Dim
from tuner.core.dtypes import INT64
from tuner.core.fields import axis_of


def _scatter(op: str, s: Site) -> Any:
    if s.get("reduction") == "mean":
        raise UnsupportedError("the reduction mean")
    options = {"axis": s.get("axis"), "reduction": s.get("reduction")}
    return s.apply(op, s[0], s.cast(s[1], INT64), s[2], **options)


def _range(s: Site) -> Any:
    start, limit, delta = map(s.scalar, ("start", "limit", "delta"), range(3))
    if isinstance(delta, Dim):
        raise UnsupportedError("delta known only at run time")
    if isinstance(delta, float):
        count = math.ceil((limit - start) / delta)
    else:
        count = (limit - start + delta - (1 if delta > 0 else -1)) // delta
    count = count if bounds_of(count).low >= 0 else dims.maximum(count, 0)
    y = s.cast(s.positions(count), s[2].dtype)
    y = y if delta == 1 else s.apply("multiply", y, s.view(s[2]))
    return y if start == 0 else s.apply("add", y, s.view(s[0]))


def _diagonals(s: Site, x: Value) -> Any:
    """For each place in x's last two axes, its column less its row."""
    rows, columns = x.shape[-2:]
    return s.apply("subtract", s.positions(columns), s.view(s.positions(rows), rows, 1))


def _triangle(s: Site) -> Any:
    pair = s.view(s[1]) if s.has(1) else 0, _diagonals(s, s[0])
    is_kept = s.apply("tuner.less_equal", *(pair if s.get("upper", 1) else pair[::-1]))
    return s.apply("tuner.where", is_kept, s[0], 0)


def _eye(s: Site) -> Any:
    is_one = s.apply("tuner.equal", _diagonals(s, s[0]), s.get("k", 0))
    return s.cast(is_one, dtype_of(s.get("dtype")) if s.get("dtype") else s[0].dtype)


def is_hot(s: Site, indices: Value, depth: dims.Size, axis: int) -> Any:
    """Return a one-hot mask of some indices, along a new axis."""
    before, after = indices.shape[:axis], indices.shape[axis:]
    places = s.view(s.positions(depth), depth, *[1] * len(after))
    return s.apply("tuner.equal", s.view(indices, *before, 1, *after), places)


def _one_hot(s: Site) -> Any:
    depth, indices = s.scalar("depth", 1), s.cast(s[0], INT64)
    wrapped = s.apply("add", indices, s.view(s.cast(s[1], INT64)))
    indices = s.apply("tuner.where", s.apply("tuner.less", indices, 0), wrapped, indices)
    axis = axis_of((*indices.shape, 1), s.get("axis", -1))
    off, on = s.apply("split", s[2], parts=2)
    hot = is_hot(s, indices, depth if isinstance(depth, Dim) else int(depth), axis)
    return s.apply("tuner.where", hot, on, off)


def _top_k(s: Site) -> Any:
    options = {"axis": s.get("axis"), "largest": bool(s.get("largest", 1))}
    return s.apply("tuner.top_k", s[0], count=s.scalar("k", 1), **options)


def _roi_align(s: Site) -> Any:
    if s.get("mode", "avg") != "avg":
        raise UnsupportedError("the mode max")
    centres = s.get("coordinate_transformation_mode", "half_pixel" if s.opset >= 16 else "")
    return s.apply(
        "roi_align",
        s[0],
        s[1],
        s[2],
        output_size=[s.get("output_height", 1), s.get("output_width", 1)],
        scale=s.get("spatial_scale"),
        samples=s.get("sampling_ratio", 0) if s.get("sampling_ratio", 0) > 0 else 0,
        aligned=centres == "half_pixel",
    )


OPERATORS: dict[str, Converter] = {
    "EyeLike": _eye,
    "Gather": lambda s: s.apply("tuner.gather", s[0], s[1], axis=s.get("axis")),
    "GatherElements": lambda s: s.apply("tuner.gather_elements", s[0], s[1], axis=s.get("axis")),
    "GatherND": lambda s: s.apply("tuner.gather_nd", s[0], s[1], batch_axes=s.get("batch_dims")),
    "OneHot": _one_hot,
    "Range": _range,
    "RoiAlign": _roi_align,
    "Scatter": partial(_scatter, "tuner.scatter_elements"),
    "ScatterElements": partial(_scatter, "tuner.scatter_elements"),
    "ScatterND": partial(_scatter, "tuner.scatter_nd"),
    "TopK": _top_k,
    "Trilu": _triangle,
}
