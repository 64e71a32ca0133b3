"""Statements and whole programs in the kernel IR."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tuner.codegen.buffer import Buffer
from tuner.codegen.values import Expr, Index, Var
from tuner.core.dtypes import DType


@dataclass(slots=True)
class Declare:
    var: Var
    value: Expr


@dataclass(slots=True)
class Assign:
    var: Var
    value: Expr


@dataclass(slots=True)
class Store:
    """A store of a scalar or a vector. Only the first `active` lanes touch memory."""

    buffer: Buffer
    offset: Index
    value: Expr
    active: int


@dataclass(slots=True)
class Prefetch:
    """A hint, which may point outside the buffer."""

    buffer: Buffer
    offset: Index


@dataclass(slots=True)
class For:
    var: Var
    start: Index
    stop: Index
    step: int
    body: list[Statement] = field(default_factory=list)
    unroll: int = 1  # left to the compiler, on a GPU


@dataclass(slots=True)
class If:
    condition: Expr
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass(slots=True)
class Barrier:
    """Every thread of a GPU block must reach it."""


@dataclass(slots=True)
class CopyAsync:
    """An asynchronous copy on a GPU.

    This and the next four are described in `gpu_operations`.
    """

    destination: Buffer
    destination_offset: Index
    source: Buffer
    source_offset: Index
    size: int  # in bytes
    condition: Expr


@dataclass(slots=True)
class CommitCopies:
    pass


@dataclass(slots=True)
class AwaitCopies:
    pending: int


@dataclass(slots=True)
class LoadMatrices:
    words: Var
    buffer: Buffer
    offset: Index


@dataclass(slots=True)
class MultiplyMatrices:
    dtype: DType
    sums: Var
    words: tuple[Expr, ...]


GpuStatement = Barrier | CopyAsync | CommitCopies | AwaitCopies | LoadMatrices | MultiplyMatrices
Statement = Declare | Assign | Store | Prefetch | For | If | GpuStatement


@dataclass(eq=False)
class Stage:
    """A parallel loop over `task`. On a CPU one thread, numbered `thread`, runs a task's body. On
    a GPU a task is a block, and each of its `block` threads runs the body."""

    tasks: Index
    task: Var
    thread: Var
    block: int = 0
    body: list[Statement] = field(default_factory=list)
    shared: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Packer:
    """Turns a constant input into the form that the kernel reads in its place."""

    source: Buffer
    packed: Buffer
    stages: list[Stage] = field(default_factory=list)


@dataclass(eq=False)
class Program:
    """Stages run in order, each to its end before the next."""

    inputs: dict[str, Buffer] = field(default_factory=dict)  # by the op's own names
    outputs: dict[str, Buffer] = field(default_factory=dict)
    buffers: list[Buffer] = field(default_factory=list)  # those, then packed and scratch memory
    sizes: dict[str, Var] = field(default_factory=dict)  # those known only at run time, by name
    packers: list[Packer] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)

    @property
    def scratch(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role == "scratch"]

    @property
    def run_buffers(self) -> list[Buffer]:
        """What the stages may use: a packed input is there only in its packed form."""
        sources = {packer.source for packer in self.packers}
        return [buffer for buffer in self.buffers if buffer not in sources]


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)
