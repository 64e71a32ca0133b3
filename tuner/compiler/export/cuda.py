"""A GPU workload's source: its kernels, and a launcher on the CUDA runtime."""

from collections.abc import Iterator

from tuner.codegen.cuda_c import launches, print_cuda
from tuner.compiler.export.assembly import PACKED, WORKSPACE, Address, Assembly
from tuner.compiler.export.header import Code, parameters, prototype
from tuner.compiler.plan import Copy, KernelStep, Step
from tuner.core.errors import ModelError
from tuner.runtime.cpu.memory import ALIGNMENT
from tuner.runtime.cuda import arrays


def cuda_source(assembly: Assembly, prefix: str) -> str:
    lines = ["#include <cuda_runtime.h>", "#include <stdint.h>", "", f'#include "{prefix}.h"', ""]
    for name, program in assembly.kernels.items():
        # Private names, so that several libraries link into one program.
        source = print_cuda(program).replace('extern "C" ', "")
        lines += [f"namespace {{\nnamespace {name} {{\n", source, "}\n}\n"]
    for function, types in parameters(assembly, is_gpu=True).items():
        lines.append(f"{prototype(f'{prefix}_{function}', types)} {{")
        for name in (name for name in types if name != "stream"):
            alignment = ALIGNMENT if name in (PACKED, WORKSPACE) else arrays.ALIGNMENT
            lines.append(f"  if (!{name}) return {_code(prefix, Code.ERROR_NULL)};")
            askew = _code(prefix, Code.ERROR_ALIGNMENT)
            lines.append(f"  if ((uintptr_t){name} % {alignment}) return {askew};")
        for step in assembly.steps[function]:
            lines += _step(assembly, function, step, f"return {_code(prefix, Code.ERROR_DEVICE)};")
        lines += [f"  return {_code(prefix, Code.OK)};", "}", ""]
    return "\n".join(lines)


def _step(assembly: Assembly, function: str, step: Step, fail: str) -> Iterator[str]:
    if isinstance(step, Copy):
        source, destination = (
            assembly.source(function, step.source),
            assembly.address(step.destination),
        )
        ends = f"{_pointer(destination)}, {_pointer(source)}, {step.source.type.nbytes()}"
        yield f"  if (cudaMemcpyAsync({ends}, cudaMemcpyDeviceToDevice, (cudaStream_t)stream))"
        yield f"    {fail}"
        return
    if not isinstance(step, KernelStep):
        raise ModelError("a GPU library only queues its work, so it cannot check an op's indices")
    kernel = assembly.kernel_of[step.node]
    for launch in launches(assembly.kernels[kernel], assembly.packer_of(step)):
        addresses = (assembly.source(function, step.places[buffer]) for buffer in launch.buffers)
        buffers = ", ".join(map(_pointer, addresses))
        arguments = ", ".join(f"&buffers[{number}]" for number in range(len(launch.buffers)))
        grid = f"dim3({launch.blocks()}), dim3({launch.stage.block})"
        shared = launch.dynamic_shared
        attribute = f"cudaFuncAttributeMaxDynamicSharedMemorySize, {shared}"
        refusal = f"cudaFuncSetAttribute(kernel, {attribute}) ||\n        " if shared else ""
        yield f"""\
  {{
    void *buffers[] = {{{buffers}}};
    void *arguments[] = {{{arguments}}};
    const void *kernel = (const void *){kernel}::{launch.name};
    if ({refusal}cudaLaunchKernel(kernel, {grid}, arguments, {shared}, (cudaStream_t)stream))
      {fail}
  }}"""


def _pointer(address: Address) -> str:
    start = f"(char *){address.argument}"
    return f"{start} + {address.offset}" if address.offset else start


def _code(prefix: str, code: Code) -> str:
    return f"{prefix.upper()}_{code.name}"
