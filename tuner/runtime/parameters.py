"""The inputs that a kernel's caller must still give, and the values that they may have."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tuner.codegen.signature import Signature
from tuner.core.dims import Dim, is_known, names_in
from tuner.core.errors import ArrayError, WorkloadError
from tuner.core.op import Array
from tuner.core.tensor_type import Sizes, TensorType
from tuner.ops.workload import Workload
from tuner.runtime.arguments import check_indices


@dataclass(frozen=True)
class Parameters:
    """The inputs of a kernel's call.

    `types` has the inputs that are not bound, in calling order.

    `bound_indices` has a copy of each bound input that indexes a table of run-time size.
    """

    workload: Workload
    types: dict[str, TensorType]
    bound_indices: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, workload: Workload) -> "Parameters":
        inputs, outputs = workload.fields.input_types(), workload.fields.output_types()
        used = names_in([tensor.shape for tensor in (*inputs.values(), *outputs.values())])
        if unreadable := used - _readable_sizes(inputs.values()):
            problem = f"no input of {workload.op} has an axis that is just {min(unreadable)}"
            raise WorkloadError("op", f"{problem}, so a call cannot tell that size")
        return cls(workload, inputs)

    @cached_property
    def first_input_has_every_size(self) -> bool:
        tensors = list(self.types.values())
        return _readable_sizes(tensors[:1]) == _readable_sizes(tensors)

    def bind(self, arrays: Mapping[str, Any], on_host: Callable[[Any], Array]) -> "Parameters":
        """Return the parameters that these inputs leave, having checked any indices among them."""
        indices = dict(self.bound_indices)
        for name in arrays.keys() & self._typical_ranges[0].keys():
            array = on_host(arrays[name])
            if self.workload.is_dynamic:
                indices[name] = array.copy()
            if len({ranges[name] for ranges in self._typical_ranges}) == 1:
                check_indices(name, array, self._typical_ranges[0][name])
        types = {name: tensor for name, tensor in self.types.items() if name not in arrays}
        return replace(self, types=types, bound_indices=indices)

    def index_ranges(self, sizes: Sizes) -> dict[str, range]:
        """Return the ranges of a call's index inputs, having checked the bound ones."""
        if not self._typical_ranges[0]:
            return {}
        workload = self.workload.with_size(sizes["?"]) if "?" in sizes else self.workload
        ranges = workload.fields.index_ranges()
        for name, array in self.bound_indices.items():
            check_indices(name, array, ranges[name])
        return {name: allowed for name, allowed in ranges.items() if name in self.types}

    def check_extents(self, signature: Signature, sizes: Sizes) -> None:
        """Refuse sizes that would give one of the kernel's buffers a negative extent."""
        for buffer in signature.buffers if sizes else ():
            if buffer.role != "input" and min(shape := buffer.type.extents(sizes), default=0) < 0:
                inputs = (name for name, tensor in self.types.items() if not is_known(tensor.shape))
                problem = f"{buffer.name} would have shape {shape}"
                raise ArrayError(f"too small a size in {' or '.join(inputs)}: {problem}")

    @cached_property
    def _typical_ranges(self) -> list[dict[str, range]]:
        """The index ranges at two sizes, which differ for a table whose size is the "?"."""
        workload = self.workload
        if not workload.is_dynamic:
            return [workload.fields.index_ranges()]
        size = workload.sizes[-1]
        return [workload.with_size(n).fields.index_ranges() for n in (size, 2 * size)]


def _readable_sizes(tensors: Iterable[TensorType]) -> set[str]:
    """Return the run-time sizes that are an axis by themselves, and so can be read off a shape."""
    axes = (size for tensor in tensors for size in tensor.shape if isinstance(size, Dim))
    return {name for size in axes if (name := size.name)}
