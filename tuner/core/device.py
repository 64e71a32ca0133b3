"""The record of a device. Templates read it and never the host."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class InstructionSet:
    """What a CPU's vector unit offers to float32 code."""

    architecture: str
    lanes: int
    registers: int
    features: tuple[str, ...]  # as LLVM names them
    has_masks: bool = False


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "fma")

# Widest first: a CPU is given the first one whose features it has.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        "x86_64", 16, 32, (*_AVX2, "avx512f", "avx512vl", "avx512dq", "avx512bw"), has_masks=True
    ),
    "avx2": InstructionSet("x86_64", 8, 16, _AVX2),
    "sse2": InstructionSet("x86_64", 4, 16, ("sse2",)),
    "neon": InstructionSet("aarch64", 4, 32, ("neon",)),
}


@dataclass(frozen=True)
class Device:
    """A CPU model. Cache sizes are in bytes: `l1` and `l2` for one core, `l3` shared."""

    kind: str
    model: str
    isa: str
    cores: int
    l1: int = 0
    l2: int = 0
    l3: int = 0

    @property
    def name(self) -> str:
        """Stable and readable, such as `amd-epyc-7763-avx2-64c`."""
        words = re.findall(r"[a-z0-9]+", self.model.lower())
        return "-".join([*words, self.isa, f"{self.cores}c"])

    @property
    def instruction_set(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.isa]

    @property
    def lanes(self) -> int:
        """Float32 values in the widest vector."""
        return self.instruction_set.lanes

    @property
    def registers(self) -> int:
        """Vector registers."""
        return self.instruction_set.registers

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Device":
        return cls(**record)
