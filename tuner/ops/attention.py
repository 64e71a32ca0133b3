"""Scaled dot-product attention: `y = softmax(query @ key.T * scale + mask) @ value`."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from tuner.core.dtypes import BOOL, DType
from tuner.core.errors import WorkloadError
from tuner.core.fields import Dims, Extent, Shape, check_elements, is_list, known, one_of
from tuner.core.op import Array, Op
from tuner.core.tensor_type import TensorType
from tuner.ops.formulas.op import TensorShape
from tuner.ops.registry import register_op

AXES = "BHSD"
"""Batch, heads, sequence, and a head's own values."""
OPERANDS = ("query", "key", "value")

_MOST_SCORES = 1 << 22  # that the reference holds at once
_TOLERANCE = 2e-5  # on `random_inputs`, whose values lie within 1 of zero


def layouts(given: Any) -> tuple[str, ...]:
    """Return the layouts of the query, the key, the value and the result."""
    names = [str(name).upper() for name in (given if is_list(given) else [given] * 4)]
    if len(names) != 4 or any(sorted(n) != sorted(AXES) or n[-1] != "D" for n in names):
        rule = "an order of B, H and S before D, such as BHSD or BSHD; or four of them"
        raise ValueError(f"must be {rule}, not {given!r}")
    return tuple(names)


class AttentionSizes(NamedTuple):
    batch: Any
    heads: Any
    kv_heads: Any
    queries: Any
    keys: Any
    head_size: Any
    value_size: Any


@register_op
class Attention(Op):
    """`key` has the shape of `query`, and `value` that of `key`, unless they are given.

    `layout` orders the axes of the three and of the result. Fewer heads of keys than of queries
    make grouped-query attention. With `heads` and `first_heads`, each operand is a run of the heads
    of a wider tensor, such as the result of one merged layer.

    The `mask` is added to the scores; or, as bool, says which keys count. The others then score
    `mask_fill`, or by default minus infinity. With `lengths`, a further input gives each sequence's
    number of keys. With `causal` a query sees no key past its own position, and with `window` no
    more than so many up to it. The last query stands at the last key; or with `align="start"` the
    first at the first; or with `starts`, a last input says where each sequence's first one stands.

    `zero_rows` says which rows are zero and not NaN: those whose every key is `masked`, as in
    PyTorch; all that would be `nan`; or `none`, as after a plain softmax.
    """

    name: ClassVar[str] = "tuner.attention"

    query: TensorShape
    key: TensorShape | None = None
    value: TensorShape | None = None
    layout: Annotated[tuple[str, ...], BeforeValidator(layouts)] = (AXES,) * 4
    heads: tuple[Extent, Extent] | None = None  # of queries, and of keys
    first_heads: Annotated[Dims, Field(min_length=3, max_length=3)] = (0, 0, 0)
    scale: FiniteFloat | None = None
    softcap: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    mask: TensorShape | None = None
    mask_dtype: Annotated[str, one_of("float32", "bool")] = "float32"
    mask_fill: FiniteFloat | None = None
    causal: bool = False
    window: Extent | None = None
    align: Annotated[str, one_of("end", "start")] = "end"
    lengths: bool = False
    starts: bool = False
    zero_rows: Annotated[str, one_of("masked", "nan", "none")] = "masked"

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        for name, shape in (self._operands() | {"mask": self.mask or self.query}).items():
            if len(shape) != 4:
                raise WorkloadError(name, f"must have 4 dimensions, not the shape {shape}")
            check_elements(name, name, shape)
        (query, key, value), sizes = self._in_order(), self.sizes()
        for name, own in (("key", key), ("value", value)):
            if own[0] != query[0]:
                raise WorkloadError(name, f"has a batch of {own[0]}, and the query of {query[0]}")
        if key[3] != query[3] or not query[3]:
            raise WorkloadError("key", f"has heads of size {key[3]}, and the query of {query[3]}")
        if value[2] != key[2] or (self.heads is None and value[1] != key[1]):
            raise WorkloadError("value", "must have as many heads and positions as the key")
        if "?" in (sizes.heads, sizes.kv_heads, sizes.queries, sizes.keys):
            raise WorkloadError("query", 'only the batch may be "?"')
        if not sizes.kv_heads or sizes.heads % sizes.kv_heads:
            raise WorkloadError("key", f"its {sizes.kv_heads} heads do not divide {sizes.heads}")
        wanted = zip(self.first_heads, (sizes.heads, sizes.kv_heads, sizes.kv_heads), strict=True)
        for (first, count), own in zip(wanted, (query, key, value), strict=True):
            if first + count > own[1]:
                raise WorkloadError(
                    "first_heads", f"{count} from {first} on do not fit in {own[1]}"
                )
        scores = sizes.batch, sizes.heads, sizes.queries, sizes.keys
        if any(own not in (whole, 1) for own, whole in zip(self.mask or (), scores, strict=False)):
            raise WorkloadError("mask", f"{self.mask} does not broadcast to the scores' {scores}")
        return self

    def sizes(self) -> AttentionSizes:
        (batch, heads, queries, size), (_, kv_heads, keys, _), value = self._in_order()
        heads, kv_heads = self.heads or (heads, kv_heads)
        return AttentionSizes(batch, heads, kv_heads, queries, keys, size, value[3])

    @property
    def factor(self) -> float:
        """What the scores are multiplied by."""
        return 1 / math.sqrt(self.query[3]) if self.scale is None else self.scale  # type: ignore[arg-type]

    @property
    def fill(self) -> float:
        """The score of a key that a bool mask hides."""
        return -math.inf if self.mask_fill is None else self.mask_fill

    def inputs(self) -> dict[str, Shape | TensorType]:
        inputs: dict[str, Shape | TensorType] = {**self._operands()}
        if self.mask:
            inputs["mask"] = TensorType(self.mask, self.mask_dtype)
        for name in (name for name in ("lengths", "starts") if getattr(self, name)):
            inputs[name] = TensorType([self.sizes().batch], "int64")
        return inputs

    def outputs(self) -> dict[str, Shape]:
        sizes = self.sizes()
        extents = sizes.batch, sizes.heads, sizes.queries, sizes.value_size
        return {"y": tuple(extents[axis] for axis in axes_of(self.layout[3]))}

    def index_bounds(self) -> dict[str, tuple[int, int]]:
        bounds = {"lengths": (0, self.sizes().keys + 1), "starts": (0, self.sizes().keys + 1)}
        return {name: bounds[name] for name in bounds if getattr(self, name)}

    def flops(self) -> int:
        batch, heads, _, queries, keys, head_size, value_size = known(self.sizes())
        hidden = min(queries, keys) * (min(queries, keys) - 1) // 2 if self.causal else 0
        return 2 * batch * heads * (queries * keys - hidden) * (head_size + value_size)

    def random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        """Scores spread over several powers of e. Most keys count, so that timing is true."""
        arrays, (batch, _, _, queries, keys, size, _) = super().random_inputs(rng), self.sizes()
        arrays["query"] *= np.float32(3 / math.sqrt(size) / (abs(self.factor) or 1))
        if self.mask:
            counts = rng.random(known(self.mask)) < 0.9
            is_bool = self.mask_dtype == BOOL.name
            arrays["mask"] = counts if is_bool else np.where(counts, arrays["mask"], -np.inf)
        lengths = (
            keys - np.arange(batch) % 2 * (keys // 4) if self.lengths else np.full(batch, keys)
        )
        given = {"lengths": lengths, "starts": np.maximum(lengths - queries, 0)}
        return arrays | {name: given[name] for name in given if name in arrays}

    def tolerance(self, expected: Array) -> Array:
        return np.full_like(expected, _TOLERANCE)

    def reference(self, query: Array, key: Array, value: Array, *others: Array) -> Array:
        sizes, given = self.sizes(), dict(zip([*self.inputs()][3:], others, strict=True))
        query, key, value = (
            array.transpose(order_of(layout))[:, first:]
            for array, layout, first in zip(
                (query, key, value), self.layout, self.first_heads, strict=False
            )
        )
        shape = sizes.batch, sizes.heads, sizes.queries
        mask = np.broadcast_to(given.get("mask", 0.0), (*shape, sizes.keys))
        lengths = given.get("lengths", np.full(sizes.batch, sizes.keys))
        aligned = lengths - sizes.queries if self.align == "end" else np.zeros_like(lengths)
        starts = given.get("starts", aligned)
        y, step = np.empty((*shape, sizes.value_size)), _MOST_SCORES // (sizes.keys + 1) + 1
        for b, head in np.ndindex(*shape[:2]):
            own, length = head // (sizes.heads // sizes.kv_heads), lengths[b]
            for first in range(0, sizes.queries, step):
                rows = slice(first, first + step)
                scores = query[b, head, rows] @ key[b, own, :length].T * self.factor
                weights = self._weights(scores, mask[b, head, rows, :length], starts[b] + first)
                y[b, head, rows] = weights @ value[b, own, :length]
                if not length and self.zero_rows == "none":
                    y[b, head, rows] = np.nan
        return y.transpose(axes_of(self.layout[3]))

    def _weights(self, scores: Array, mask: Array, position: Any) -> Array:
        """The softmax of some queries' scores. The first stands at this position."""
        ahead = np.arange(scores.shape[1]) - position - np.arange(len(scores))[:, None]
        with np.errstate(invalid="ignore"):
            scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
            scores = np.where(mask, scores, self.fill) if mask.dtype == np.bool_ else scores + mask
            if self.causal:
                scores[ahead > 0] = -np.inf
            if self.window:
                scores[ahead <= -self.window] = -np.inf
            largest = scores.max(1, keepdims=True, initial=-np.inf)
            powers = np.exp(scores - largest)
            weights = powers / powers.sum(1, keepdims=True)
        is_zero = {"masked": largest == -np.inf, "nan": np.isnan(weights), "none": False}
        return np.where(is_zero[self.zero_rows], 0, weights)

    def identity(self) -> dict[str, Any]:
        fields, (query, key, value) = super().identity(), self._operands().values()
        implied = {"key": key == query, "value": value == key}
        if len(set(self.layout)) == 1 and "layout" in fields:
            fields["layout"] = self.layout[0]
        return {name: field for name, field in fields.items() if not implied.get(name)}

    def traits(self) -> dict[str, float]:
        sizes = AttentionSizes(*known(self.sizes()))
        traits = {name: math.log2(max(size, 1)) for name, size in sizes._asdict().items()}
        return traits | {"causal": self.causal / 2, "mask": bool(self.mask) / 4}

    @classmethod
    def infer(cls, *shapes: Dims, **attributes: Any) -> dict[str, Any]:
        """A fourth input of rank 4 is the mask."""
        if len(shapes) < 3:
            raise ValueError("it takes a query, a key and a value")
        has_mask = len(shapes) > 3 and len(shapes[3]) != 1
        names = (*OPERANDS, "mask") if has_mask else OPERANDS
        return dict(zip(names, shapes, strict=False)) | attributes

    @classmethod
    def infer_dtypes(cls, *dtypes: DType | None) -> dict[str, Any]:
        return {"mask_dtype": BOOL.name} if BOOL in dtypes[3:4] else {}

    def _operands(self) -> dict[str, Shape]:
        key = self.query if self.key is None else self.key
        return {"query": self.query, "key": key, "value": key if self.value is None else self.value}

    def _in_order(self) -> list[Sequence[Any]]:
        """The operands' shapes, as BHSD."""
        pairs = zip(self._operands().values(), self.layout, strict=False)
        return [[shape[axis] for axis in order_of(layout)] for shape, layout in pairs]


def order_of(layout: str) -> list[int]:
    """The axes that transpose a tensor of this layout to BHSD."""
    return [layout.index(axis) for axis in AXES]


def axes_of(layout: str) -> list[int]:
    """The axes that transpose a BHSD tensor to this layout."""
    return [AXES.index(axis) for axis in layout]
