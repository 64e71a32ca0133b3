"""Verifies and times kernels on this machine's CPU, inside the measuring process."""

from tuner.codegen.llvm_module import print_llvm
from tuner.codegen.program import Buffer, Program
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget
from tuner.measure.bench import Bench, Timer
from tuner.measure.eviction import evictor
from tuner.measure.guarded import Guarded, poison
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.runtime.cpu.memory import aligned_copy, aligned_empty
from tuner.runtime.cpu.module import CpuModule

_MOST_COLD_CALLS = 2


class CpuBench(Bench):
    most_calls = 1_000_000

    def __init__(self, oracle: Oracle, target: ResolvedTarget, cold_cache: bool = False) -> None:
        super().__init__(oracle, target, cold_cache)
        if cold_cache:
            self._evict = evictor(target)
        self._inputs = {}
        for name, array in oracle.inputs.items():
            guarded = self._inputs[name] = Guarded(array.shape, flush=True)
            guarded.array[...] = array
            guarded.make_read_only()
        self._plain: dict[str, Array] = {}

    def source(self, program: Program) -> str:
        return print_llvm(program, self.target.device.instruction_set, self.target.threads > 1)

    def load(self, program: Program) -> Timer:
        module = CpuModule(program, self.target)
        arrays = self._for_timing(program, self._verify(module))
        outputs = {name: arrays[buffer] for name, buffer in program.outputs.items()}

        # A second check, on a second call, catches kernels that depend on what the first left.
        for output in outputs.values():
            poison(output)
        module.run(arrays)
        self.oracle.check(outputs)
        return lambda calls: self._time(module, arrays, calls)

    def _time(self, module: CpuModule, arrays: dict[Buffer, Array], calls: int) -> float:
        if not self.cold_cache:
            return module.time(arrays, calls)
        seconds = []
        for _ in range(min(calls, _MOST_COLD_CALLS)):
            self._evict()
            seconds.append(module.time(arrays, 1))
        return sum(seconds) / len(seconds)

    def _verify(self, module: CpuModule) -> dict[Buffer, Array]:
        program = module.program
        memory = {buffer: self._inputs[name] for name, buffer in program.inputs.items()}
        written = {b: Guarded(b.extents()) for b in program.buffers if b.role != "input"}
        arrays = {buffer: guarded.array for buffer, guarded in (memory | written).items()}
        for packer in program.packers:
            module.pack(packer, arrays[packer.source], arrays[packer.packed])
            written[packer.packed].make_read_only()
        module.run(arrays)
        for buffer, guarded in written.items():
            if not guarded.is_intact():
                raise WrongResultError(f"the kernel wrote outside {buffer.name}")
        self.oracle.check({name: arrays[buffer] for name, buffer in program.outputs.items()})
        return arrays

    def _for_timing(self, program: Program, verified: dict[Buffer, Array]) -> dict[Buffer, Array]:
        """Ordinary memory, as a bound kernel has. Candidates share their inputs and outputs."""
        arrays = {b: aligned_copy(verified[b]) for b in verified if b.role in ("packed", "scratch")}
        for name, buffer in (program.inputs | program.outputs).items():
            if buffer in program.run_buffers:
                if name not in self._plain:
                    self._plain[name] = aligned_empty(verified[buffer].shape)
                    self._plain[name][...] = verified[buffer]
                arrays[buffer] = self._plain[name]
        return arrays
