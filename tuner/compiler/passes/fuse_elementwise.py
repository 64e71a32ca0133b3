"""Turns chains of element-wise ops into layers' epilogues, and the rest into `fused` kernels.

    dense(x, w) -> divide -> erf -> add -> multiply     ->   dense(x, w, ..., epilogue=...)
    mean -> subtract -> multiply -> mean -> ...         ->   fused(..., steps=...)

Neither changes what is tuned: a layer with an epilogue runs the schedule of the layer alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriting import channel_axis
from tuner.core.dims import names_in
from tuner.core.dtypes import FLOAT32
from tuner.ops.elementwise import Elementwise
from tuner.ops.registry import find_op
from tuner.ops.steps import MOST_STEPS, Step, StepOp, Steps
from tuner.templates.formulas.choices import defined_op

_LAYERS = ("dense", "group_conv2d", "tuner.conv1d")
_LONGEST_EPILOGUE = 12  # steps, each of which is written out for every vector of a tile
_OF_SHAPES = ("input", "shapes")

_Users = Mapping[Value, set[Node | None]]  # None is the caller


def fuse_elementwise(graph: Graph) -> None:
    steps = {node: step for node in graph.nodes if (step := _step(node))}
    _fuse_epilogues(graph, steps)
    _fuse_chains(graph, steps)


def _step(node: Node) -> Step | None:
    """Return a node as a step with canonical attributes and no operands, if it can be fused."""
    op = defined_op(node.op)
    is_float = all(value.dtype == FLOAT32 for value in (*node.inputs, *node.outputs))
    if op and issubclass(op, StepOp) and is_float and _fits_at_all_sizes(node):
        with suppress(ValueError):
            fields = Step(node.op, (), node.attributes).at_ranks(node.inputs).identity()
            return Step(node.op, (), {n: fields[n] for n in fields if n not in _OF_SHAPES})
    return None


def _fits_at_all_sizes(node: Node) -> bool:
    """A node that a call's sizes may not fit stays apart, so that the error can name it."""
    shapes = (value.shape for value in node.inputs if len(node.inputs) > 1)
    pairs = (zip(shape[::-1], node.output.shape[::-1], strict=False) for shape in shapes)
    is_certain = all(own in (1, whole) for each in pairs for own, whole in each)
    return is_certain and not names_in(node.attributes)


def _fuse_epilogues(graph: Graph, steps: Mapping[Node, Step]) -> None:
    users, order = _users(graph), {node: place for place, node in enumerate(graph.nodes)}
    free = {node: order[node] for node in steps if issubclass(find_op(node.op), Elementwise)}
    replaced: dict[Node, list[Node]] = {}
    for layer in filter(_takes_epilogue, graph.nodes):
        view = _view_after(layer, users)
        result = (view or layer).output
        if chain := _epilogue(result, users, free):
            text, inputs = _as_steps(chain, steps, [result])
            replaced |= {node: [] for node in (layer, *chain, *filter(None, [view]))}
            replaced[chain[-1]] = _with_epilogue(layer, view, text, inputs[1:], chain[-1].output)
            free = {node: place for node, place in free.items() if node not in chain}
    graph.nodes = [part for node in graph.nodes for part in replaced.get(node, [node])]


def _takes_epilogue(node: Node) -> bool:
    if node.op not in _LAYERS or node.may_unfuse or node.attributes.get("epilogue"):
        return False
    return channel_axis(node) == len(node.output.shape) - 1


def _view_after(layer: Node, users: _Users) -> Node | None:
    """A reshape that keeps the channels, if nothing else reads the layer."""
    user, *others = users[layer.output] or [None]
    if not user or others or user.op != "reshape" or user.inputs[0] is not layer.output:
        return None
    return user if user.output.shape[-1:] == layer.output.shape[-1:] else None


def _epilogue(result: Value, users: _Users, free: Mapping[Node, int]) -> list[Node]:
    """The longest chain after a layer's result from which only its own last result escapes."""
    made, chain, longest = [result], list[Node](), list[Node]()
    while len(chain) < _LONGEST_EPILOGUE:
        waiting = {user for value in made for user in users[value]}.difference(chain)
        node = min((n for n in waiting if n and n in free), key=free.__getitem__, default=None)
        if node is None or node.output.shape != result.shape:
            break
        if not all(value in made or _is_operand(value, result) for value in node.inputs):
            break
        chain.append(node)
        if all(users[value] <= {*chain} for value in made):
            longest = [*chain]
        made.append(node.output)
    return longest


def _is_operand(value: Value, result: Value) -> bool:
    """Whether it holds one value, one for each channel, or one for each element."""
    *leading, last = 1, *value.shape
    return value.shape == result.shape or ({*leading} <= {1} and last in (1, result.shape[-1]))


def _with_epilogue(
    layer: Node, view: Node | None, text: str, operands: Sequence[Value], result: Value
) -> list[Node]:
    """The layer, and views that give it its operands and its result their shapes."""
    views, own = [], layer.output.type
    for value in operands:
        is_whole = value.shape == result.shape
        shape = own.shape if is_whole else tuple(n for n in value.shape if n != 1)
        shaped = Value(value.name, replace(own, shape=shape))
        views.append(Node("reshape", (value,), (shaped,), {"to": shape}, value.name))
    needed = [node for node in views if node.output.shape != node.inputs[0].shape]
    inputs = (node.output if node in needed else node.inputs[0] for node in views)
    output = Value(layer.name, own) if view else result
    attributes = layer.attributes | {"epilogue": text}
    fused = Node(layer.op, (*layer.inputs, *inputs), (output,), attributes, layer.name)
    after = [replace(view, inputs=(output, *view.inputs[1:]), outputs=(result,))] if view else []
    return [*needed, fused, *after]


def _fuse_chains(graph: Graph, steps: Mapping[Node, Step]) -> None:
    """Fuse chains of element-wise nodes.

    From the last node back, each joins the group that alone uses its result.
    """
    users, groups = _users(graph), dict[Node | None, list[Node]]()
    for node in reversed([node for node in graph.nodes if node in steps]):
        first, *others = (groups.get(user) for user in users[node.output] or [None])
        is_inner = first and len(first) < MOST_STEPS and all(other is first for other in others)
        groups[node] = first if first and is_inner else []
        groups[node].insert(0, node)
    nodes = []
    for node in graph.nodes:
        if len(group := groups.get(node, [node])) == 1:
            nodes.append(node)
        elif node is group[-1]:
            text, inputs = _as_steps(group, steps, [])
            nodes.append(Node("tuner.fused", (*inputs,), node.outputs, {"steps": text}, node.name))
    graph.nodes = nodes


def _as_steps(
    chain: Sequence[Node], steps: Mapping[Node, Step], first: Iterable[Value]
) -> tuple[str, list[Value]]:
    """The chain as text, and its inputs."""
    names = {node.output: f"t{number}" for number, node in enumerate(chain)}
    read = (value for node in chain for value in node.inputs if value not in names)
    inputs = [*dict.fromkeys([*first, *read])]
    names |= {value: f"x{number}" for number, value in enumerate(inputs)}
    own = (steps[n]._replace(operands=tuple(names[v] for v in n.inputs)) for n in chain)
    return str(Steps(tuple(own))), inputs


def _users(graph: Graph) -> _Users:
    users: dict[Value, set[Node | None]] = defaultdict(set)
    for value in graph.outputs:
        users[value].add(None)
    for node in graph.nodes:
        for value in node.inputs:
            users[value].add(node)
    return users
