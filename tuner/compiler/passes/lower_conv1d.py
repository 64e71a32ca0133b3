"""conv1d(x, w)   ->   group_conv2d on an image of one row, where those templates serve better."""

from dataclasses import replace

from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriter import Rewriter
from tuner.compiler.passes.rewriting import attribute, channel_axis
from tuner.core.fields import dimensions


def lower_conv1d(r: Rewriter, node: Node, everywhere: bool = False) -> Value | None:
    """Rewrite a conv1d as a `group_conv2d`, where only that has a good kernel.

    That is for narrow groups, and for padding that depends on the length.
    """
    if node.op != "tuner.conv1d" or channel_axis(node) != 1 or attribute(node, "input_slope") != 1:
        return None
    (x, weight, *bias), groups = node.inputs, attribute(node, "groups")
    stride, padding = attribute(node, "stride"), attribute(node, "padding")
    is_grouped = groups > 1 and weight.shape[:2] != (groups, 1) and isinstance(x.shape[2], int)
    if not (everywhere or is_grouped or (isinstance(padding, str) and stride > 1)):
        return None
    if not isinstance(padding, str):
        sides = dimensions(padding)
        padding = [0, sides[0], 0, sides[-1]]
    return r.apply(
        "group_conv2d",
        *(r.view(value, (*value.shape[:2], 1, value.shape[2])) for value in (x, weight)),
        *bias,
        stride=[1, stride],
        dilation=[1, attribute(node, "dilation")],
        padding=padding,
        groups=groups,
        activation=attribute(node, "activation"),
    )


def fuse_input_slope(r: Rewriter, node: Node) -> Value | None:
    """conv1d(leaky_relu(x))   ->   conv1d(x, input_slope=...), which stages its input anyway."""
    leaky = r.maker(node.inputs[0], "leaky_relu") if node.op == "tuner.conv1d" else None
    if not leaky or attribute(node, "input_slope") != 1:
        return None
    attributes = node.attributes | {"input_slope": attribute(leaky, "alpha")}
    inputs = (*leaky.inputs, *node.inputs[1:])
    return r.add(replace(node, inputs=inputs, attributes=attributes)).output
