"""x / sqrt(mean(x * x) + epsilon)   ->   rms_norm(x); and of x - mean(x), layer_norm(x).

The division may be a product with a reciprocal, or with a power of -1/2.
"""

from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriter import Rewriter, scalar_of
from tuner.compiler.passes.rewriting import attribute


def find_norms(r: Rewriter, node: Node) -> Value | None:
    for x, radicand in _quotients_by_roots(r, node):
        if not (offset := r.maker(radicand, "add")):
            continue
        for variance, other in (offset.inputs, offset.inputs[::-1]):
            epsilon, (squares, axis) = scalar_of(other), _averaged(r, variance)
            square = r.maker(squares, "multiply") if squares else None
            if square and square.inputs == (x, x) and epsilon is not None and 0 <= epsilon < 1:
                return _norm(r, x, axis, epsilon) if node.output.shape == x.shape else None
    return None


def _norm(r: Rewriter, x: Value, axis: int, epsilon: float) -> Value:
    centring = r.maker(x, "subtract")
    if centring and _averaged(r, centring.inputs[1]) == (centring.inputs[0], axis):
        return r.apply("tuner.layer_norm", centring.inputs[0], axis=axis, epsilon=epsilon)
    return r.apply("tuner.rms_norm", x, axis=axis, epsilon=epsilon)


def _quotients_by_roots(r: Rewriter, node: Node) -> list[tuple[Value, Value]]:
    """Each (x, y) for which the node computes x / sqrt(y)."""
    if node.op not in ("divide", "multiply") or attribute(node, "activation") != "none":
        return []
    if node.op == "divide":
        root = r.maker(node.inputs[1], "sqrt")
        return [(node.inputs[0], root.inputs[0])] if root else []
    found = []
    for x, factor in (node.inputs, node.inputs[::-1]):
        if (power := r.maker(factor, "tuner.power")) and scalar_of(power.inputs[1]) == -0.5:
            found.append((x, power.inputs[0]))
        elif reciprocal := r.maker(factor, "divide"):
            found += [
                (x, y) for one, y in _quotients_by_roots(r, reciprocal) if scalar_of(one) == 1
            ]
    return found


def _averaged(r: Rewriter, value: Value) -> tuple[Value | None, int]:
    """Return the operand and first axis of a mean that keeps its trailing axes, or (None, 0)."""
    if (mean := r.maker(value, "mean")) and attribute(mean, "keep"):
        rank = len(value.shape)
        axes = sorted(axis % rank for axis in attribute(mean, "axes"))
        if axes and axes == [*range(axes[0], rank)]:
            return mean.inputs[0], axes[0] - rank
    return None, 0
