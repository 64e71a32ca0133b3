"""Prints a program as CUDA C that needs no header.

Each stage is a kernel, launched on a one-dimensional grid. Its arguments are its buffers, which
must be aligned to 16 bytes, and then the run-time sizes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tuner.codegen.buffer import Buffer
from tuner.codegen.cuda_expressions import ExpressionPrinter
from tuner.codegen.cuda_helpers import helpers_of
from tuner.codegen.cuda_types import name_of, struct_definitions, type_name
from tuner.codegen.program import (
    Assign,
    AwaitCopies,
    Barrier,
    CommitCopies,
    CopyAsync,
    Declare,
    For,
    If,
    LoadMatrices,
    MultiplyMatrices,
    Packer,
    Program,
    Stage,
    Statement,
    Store,
)
from tuner.codegen.ranges import Range, range_of
from tuner.codegen.value_types import INDEX, Type
from tuner.codegen.values import Var
from tuner.core.errors import CompileError
from tuner.core.fields import MAX_ELEMENTS

MAX_BLOCKS = 2**31 - 1
_MOST_STATIC_SHARED = 48 << 10  # bytes, on every GPU
_SHARED_ALIGNMENT = 128  # one word in each bank


@dataclass(frozen=True)
class Launch:
    """One kernel of the source, and how to call it."""

    name: str
    stage: Stage
    buffers: Sequence[Buffer]
    sizes: Mapping[str, Var]

    def blocks(self, sizes: Mapping[str, int] = {}) -> int:
        exact = {var: Range(sizes[name], sizes[name]) for name, var in self.sizes.items() if sizes}
        return range_of(self.stage.tasks, exact).high

    @property
    def dynamic_shared(self) -> int:
        """The bytes of shared memory that the launch must ask for, and the function be allowed.

        It is zero where the kernel can declare all that it needs.
        """
        declared = sum(buffer.type.nbytes() for buffer in self.stage.shared)
        return sum(map(_aligned_size, self.stage.shared)) if declared > _MOST_STATIC_SHARED else 0


def launches(program: Program, packer: Packer | None = None) -> list[Launch]:
    """The kernels that run the program, or one of its packers, in order."""
    if packer:
        stem, stages, buffers = (
            f"pack_{packer.source.name}",
            packer.stages,
            [packer.source, packer.packed],
        )
    else:
        stem, stages, buffers = "run", program.stages, program.run_buffers
    return [Launch(f"{stem}_{n}", stage, buffers, program.sizes) for n, stage in enumerate(stages)]


def print_cuda(program: Program) -> str:
    kernels = [
        "\n".join(_kernel(launch, packer.packed if packer else None))
        for packer in [*program.packers, None]
        for launch in launches(program, packer)
    ]
    text = "".join(kernels)
    return "\n\n".join([*struct_definitions(text), *helpers_of(text), *kernels]) + "\n"


def _kernel(launch: Launch, filling: Buffer | None) -> Iterator[str]:
    stage, printer = launch.stage, ExpressionPrinter()
    if not stage.block:
        raise CompileError("a GPU's parallel loop needs `block`, its number of threads")
    printer.ranges = dict.fromkeys(launch.sizes.values(), Range(0, MAX_ELEMENTS))
    printer.ranges[stage.task] = Range(
        0, min(range_of(stage.tasks, printer.ranges).high, MAX_BLOCKS) - 1
    )
    printer.ranges[stage.thread] = Range(0, stage.block - 1)

    def parameter(buffer: Buffer) -> str:
        is_read_only = buffer.role in ("input", "packed") and buffer is not filling
        qualifier = "const " if is_read_only else ""
        return f"{qualifier}{_element_type(buffer)}* __restrict__ {name_of(buffer)}"

    parameters = [*map(parameter, launch.buffers), *map(printer.declaration, launch.sizes.values())]
    shared = f" and {launch.dynamic_shared} bytes of shared memory" if launch.dynamic_shared else ""
    yield f"// Launch {printer.value(stage.tasks)} blocks of {stage.block} threads{shared}."
    yield f'extern "C" __global__ void __launch_bounds__({stage.block}) {launch.name}('
    yield ",\n".join(f"    {parameter}" for parameter in parameters) + ") {"
    yield from _shared_memory(launch)
    yield f"  const {printer.declaration(stage.task)} = blockIdx.x;"
    yield f"  const {printer.declaration(stage.thread)} = threadIdx.x;"
    yield from _block(printer, stage.body)
    yield "}"


def _shared_memory(launch: Launch) -> Iterator[str]:
    offset = 0
    for buffer in launch.stage.shared:
        kind, name = _element_type(buffer), name_of(buffer)
        if launch.dynamic_shared:
            declaration = f"{kind}* const {name} = ({kind}*)(dynamic_shared() + {offset})"
        else:
            elements = math.prod(buffer.type.extents())
            declaration = f"__shared__ __align__(16) {kind} {name}[{elements}]"
        yield f"  {declaration};  // {list(buffer.type.shape)}"
        offset += _aligned_size(buffer)


def _aligned_size(buffer: Buffer) -> int:
    return -(-buffer.type.nbytes() // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT


def _element_type(buffer: Buffer) -> str:
    return type_name(Type(buffer.stored_dtype))


def _block(printer: ExpressionPrinter, body: Sequence[Statement]) -> Iterator[str]:
    for statement in body:
        for line in _statement(printer, statement):
            yield from (f"  {each}" for each in (*printer.take_temporaries(), line))


def _statement(printer: ExpressionPrinter, statement: Statement) -> Iterator[str]:
    """A prefetch is only a hint, and prints as nothing."""
    match statement:
        case Declare(var, value):
            if var.type == INDEX and not var.mutable:
                printer.ranges[var] = range_of(value, printer.ranges)
            qualifier = "" if var.mutable else "const "
            yield f"{qualifier}{printer.declaration(var)} = {printer.value(value)};"
        case Assign(var, value):
            yield f"{name_of(var)} = {printer.value(value)};"
        case Store(buffer, offset, value, active) if 1 < active == value.type.lanes:
            place = f"*({type_name(value.type)}*)&{printer.element(buffer, offset)}"
            yield f"{place} = {printer.value(value)};"
        case Store(buffer, offset, value, active):
            places = [printer.element(buffer, offset + lane) for lane in range(active)]
            lanes = [printer.lane(value, lane).text for lane in range(active)]
            yield from (f"{place} = {lane};" for place, lane in zip(places, lanes, strict=True))
        case For(var, start, stop, step, body, unroll):
            first, last = range_of(start, printer.ranges), range_of(stop, printer.ranges)
            printer.ranges[var] = Range(first.low, max(first.high, last.high + step))
            name, advance = name_of(var), "++" if step == 1 else f" += {step}"
            header = (
                f"{printer.declaration(var)} = {printer.value(start)}; {printer.value(var < stop)}"
            )
            yield f"#pragma unroll {unroll}"
            yield f"for ({header}; {name}{advance}) {{"
            yield from _block(printer, body)
            yield "}"
        case If(condition, body, otherwise):
            yield f"if ({printer.value(condition)}) {{"
            yield from _block(printer, body)
            if otherwise:
                yield "} else {"
                yield from _block(printer, otherwise)
            yield "}"
        case Barrier():
            yield "__syncthreads();"
        case CopyAsync(destination, to, source, offset, size, condition):
            ends = f"&{printer.element(destination, to)}, &{printer.element(source, offset)}"
            yield f"copy_async<{size}>({ends}, {printer.value(condition)});"
        case CommitCopies():
            yield "commit_copies();"
        case AwaitCopies(pending):
            yield f"await_copies<{pending}>();"
        case LoadMatrices(words, buffer, offset):
            yield f"load_matrices({name_of(words)}.lane, &{printer.element(buffer, offset)});"
        case MultiplyMatrices(dtype, sums, words):
            operands = ", ".join(map(printer.value, (sums, *words)))
            yield f"multiply_{dtype.name}_matrices({operands});"
