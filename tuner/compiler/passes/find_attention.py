"""softmax(q @ k * scale + mask) @ v   ->   attention(q, transpose(k), v, mask).

Masks may be added or selected, in any number, and the heads may be merged with the batch along the
way. `fold_attention_views` then takes in the transposes and the other scales.
"""

import math
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriter import Rewriter, scalar_of, scaled_operand
from tuner.compiler.passes.rewriting import attribute
from tuner.core.dims import Size
from tuner.core.errors import ModelError

_DEEPEST = 10  # nodes between the product and the softmax
_SWAMPING = -1e30  # adding so little to a score is the same as putting it in the score's place

_Leading = tuple[Size, ...]  # the axes before a matrix's two


class _Mask(NamedTuple):
    """A mask that is added to the scores, or else one that replaces hidden scores with `fill`."""

    value: Value
    leading: _Leading  # of the scores that it is applied to
    fill: float | None = None
    hides_where: bool = False


class _Scores(NamedTuple):
    product: Node
    scale: float = 1.0
    masks: tuple[_Mask, ...] = ()
    is_reshaped: bool = False


def find_attention(r: Rewriter, node: Node) -> Value | None:
    if node.op != "matmul":
        return None
    weights, value = node.inputs
    softmax, zero_rows = _softmax_of(r, weights)
    if not softmax or not (scores := _scores_of(r, softmax.inputs[0], _DEEPEST)):
        return None
    query, key = scores.product.inputs
    if {len(x.shape) for x in (query, key, value, weights)} not in ({3}, {4}):
        return None
    heads = _batch_and_heads(r, query, scores)
    operands = [_with_heads(r, x, query, heads) for x in (query, key, value)]
    masks = [_of_rank_four(r, mask, heads, scores.is_reshaped) for mask in scores.masks]
    if None in operands or None in masks or softmax.output.shape[-2:] != weights.shape[-2:]:
        return None
    q, k, v = filter(None, operands)
    if (joined := _joined(r, [*filter(None, masks)], (q.shape[2], k.shape[3]))) is None:
        return None
    mask, options = joined
    with suppress(ModelError):  # the operands broadcast in a way that attention does not take
        k = r.apply("transpose", k, axes=(0, 1, 3, 2))
        options |= {"scale": scores.scale, "zero_rows": zero_rows}
        y = r.apply("tuner.attention", q, k, v, *mask, **options)
        is_broadcast = any(
            isinstance(whole, int) and own != whole
            for own, whole in zip((*query.shape[:-1], v.shape[3]), node.output.shape, strict=True)
        )
        return None if is_broadcast else y
    return None


def _softmax_of(r: Rewriter, weights: Value) -> tuple[Node | None, str]:
    """The softmax that only this product reads, and which rows a guard after it makes zero."""
    weights, zero_rows, uses = r.unviewed(weights, private=True), "none", 1
    if (guard := r.maker(weights, "tuner.where")) and r.uses(weights) == 1:
        test, (_, zero, weights) = r.maker(guard.inputs[0], "tuner.not_equal"), guard.inputs
        if not test or test.inputs != (weights, weights) or scalar_of(zero) != 0:
            return None, ""
        zero_rows, uses = "nan", 3
    softmax = r.maker(weights, "softmax")
    is_last = softmax and attribute(softmax, "axis") in (-1, len(weights.shape) - 1)
    return softmax if is_last and r.uses(weights) == uses else None, zero_rows


def _scores_of(r: Rewriter, value: Value, depth: int) -> _Scores | None:
    node = r.maker(value, "matmul", "reshape", "multiply", "divide", "add", "tuner.where")
    if node is None or not depth or r.uses(value) > 1:
        return None
    if node.op == "matmul":
        return _Scores(node)
    inner, leading = partial(_scores_of, r, depth=depth - 1), value.shape[:-2]
    if node.op == "reshape":
        found = inner(node.inputs[0]) if node.inputs[0].shape[-2:] == value.shape[-2:] else None
        return found and found._replace(is_reshaped=True)
    if scaled := scaled_operand(node):
        found = inner(scaled[0])
        return found._replace(scale=found.scale * scaled[1]) if found and not found.masks else None
    if node.op not in ("add", "tuner.where"):
        return None
    *condition, first, second = node.inputs
    for scores, other in ((first, second), (second, first)):
        fill = scalar_of(other)
        if (found := inner(scores)) and len(scores.shape) == len(value.shape):
            if not condition:
                return found._replace(masks=(*found.masks, _Mask(other, leading)))
            if fill is not None and fill < math.inf:
                mask = _Mask(condition[0], leading, fill, hides_where=scores is second)
                return found._replace(masks=(*found.masks, mask))
    return None


def _batch_and_heads(r: Rewriter, query: Value, scores: _Scores) -> _Leading:
    """Return the sizes of the batch and of the heads.

    Where the two are merged in one axis, a mask or the query's source tells them apart.
    """
    if len(query.shape) == 4:
        return query.shape[:2]
    source = (scaled_operand(r.maker(query)) or [query])[0]
    shapes = [*(mask.leading for mask in scores.masks), r.unviewed(source).shape[:-2]]
    merged = query.shape[0]
    parts = (leading for leading in shapes if len(leading) == 2 and math.prod(leading) == merged)
    return next(parts, (1, merged) if isinstance(merged, int) else (merged, 1))


def _with_heads(r: Rewriter, x: Value, query: Value, heads: _Leading) -> Value | None:
    if len(x.shape) == 4:
        return x if x.shape[:2] in (heads, (heads[0], 1)) else None
    return r.view(x, (*heads, *x.shape[1:])) if x.shape[0] == query.shape[0] else None


def _of_rank_four(r: Rewriter, mask: _Mask, heads: _Leading, is_reshaped: bool) -> _Mask | None:
    value = mask.value
    as_it_is = mask.leading == heads or (len(mask.leading) == 2 and not is_reshaped)
    while as_it_is and (expansion := r.maker(value, "broadcast")):
        value = expansion.inputs[0]
    shape = (*[1] * (len(mask.leading) + 2 - len(value.shape)), *value.shape)
    if as_it_is:
        leading = shape[:2]
    elif set(shape[:-2]) == {1} or shape[:-2] == mask.leading:
        leading = (1, 1) if set(shape[:-2]) == {1} else heads
    else:
        return None
    return mask._replace(value=r.view(value, (*leading, *shape[-2:])))


def _joined(
    r: Rewriter, masks: list[_Mask], scores: tuple[Size, Size]
) -> tuple[list[Value], dict[str, Any]] | None:
    """Attention's mask, if it needs one, and the attributes that go with it."""
    masks = [mask for mask in masks if not _hides_nothing(mask)]
    if len(masks) == 1 and _is_causal(masks[0], scores):
        return [], {"causal": True}
    if len(masks) == 1 and (fill := masks[0].fill) is not None:
        seen = masks[0].value
        seen = r.apply("tuner.bitwise_xor", seen, np.True_) if masks[0].hides_where else seen
        return [seen], {} if fill == -math.inf else {"mask_fill": fill}
    # A selection that comes after another mask wipes that out, which a sum would not.
    fills = [(n, mask.fill) for n, mask in enumerate(masks) if mask.fill is not None]
    if any(fill > _SWAMPING or (n and fill > -math.inf) for n, fill in fills):
        return None
    addends = [_as_addend(r, mask) for mask in masks]
    return [reduce(partial(r.apply, "add"), addends)] if addends else [], {}


def _as_addend(r: Rewriter, mask: _Mask) -> Value:
    if mask.fill is None:
        return mask.value
    sides = (mask.fill, 0.0) if mask.hides_where else (0.0, mask.fill)
    return r.apply("tuner.where", mask.value, *map(np.asarray, sides))


def _hides_nothing(mask: _Mask) -> bool:
    data = mask.value.data
    return data is not None and not (data if mask.fill is None else data == mask.hides_where).any()


def _is_causal(mask: _Mask, scores: tuple[Size, Size]) -> bool:
    data = mask.value.data
    if data is None or data.shape[2:] != scores or data.shape[2] > data.shape[3]:
        return False
    queries, keys = data.shape[2:]
    is_seen = np.tri(queries, keys, keys - queries, dtype=bool)
    if mask.fill is None:
        return bool(np.where(is_seen, data == 0, data <= _SWAMPING).all())
    return mask.fill <= _SWAMPING and bool((is_seen != (data == mask.hides_where)).all())
