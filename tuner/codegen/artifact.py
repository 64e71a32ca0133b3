"""Source code that is ready to compile, with all that is needed to call the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tuner.codegen.buffer import Buffer
from tuner.codegen.cuda_c import Launch
from tuner.codegen.signature import Signature


@dataclass(frozen=True)
class Binary:
    """Machine code, for each function any counts that the compiler reported, and any mangled
    `names` that it was asked for."""

    image: bytes
    reports: dict[str, dict[str, int]] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    seconds: float = 0.0  # that compiling took, if it was timed


class Compiler(Protocol):
    """Compiles one language for one instruction set. It must pickle, and hash by value."""

    def __hash__(self) -> int: ...

    @property
    def identity(self) -> str:
        """All but source and flags that decides its output: version, instruction set, features."""

    def compile(self, source: str, flags: Sequence[str]) -> Binary:
        """Compile without the cache, or raise `CompileError`."""


@dataclass(frozen=True, eq=False)
class Artifact:
    """What a template yields for a target. `runtime.compilation.compile` turns it into a `Binary`.

    `launches` are a GPU's: under None the kernel's own, and under an input those that pack it.
    `packers` holds, by input, the packers that are compiled apart from `source`.
    """

    source: str
    compiler: Compiler
    flags: tuple[str, ...] = ()
    signature: Signature = field(default_factory=Signature)
    launches: Mapping[Buffer | None, Sequence[Launch]] = field(default_factory=dict)
    packers: Mapping[Buffer, "Artifact"] = field(default_factory=dict)
