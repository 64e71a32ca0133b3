"""dense(x, w, b) + c   ->   dense(x, w, b + c), for a constant with a value for each channel."""

from dataclasses import replace

from tuner.compiler.nodes import Node
from tuner.compiler.passes.fold_batch_norm import per_channel
from tuner.compiler.passes.rewriting import constant


def fuse_bias(first: Node, second: Node) -> Node | None:
    shift = per_channel(first, second) if second.op == "add" else None
    if shift is None:
        return None
    bias = constant("bias", shift + first.inputs[2].data if first.inputs[2:] else shift)
    attributes = first.attributes | {"bias": True}
    return replace(first, inputs=(*first.inputs[:2], bias), attributes=attributes)
