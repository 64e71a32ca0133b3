"""conv(x, w, b) + r   ->   conv(x, w, b, r), which spares a trip of the sums through memory."""

from dataclasses import replace

from tuner.compiler.nodes import Node
from tuner.compiler.passes.rewriting import attribute, channel_axis, is_linear, other_operand
from tuner.core.fields import UNKNOWN


def fuse_residual(first: Node, second: Node) -> Node | None:
    if second.op != "add" or not is_linear(first):
        return None
    residual, shape = other_operand(second, first.output), first.output.shape
    if residual.shape != shape or channel_axis(first) != len(shape) - 1:
        return None
    if shape[0] == UNKNOWN and residual.shape[0] is not shape[0]:  # one batch might broadcast
        return None
    attributes = {"residual": True, "activation": attribute(second, "activation")}
    return replace(
        first,
        inputs=(*first.inputs, residual),
        attributes=first.attributes | attributes,
        may_unfuse=UNKNOWN in shape,
    )
