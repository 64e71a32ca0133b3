"""Operators that combine the elements along axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tuner.compiler.from_onnx.operators.elementwise import absolute
from tuner.compiler.from_onnx.operators.indexing import is_hot
from tuner.compiler.from_onnx.site import Converter, Site
from tuner.compiler.nodes import Value
from tuner.core.dims import Dim
from tuner.core.fields import axis_of

_Step = Callable[[Site, Value], Any]


def _axes(s: Site) -> list[int]:
    shape, given = s[0].shape, s.get("axes", None, 1)
    if not given and s.get("noop_with_empty_axes"):
        return []
    return sorted({axis_of(shape, axis) for axis in given or range(len(shape))})


def _reduce(op: str, s: Site, before: _Step | None = None, after: str | None = None) -> Any:
    y = before(s, s[0]) if before else s[0]
    if axes := _axes(s):
        y = s.apply(op, y, axes=axes, keep=bool(s.get("keepdims", 1)))
    return s.apply(after, y) if after else y


def _square(s: Site, x: Value) -> Any:
    return s.apply("multiply", x, x)


def _mean(s: Site) -> Any:
    x, rank = s[0], len(s[0].shape)
    is_pool = 4 <= rank <= 5 and _axes(s) == list(range(2, rank)) and 0 not in x.shape[1:]
    if not is_pool or isinstance(x.shape[1], Dim):
        return _reduce("mean", s)
    y = s.apply("adaptive_avg_pool", x, output_size=1)
    return y if s.get("keepdims", 1) else s.reshape(y, [[0], [1]])


def _log_sum_exp(s: Site) -> Any:
    if not (axes := _axes(s)):
        return s[0]
    largest = s.apply("tuner.max", s[0], axes=axes, keep=True)
    is_finite = s.apply("tuner.less", s.apply("abs", largest), math.inf)
    shift = s.apply("tuner.where", is_finite, largest, 0)
    y = s.apply("add", _log_total(s, s.apply("subtract", s[0], shift), axes), shift)
    kept = [[axis] for axis in range(len(y.shape)) if axis not in axes]
    return y if s.get("keepdims", 1) else s.reshape(y, kept)


def _log_total(s: Site, x: Value, axes: list[int]) -> Any:
    return s.apply("log", s.apply("tuner.sum", s.apply("exp", x), axes=axes, keep=True))


def _arg_extreme(s: Site, smallest: bool) -> Any:
    axis, last = axis_of(s[0].shape, s.get("axis", 0)), bool(s.get("select_last_index"))
    y = s.apply("tuner.argmax", s[0], axis=axis, smallest=smallest, last=last)
    return s.view(y, *y.shape[:axis], 1, *y.shape[axis:]) if s.get("keepdims", 1) else y


def _cumulative_sum(s: Site) -> Any:
    options = {name: bool(s.get(name)) for name in ("exclusive", "reverse")}
    return s.apply("tuner.cumulative_sum", s[0], axis=s.scalar("axis", 1), **options)


def _along_axis(function: Callable[[Site, Value, int], Any], s: Site) -> Any:
    """Apply a function along the node's `axis`. Before opset 13, that means all axes from it on."""
    x = s[0]
    rank, axis = len(x.shape), axis_of(x.shape, s.get("axis", -1 if s.opset >= 13 else 1))
    if s.opset >= 13 or set(x.shape[axis + 1 :]) <= {1}:
        return function(s, x, axis)
    return s.view(function(s, s.reshape(x, [range(axis), range(axis, rank)]), 1), *x.shape)


def _softmax(s: Site, x: Value, axis: int) -> Any:
    return s.apply("softmax", x, axis=axis)


def _log_softmax(s: Site, x: Value, axis: int) -> Any:
    shifted = s.apply("subtract", x, s.apply("tuner.max", x, axes=[axis], keep=True))
    return s.apply("subtract", shifted, _log_total(s, shifted, [axis]))


def _hardmax(s: Site, x: Value, axis: int) -> Any:
    return s.cast(is_hot(s, s.apply("tuner.argmax", x, axis=axis), x.shape[axis], axis), x.dtype)


OPERATORS: dict[str, Converter] = {
    "ArgMax": partial(_arg_extreme, smallest=False),
    "ArgMin": partial(_arg_extreme, smallest=True),
    "CumSum": _cumulative_sum,
    "Hardmax": partial(_along_axis, _hardmax),
    "LogSoftmax": partial(_along_axis, _log_softmax),
    "ReduceL1": partial(_reduce, "tuner.sum", before=absolute),
    "ReduceL2": partial(_reduce, "tuner.sum", before=_square, after="sqrt"),
    "ReduceLogSum": partial(_reduce, "tuner.sum", after="log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": partial(_reduce, "tuner.max"),
    "ReduceMean": _mean,
    "ReduceMin": partial(_reduce, "tuner.min"),
    "ReduceProd": partial(_reduce, "tuner.product"),
    "ReduceSum": partial(_reduce, "tuner.sum"),
    "ReduceSumSquare": partial(_reduce, "tuner.sum", before=_square),
    "Softmax": partial(_along_axis, _softmax),
}
