"""Finds the workloads of a model."""

from collections.abc import Mapping, Sequence

from tuner.compiler.graph import Graph
from tuner.compiler.inference import workloads_at
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.nodes import Node
from tuner.compiler.optimise import ModelLike, optimise
from tuner.compiler.passes.allow_tf32 import check_tf32
from tuner.compiler.passes.fuse_chains import find_chains, with_chains
from tuner.compiler.passes.fuse_elementwise import fuse_elementwise
from tuner.compiler.scheduler import tuned_as
from tuner.core.errors import ModelError
from tuner.core.target import ResolvedTarget, TargetLike
from tuner.core.tensor_type import Sizes
from tuner.logs import LogLike, open_log
from tuner.ops.workload import Workload
from tuner.runtime.devices import resolve
from tuner.templates.catalog import Catalog


def workloads(
    model: ModelLike,
    target: TargetLike = "cpu",
    *,
    sizes: Sequence[int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    db: LogLike = None,
    fallback: str | None = None,
    weights: str | None = None,
    tf32: bool = False,
) -> list[Workload]:
    """What there is to tune in a model, each as often as it is used.

    `sizes` are the typical values of an unknown batch. `shapes` gives a typical shape for some
    inputs, which an image of unknown height and width needs. The rest is as for `compile`.
    """
    with open_log(db) as log:
        resolved = resolve(target, log)
    check_tf32(tf32, resolved)
    graph = optimise(model, fallback, weights=weights, tf32=tf32)
    return tunable_workloads(graph, ModelInputs(graph, sizes, shapes), resolved)


def tunable_workloads(
    graph: Graph, model_inputs: ModelInputs, target: ResolvedTarget
) -> list[Workload]:
    """As `workloads`, for a graph that has been optimised."""
    return tunable_at(graph, model_inputs, target, [model_inputs.typical()])[0]


def tunable_at(
    graph: Graph,
    model_inputs: ModelInputs,
    target: ResolvedTarget,
    groups: Sequence[Sequence[Sizes]],
) -> list[list[Workload]]:
    """Return what there is to tune at each of some groups of the model's typical sizes."""
    model_inputs.require_shapes("tuning")
    graph = with_chains(graph, find_chains(graph, target))
    fuse_elementwise(graph)  # a GPU tunes the kernels that come of it
    found = [
        [
            tuned_as(w)
            for each in typical_workloads(graph, model_inputs, group).values()
            for w in each
        ]
        for group in groups
    ]
    catalogs = filter(None, (Catalog.if_any(workload, target) for workload in set().union(*found)))
    tunable = {catalog.workload for catalog in catalogs if catalog.space.size > 1}
    return [[workload for workload in each if workload in tunable] for each in found]


def typical_workloads(
    graph: Graph, model_inputs: ModelInputs, typical: Sequence[Sizes]
) -> dict[Node, list[Workload]]:
    """Those with something to compute. A default size that the graph cannot take is passed over."""
    found: dict[Node, list[Workload]] = {node: [] for node in graph.nodes}
    for sizes in typical:
        try:
            for node, workload in workloads_at(graph.nodes, graph.inputs, sizes).items():
                if needs_kernel(workload):
                    found.setdefault(node, []).append(workload)
        except ModelError:
            if model_inputs.is_static or any(model_inputs.given.values()):
                raise
    # A node that was unfused at every one of these shapes has given way to its parts.
    return {n: w for n, w in found.items() if w or not (n.may_unfuse and n.unfused[0] in found)}


def needs_kernel(workload: Workload) -> bool:
    has_empty_input = any(0 in tensor.shape for tensor in workload.input_types.values())
    can_run = workload.fields.takes_empty_inputs or not has_empty_input
    return can_run and not (workload.fields.is_view or workload.is_empty)
