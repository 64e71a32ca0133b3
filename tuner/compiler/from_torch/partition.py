"""Finds the largest pieces of an ATen graph that tuner can take."""

import operator
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import fx

from tuner.compiler.from_torch.operators import (
    ANCHORS,
    ATTENTION,
    EMBEDDING,
    GPU_OPERATORS,
    LINEAR,
    OPERATORS,
    TUNED,
    LeftError,
    aten,
    is_pool,
)
from tuner.compiler.from_torch.roles import is_read_in_place, second_matrix
from tuner.compiler.from_torch.translation import (
    arguments,
    dtype_of,
    example,
    memory_of,
    tensor_inputs,
    translate,
)
from tuner.compiler.from_torch.views import SPLITS, VIEWS
from tuner.core.dtypes import as_dtype
from tuner.core.errors import InputError

_NO_KERNEL = "tuner has no kernel for it"


def is_of_sequences(node: fx.Node) -> bool:
    """Whether its kernel has knobs that version 0.1 lacked."""
    is_line = node.target is aten.convolution.default and example(node).ndim == 3
    return is_line or node.target is ATTENTION


def is_new(node: fx.Node) -> bool:
    """Whether it asks for a workload that version 0.1 did not."""
    dtypes = (getattr(example(each), "dtype", None) for each in (node, *node.all_input_nodes))
    return is_of_sequences(node) or torch.bfloat16 in dtypes


def reason_to_leave(
    node: fx.Node,
    weights: Collection[fx.Node],
    own: Collection[fx.Node],
    device: str,
    is_gpu: bool,
) -> str | None:
    """Return why a node must stay in PyTorch, or None if tuner can compute it.

    `own` are the nodes that derive from the module's tensors, and `weights` those that are
    constant.
    """
    operators = GPU_OPERATORS if is_gpu else OPERATORS
    if node.target not in operators:
        return _NO_KERNEL
    if is_gpu and node.target is EMBEDDING:
        return "to check its indices would wait for the GPU"
    sources = tensor_inputs([node])
    for each in (node, *sources):
        tensor, is_index = example(each), node.target is EMBEDDING and each is node.args[1]
        is_half = tensor.dtype == torch.bfloat16 and not is_gpu
        is_usable = tensor.dtype == torch.float32 or is_half or is_index
        if not is_usable or tensor.device.type != device or tensor.layout != torch.strided:
            return f"it is on {tensor.dtype} on {tensor.device.type}"
    has_several = isinstance(node.meta["val"], tuple | list) and node.target not in SPLITS
    if has_several and any(user.args[1] for user in node.users):
        return "its further results are used"
    if node.target is aten.constant_pad_nd.default and not _pads_a_convolution(node):
        return "it pads no convolution"
    if node.target in LINEAR and (matrix := second_matrix(node)) not in weights:
        if matrix not in own:
            return "its second matrix is not a weight"
        if not is_gpu and not is_read_in_place(node):
            return "its second matrix is state, and is read in place only for few rows"
    is_convolution = not is_gpu and node.target is aten.convolution.default
    if is_convolution and node.args[1] in own and node.args[1] not in weights:
        return "its weight keeps changing"
    blank = {
        source: np.broadcast_to(
            np.zeros((), as_dtype(dtype_of(source)).numpy), example(source).shape
        )
        for source in sources
        if source in weights
    }
    try:
        translate([node], [], blank, operators)
    except (LeftError, InputError) as error:
        return str(error)
    except TypeError:  # a converter has used a symbolic size as a number
        return "an argument is known only at run time"
    return None


def had_gpu_kernel(node: fx.Node) -> bool:
    """Whether version 0.1 had a GPU kernel for a node."""
    if node.target is aten.mean.dim:
        given = arguments(node)
        return is_pool(example(given["self"]).ndim, given["dim"] or [])
    return node.target in TUNED and not is_of_sequences(node)


def aliased_views(graph: fx.Graph) -> set[fx.Node]:
    """Views of memory that the caller gets twice. A piece would give each result its own."""
    returned = Counter(map(memory_of, graph.output_node().all_input_nodes))
    return {node for node in graph.nodes if node.target in VIEWS and returned[memory_of(node)] > 1}


def pieces(nodes: Sequence[fx.Node], taken: Collection[fx.Node]) -> list[list[fx.Node]]:
    """Group the `taken` nodes into pieces, in an order in which they can run.

    Two nodes are in different pieces only if PyTorch must compute another between them.
    """
    levels: dict[fx.Node, int] = {}
    ours = {*taken, *(n for n in nodes if n.target is operator.getitem and n.args[0] in taken)}
    for node in nodes:
        sources = tensor_inputs([node]) if node in ours else node.all_input_nodes
        after = (levels[s] + (s in ours and node not in ours) for s in sources)
        levels[node] = max(after, default=0)
    groups: dict[int, list[fx.Node]] = {}
    for node in (node for node in nodes if node in ours):
        groups.setdefault(levels[node], []).append(node)
    found = (_trimmed(group) for _, group in sorted(groups.items()))
    return [piece for piece in found if piece]


def _trimmed(group: list[fx.Node]) -> list[fx.Node]:
    """What is joined to an anchor, without the views at its end, which cost PyTorch nothing."""
    members, kept = set(group), set[fx.Node]()
    reached = [node for node in group if node.target in ANCHORS]
    while reached:
        if (node := reached.pop()) in members and node not in kept:
            kept.add(node)
            reached += [*node.all_input_nodes, *node.users]
    for node in reversed(group):
        results = node.users if node.target in SPLITS else [node]
        if node.target in VIEWS and all(kept.isdisjoint(result.users) for result in results):
            kept -= {node, *results}
    return [node for node in group if node in kept]


def _pads_a_convolution(node: fx.Node) -> bool:
    is_plain = len(node.users) == 1 and not any(node.args[2:])
    return is_plain and next(iter(node.users)).target is aten.convolution.default
