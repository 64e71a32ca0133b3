"""Lets attention read its operands where they lie, and write its result where it is wanted.

    attention(transpose(q) * c, repeat(transpose(k)), ...)   ->   attention(q, k, ..., layout=...)

Reshapes move nothing, and a transpose only changes the order of attention's four axes in memory.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriter import Rewriter, scaled_operand
from tuner.compiler.passes.rewriting import attribute, permutation
from tuner.core.dims import Size, is_known
from tuner.core.tensor_type import TensorType
from tuner.ops.attention import AXES, layouts


class Operand(NamedTuple):
    """One of attention's operands, as it lies in memory.

    `value` holds attention's axes, of these `extents`, in the order of the `layout`.
    """

    value: Value
    layout: str
    extents: Mapping[str, Size]
    scale: float = 1.0
    first_head: int = 0

    @classmethod
    def all_of(cls, node: Node) -> list["Operand"]:
        triples = zip(node.inputs, layouts_of(node), attribute(node, "first_heads"), strict=False)
        return [
            cls(x, layout, dict(zip(layout, x.shape, strict=True)), first_head=first)
            for x, layout, first in triples
        ]


def layouts_of(node: Node) -> tuple[str, ...]:
    return layouts(attribute(node, "layout"))


def with_operands(r: Rewriter, node: Node, operands: Sequence[Operand], **changes: Any) -> Value:
    """The same attention, on other operands."""
    changes["layout"] = (*(operand.layout for operand in operands), layouts_of(node)[3])
    changes["first_heads"] = tuple(operand.first_head for operand in operands)
    views = (r.view(o.value, [o.extents[axis] for axis in o.layout]) for o in operands)
    return r.apply(node.op, *views, *node.inputs[3:], **node.attributes | changes)


def fold_operands(r: Rewriter, node: Node) -> Value | None:
    if node.op != "tuner.attention" or attribute(node, "heads"):
        return None
    given = Operand.all_of(node)
    if not is_known(sizes := [operand.extents["D"] for operand in given]) or 1 in sizes:
        return None
    query = _traced(r, given[0], may_scale=True)
    for may_repeat in (True, False):
        key, value = (_traced(r, given[n], n == 1, may_repeat) for n in (1, 2))
        if key.extents["H"] == value.extents["H"]:
            break
    usual, scale = 1 / math.sqrt(sizes[0]), attribute(node, "scale")  # type: ignore[arg-type]
    scale = (usual if scale is None else scale) * query.scale * key.scale
    changes: dict[str, Any] = {"scale": None if math.isclose(scale, usual, rel_tol=3e-7) else scale}
    operands, heads = [query, key, value], (query.extents["H"], key.extents["H"])
    if is_known(heads) and (wider := [_before_slicing(r, o) for o in operands]) != operands:
        operands, changes["heads"] = wider, heads
    return with_operands(r, node, operands, **changes)


def fold_result(r: Rewriter, node: Node) -> Value | None:
    source = r.unviewed(node.inputs[0], private=True) if node.op == "transpose" else None
    if not source or not (attention := r.maker(source, "tuner.attention")) or r.uses(source) > 1:
        return None
    *operands, layout = layouts_of(attention)
    extents = dict(zip(layout, source.shape, strict=True))
    moved = _transposed(layout, extents, node.inputs[0].shape, permutation(node))
    if not moved or moved[-1] != "D":
        return None
    attributes = attention.attributes | {"layout": (*operands, moved)}
    y = Value(source.name, TensorType([extents[axis] for axis in moved]))
    return r.add(replace(attention, outputs=(y,), attributes=attributes)).output


def _traced(r: Rewriter, operand: Operand, may_scale: bool, may_repeat: bool = False) -> Operand:
    """The operand, as far back as attention can read it."""
    found = operand
    while node := r.maker(operand.value):
        x, layout, extents, scale = node.inputs[0], operand.layout, operand.extents, operand.scale
        if node.op == "transpose":
            inverse = sorted(range(len(x.shape)), key=permutation(node).__getitem__)
            layout = _transposed(layout, extents, node.output.shape, inverse)
        elif may_scale and (scaled := scaled_operand(node)):
            x, scale = scaled[0], scale * scaled[1]
        elif may_repeat and (heads := _heads_before_repeating(node, operand)):
            extents = {**extents, "H": heads}
        elif node.op != "reshape":
            break
        if not layout:
            break
        operand = Operand(x, layout, extents, scale)
        found = operand if layout[-1] == "D" else found
    return found


def _transposed(
    layout: str, extents: Mapping[str, Size], shape: Sequence[Size], axes: Sequence[int]
) -> str:
    """The layout after a tensor of this shape is transposed. Empty, if that splits an axis."""
    remaining, groups = [axis for axis in layout if extents[axis] != 1], list[str]()
    for whole in shape:
        groups.append("")
        while math.prod(extents[axis] for axis in groups[-1]) != whole:
            if not remaining:
                return ""
            groups[-1] += remaining.pop(0)
    units = [axis for axis in AXES if extents[axis] == 1]
    return "" if remaining else "".join([*units, *(groups[axis] for axis in axes)])


def _heads_before_repeating(node: Node, operand: Operand) -> Size | None:
    """Exporters spell grouped heads by repeating each of the keys' along a new axis."""
    extents, shape = operand.extents, node.output.shape
    if node.op != "broadcast" or len(shape) != 5:
        return None
    batch, heads, times, *rest = shape
    order = [axis for axis in operand.layout if extents[axis] != 1]
    is_whole = [batch, heads * times, *rest] == [extents[axis] for axis in AXES]
    is_repeat = node.inputs[0].shape == (batch, heads, 1, *rest)
    return heads if is_whole and is_repeat and order == sorted(order, key=AXES.index) else None


def _before_slicing(r: Rewriter, operand: Operand) -> Operand:
    """The operand as some heads of a wider tensor, if it was cut from one along the last axis."""
    size, heads = list[Any](operand.extents[axis] for axis in "DH")
    node = r.maker(value := r.unviewed(operand.value), "split", "slice")
    if not node or operand.layout[2] != "H" or value.shape[-1:] != (heads * size,):
        return operand
    *rows, width = list[Any](node.inputs[0].shape)
    if tuple(rows) != value.shape[:-1] or not isinstance(width, int) or width == heads * size:
        return operand
    if node.op == "split":
        start = sum(earlier.shape[-1] for earlier in node.outputs[: node.outputs.index(value)])
    else:
        cuts = attribute(node, "slices")
        if any(step not in (None, 1) for _, _, step in cuts) or not is_known(cuts[-1][:1]):
            return operand
        start = slice(cuts[-1][0], None).indices(width)[0]
    if not isinstance(start, int) or start % size or width % size:
        return operand
    extents = {**operand.extents, "H": width // size}
    return operand._replace(value=node.inputs[0], extents=extents, first_head=start // size)
