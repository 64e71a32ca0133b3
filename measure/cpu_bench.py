"""Verifies and times kernels on this machine's CPU, inside the measuring process."""

from collections.abc import Callable

from tuner.codegen.program import Buffer, Program
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget
from tuner.measure.guarded import Guarded, poison
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.runtime.cpu import CpuModule
from tuner.runtime.memory import aligned_copy, aligned_empty, shape_of

Timer = Callable[[int], float]
"""Runs a verified kernel so many times, and returns the seconds a call."""


class CpuBench:
    def __init__(self, oracle: Oracle, target: ResolvedTarget) -> None:
        self._oracle = oracle
        self._target = target
        self._inputs = {}
        for name, array in oracle.inputs.items():
            guarded = self._inputs[name] = Guarded(array.shape, flush=True)
            guarded.array[...] = array
            guarded.make_read_only()
        self._plain: dict[str, Array] = {}

    def load(self, program: Program) -> Timer:
        module = CpuModule(program, self._target)
        arrays = self._for_timing(program, self._verify(module))
        outputs = {name: arrays[buffer] for name, buffer in program.outputs.items()}

        # A second check, on a second call, catches kernels that depend on what the first left.
        for output in outputs.values():
            poison(output)
        module.run(arrays)
        self._oracle.check(outputs)
        return lambda calls: module.time(arrays, calls)

    def _verify(self, module: CpuModule) -> dict[Buffer, Array]:
        program = module.program
        memory = {buffer: self._inputs[name] for name, buffer in program.inputs.items()}
        written = {b: Guarded(shape_of(b)) for b in program.buffers if b.role != "input"}
        arrays = {buffer: guarded.array for buffer, guarded in (memory | written).items()}
        for packer in program.packers:
            module.pack(packer, arrays[packer.source], arrays[packer.packed])
            written[packer.packed].make_read_only()
        module.run(arrays)
        for buffer, guarded in written.items():
            if not guarded.is_intact():
                raise WrongResultError(f"the kernel wrote outside {buffer.name}")
        self._oracle.check({name: arrays[buffer] for name, buffer in program.outputs.items()})
        return arrays

    def _for_timing(self, program: Program, verified: dict[Buffer, Array]) -> dict[Buffer, Array]:
        """Ordinary memory, as a bound kernel has. Candidates share their inputs and outputs."""
        sources = {packer.source for packer in program.packers}
        arrays = {b: aligned_copy(verified[b]) for b in verified if b.role in ("packed", "scratch")}
        for name, buffer in (program.inputs | program.outputs).items():
            if buffer not in sources:
                if name not in self._plain:
                    self._plain[name] = aligned_empty(verified[buffer].shape)
                    self._plain[name][...] = verified[buffer]
                arrays[buffer] = self._plain[name]
        return arrays
