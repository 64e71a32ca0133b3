"""A built kernel: the thing that users call."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tuner.codegen.program import Buffer
from tuner.core.errors import ArrayError, suggest
from tuner.core.fields import UNKNOWN
from tuner.core.op import Array
from tuner.core.schedule import Schedule
from tuner.core.workload import Workload
from tuner.runtime.arguments import as_array, check_output, match_shapes, name_inputs
from tuner.runtime.cpu import CpuModule
from tuner.runtime.memory import aligned_copy, aligned_empty, shape_of


@dataclass(frozen=True)
class Variant:
    """The code for one typical size, with whatever has been bound to it."""

    size: int
    schedule: Schedule
    module: CpuModule
    bound: dict[Buffer, Array] = field(default_factory=dict)
    # Each call takes its own scratch memory from here, so threads may share a kernel.
    idle_scratch: list[tuple[int, dict[Buffer, Array]]] = field(default_factory=list)


class Kernel:
    """`kernel(x, weight)` returns the output; `out=` names an array to fill instead."""

    def __init__(self, workload: Workload, variants: Sequence[Variant]) -> None:
        self.workload = workload
        self._variants = list(variants)
        self._inputs = workload.fields.inputs()
        self._outputs = workload.fields.outputs()

    @property
    def schedule(self) -> Schedule:
        """Where the config came from; with a run-time size, that of the first typical one."""
        return self._variants[0].schedule

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs that a call must give, in order."""
        return tuple(self._inputs)

    def bind(self, /, **constants: Any) -> "Kernel":
        """A kernel that needs these inputs no more. They are copied and packed now, once."""
        for name in constants:
            if name not in self._inputs:
                raise ArrayError(
                    f"this kernel takes no input {name!r}; {suggest(name, self._inputs)}"
                )
            if UNKNOWN in self._inputs[name]:
                raise ArrayError(f"{name} has a run-time size, so it cannot be bound")
        arrays = {name: as_array(name, value) for name, value in constants.items()}
        match_shapes(self._inputs, {name: array.shape for name, array in arrays.items()})

        bound = copy.copy(self)
        bound._inputs = {name: shape for name, shape in self._inputs.items() if name not in arrays}
        bound._variants = [
            replace(variant, bound=variant.bound | _prepare(variant.module, arrays, keep=True))
            for variant in self._variants
        ]
        return bound

    def __call__(self, /, *inputs: Any, out: Any = None, **named: Any) -> Any:
        given = name_inputs(self.inputs, inputs, named)
        arrays = {name: as_array(name, value) for name, value in given.items()}
        size = match_shapes(self._inputs, {name: array.shape for name, array in arrays.items()})
        variant = min(self._variants, key=lambda v: max(v.size, size) / max(min(v.size, size), 1))
        module, buffers = variant.module, variant.module.program.buffers
        outputs = self._results([b for b in buffers if b.role == "output"], out, arrays, size)

        try:
            largest, scratch = variant.idle_scratch.pop()
        except IndexError:
            largest, scratch = -1, {}
        if largest < size:
            largest = size
            scratch = {b: aligned_empty(shape_of(b, size)) for b in buffers if b.role == "scratch"}
        module.run(variant.bound | _prepare(module, arrays, keep=False) | outputs | scratch, size)
        variant.idle_scratch.append((largest, scratch))

        results = tuple(outputs.values())
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        return f"<Kernel({', '.join(self.inputs)}): {self.workload}, {self.schedule.source}>"

    def _results(
        self, buffers: list[Buffer], out: Any, inputs: dict[str, Array], size: int
    ) -> dict[Buffer, Array]:
        if out is None:
            return {buffer: aligned_empty(shape_of(buffer, size)) for buffer in buffers}
        given = out if isinstance(out, tuple) else (out,)
        if len(given) != len(buffers):
            raise ArrayError(f"out must be a tuple of {len(buffers)} arrays")
        others = dict(inputs)
        for number, (buffer, array) in enumerate(zip(buffers, given, strict=True)):
            name = "out" if len(given) == 1 else f"out[{number}]"
            others[name] = check_output(name, array, others)
            match_shapes({name: shape_of(buffer, size)}, {name: array.shape})
        return dict(zip(buffers, given, strict=True))


def _prepare(module: CpuModule, inputs: dict[str, Array], keep: bool) -> dict[Buffer, Array]:
    """The inputs as the code reads them. With `keep`, none is the caller's own memory."""
    packers = {packer.source: packer for packer in module.program.packers}
    prepared = {}
    for name, array in inputs.items():
        buffer = module.program.inputs[name]
        if buffer in packers:
            packer = packers[buffer]
            prepared[packer.packed] = aligned_empty(shape_of(packer.packed))
            module.pack(packer, np.require(array, requirements=["C", "A"]), prepared[packer.packed])
        else:
            prepared[buffer] = (
                aligned_copy(array) if keep else np.require(array, requirements=["C", "A"])
            )
    return prepared
