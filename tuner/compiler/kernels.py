"""Builds a model's kernels, and chooses among them for a call's sizes."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from tuner.codegen.signature import PackerSignature, Signature
from tuner.compiler.nodes import Node
from tuner.compiler.plan import kernel_sizes
from tuner.compiler.scheduler import Choice, Scheduler
from tuner.compiler.weights import PackedWeight, Weights
from tuner.core.dims import Dim, Size, names_in
from tuner.core.errors import ArrayError
from tuner.core.tensor_type import TensorType
from tuner.ops.registry import find_op
from tuner.ops.shaped import MovingOp
from tuner.ops.workload import Workload
from tuner.runtime.loading import load_kernel
from tuner.runtime.module import Module
from tuner.schedule import Schedule
from tuner.templates.catalog import Catalog

# Models share code: a transformer's layers, or one model before and after its weights change.
_modules: WeakValueDictionary[Hashable, Module] = WeakValueDictionary()


@dataclass(frozen=True)
class NodeKernel:
    """One that `is_general` takes all of its node's symbolic sizes at run time."""

    workload: Workload  # at the typical sizes
    schedule: Schedule
    module: Any  # the device's own `Module`
    packed: dict[PackerSignature, PackedWeight]
    is_tunable: bool
    is_general: bool


def nearest(kernels: Sequence[NodeKernel], workload: Workload) -> int | None:
    """The number of the kernel whose typical sizes are nearest, among those that fit a workload."""
    distances = (_distance(k.module.signature, k.workload, workload) for k in kernels)
    fits = [(distance, number) for number, distance in enumerate(distances) if distance]
    return min(fits)[1] if fits else None


class KernelBuilder:
    """Builds nodes' kernels. It keeps none alive, so one that a model drops is freed."""

    def __init__(self, scheduler: Scheduler, weights: Weights[Any]) -> None:
        self._scheduler, self._weights = scheduler, weights

    def build(
        self, wanted: Mapping[Node, Sequence[Workload]], last_time: frozenset[Node] = frozenset()
    ) -> dict[Node, list[NodeKernel]]:
        """A kernel for each workload that a template can compute, with one look-up.

        A node that is built for the `last_time` lets go of its weights as soon as they are packed,
        provided that one of its kernels fits every call.
        """
        wanted = {node: () if is_left_to_numpy(node) else each for node, each in wanted.items()}
        choices = self._scheduler.choose_for_nodes(w for each in wanted.values() for w in each)
        built = {}
        for node, each in wanted.items():
            listed = [workload for workload in dict.fromkeys(each) if workload in choices]
            by_workload: dict[Workload, NodeKernel] = {}
            # A wide tile reads narrow panels at full speed, so the narrowest packs first.
            for workload in sorted(
                listed, key=lambda w: (_panel_width(choices[w]), -listed.index(w))
            ):
                has_general = any(kernel.is_general for kernel in by_workload.values())
                if not (has_general and _takes_any_shape(choices[workload])):
                    by_workload[workload] = self._kernel(node, *choices[workload])
            kernels = built[node] = [by_workload[w] for w in listed if w in by_workload]
            if node in last_time and any(kernel.is_general for kernel in kernels):
                self._release(node, kernels)
        return built

    def has_template(self, node: Node, workload: Workload) -> bool:
        target = self._scheduler.target
        return not is_left_to_numpy(node) and Catalog.if_any(workload, target) is not None

    def _kernel(self, node: Node, catalog: Catalog, schedule: Schedule) -> NodeKernel:
        config, (inputs, outputs, is_general) = (
            schedule.config,
            kernel_types(node, catalog, schedule),
        )
        if catalog.packing(config):
            config = catalog.packed_like(config, self._weights.packing_of(node))
        device = catalog.target, catalog.target.ordinal  # two GPUs of one model are equal targets
        key = catalog.workload, device, repr(config), *inputs.values(), *outputs.values()
        if (module := _modules.get(key)) is None:
            module = _modules[key] = load_kernel(catalog, config, inputs, outputs)
        values = dict(zip(module.signature.inputs.values(), node.inputs, strict=True))
        packed = {
            packer: self._weights.packed(value, module, packer, catalog.packing(config))
            for packer in module.signature.packers
            if (value := values[packer.source]) in self._weights.values
        }
        for buffer in module.signature.run_buffers:
            if values.get(buffer) in self._weights.values:
                self._weights.plain(values[buffer])  # any copy is made now, and not in a call
        return NodeKernel(
            catalog.workload, schedule, module, packed, catalog.space.size > 1, is_general
        )

    def _release(self, node: Node, kernels: Sequence[NodeKernel]) -> None:
        read_plainly = set()
        for kernel in kernels:
            sources = {packer.source for packer in kernel.packed}
            buffers = zip(kernel.module.signature.inputs.values(), node.inputs, strict=True)
            read_plainly |= {value for buffer, value in buffers if buffer not in sources}
        self._weights.release(set(node.inputs) - read_plainly)


def _has_sizes_in_its_code(node: Node) -> bool:
    return bool(names_in(find_op(node.op).compiled_in(node.attributes)))


def is_left_to_numpy(node: Node) -> bool:
    """Whether a node only moves elements, and would need a new kernel for each value of a size.

    NumPy is then quicker than compiling.
    """
    return issubclass(find_op(node.op), MovingOp) and _has_sizes_in_its_code(node)


@lru_cache(maxsize=4096)
def _distance(kernel: Signature, typical: Workload, actual: Workload) -> float | None:
    """The product of each size's ratio to its typical value. None if the kernel does not fit."""
    try:
        sides = [kernel_sizes(kernel, workload) for workload in (typical, actual)]
    except ArrayError:
        return None
    pairs = ([max(sizes[name], 1) for sizes in sides] for name in kernel.sizes)
    return math.prod(max(pair) / min(pair) for pair in pairs)


def _panel_width(choice: Choice) -> int:
    catalog, schedule = choice
    return int(catalog.packing(schedule.config).get("width", 0))


def _takes_any_shape(choice: Choice) -> bool:
    """Whether one kernel is as good as another for every typical size."""
    catalog, schedule = choice
    return catalog.space.size == 1 and catalog.templates[schedule.config.template].any_shape


def kernel_types(
    node: Node, catalog: Catalog, schedule: Schedule
) -> tuple[dict[str, TensorType], dict[str, TensorType], bool]:
    """A kernel's inputs and outputs, and whether they leave all the node's sizes open.

    Each symbolic extent that the template can take at run time becomes a size of the kernel, so
    extents that are equal in the graph are equal in the kernel. The others are compiled in.
    """
    template, workload = catalog.templates[schedule.config.template], catalog.workload
    sizes: dict[Size, Dim] = {}
    is_general = True

    def extent(symbolic: Size, typical: Size, axis: int) -> Size:
        nonlocal is_general
        if isinstance(symbolic, int):
            return typical
        if template.any_shape or (template.any_size and axis == 0):
            return sizes.setdefault(symbolic, Dim(f"n{len(sizes)}"))
        is_general = False
        return typical

    inputs, outputs = (
        {
            name: TensorType([*map(extent, value.shape, tensor.shape, count())], tensor.dtype)
            for (name, tensor), value in zip(tensors.items(), values, strict=True)
        }
        for tensors, values in (
            (workload.input_types, node.inputs),
            (workload.output_types, node.outputs),
        )
    )
    if sizes and not template.takes_sizes(inputs):
        return workload.input_types, workload.output_types, False
    return inputs, outputs, is_general and not _has_sizes_in_its_code(node)
