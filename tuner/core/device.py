"""The record of a device. Templates read it and never the host."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

WARP = 32


@dataclass(frozen=True)
class InstructionSet:
    """What code for a CPU may use. Features have LLVM's names.

    All code may use `features`. Only code that asks for an instruction of one of the `extensions`
    comes to need it.
    """

    architecture: str
    lanes: int  # of float32
    registers: int
    features: tuple[str, ...]
    has_masks: bool = False
    extensions: tuple[str, ...] = ()

    def has(self, features: Iterable[str]) -> bool:
        return all(name in self.features or name in self.extensions for name in features)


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
class Extension:
    """A CPU feature that an instruction set leaves optional, and where a program finds it.

    On x86, `query` is a leaf and a subleaf of CPUID, and `bit` counts through EAX and then ECX.
    On AArch64, `query` holds the argument of `getauxval`, and `bit` is of its result.
    """

    builds_on: str  # an instruction set that lacks this feature cannot use it
    query: tuple[int, ...]
    bit: int


_HWCAP, _HWCAP2 = 16, 26

# What `Device.features` may hold, under LLVM's names.
EXTENSIONS = {
    "avx512bf16": Extension("avx512f", (7, 1), 5),
    "avx512vnni": Extension("avx512f", (7, 0), 32 + 11),
    "avxvnni": Extension("avx2", (7, 1), 4),
    "f16c": Extension("avx", (1, 0), 32 + 29),
    "dotprod": Extension("neon", (_HWCAP,), 20),
    "i8mm": Extension("neon", (_HWCAP2,), 13),
}


@cache
def _extended(isa: InstructionSet, features: tuple[str, ...]) -> InstructionSet:
    """A feature is left out if it does not fit the set, or if only a later tuner knows it."""
    usable = (name for name, known in EXTENSIONS.items() if known.builds_on in isa.features)
    return dataclasses.replace(isa, extensions=tuple(name for name in usable if name in features))


@dataclass(frozen=True)
class GpuLimits:
    """What a block may have, and what one multiprocessor holds. Memory is in bytes."""

    block_threads: int
    block_shared: int
    block_registers: int
    core_threads: int
    core_shared: int
    core_registers: int
    core_blocks: int

    def occupancy(self, threads: int, registers: int, shared: int) -> float:
        """The share of a multiprocessor's threads that such blocks can fill."""
        warps = -(-threads // WARP)
        warp_registers = -(-registers * WARP // 256) * 256  # the unit of allocation
        blocks = min(
            self.core_blocks,
            self.core_threads // (warps * WARP),
            self.core_registers // max(warps * warp_registers, 1),
            self.core_shared // max(shared, 1),
        )
        return blocks * warps * WARP / self.core_threads


@dataclass(frozen=True)
class Device:
    """A model of CPU or GPU. Cache sizes are in bytes.

    A CPU's `l1` and `l2` are those of one core. A GPU's `isa` is such as `sm_90`, and its `cores`
    are its multiprocessors. A CPU's `features` are the `EXTENSIONS` that it has. They are no part
    of its name, so a record without them is of the same device.
    """

    kind: str
    model: str
    isa: str
    cores: int
    l1: int = 0
    l2: int = 0
    l3: int = 0
    gpu: GpuLimits | None = None
    features: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Stable and readable, such as `amd-epyc-7763-avx2-64c`."""
        words = re.findall(r"[a-z0-9]+", self.model.lower())
        return "-".join([*words, self.isa.replace("_", ""), f"{self.cores}c"])

    @property
    def instruction_set(self) -> InstructionSet:
        return _extended(INSTRUCTION_SETS[self.isa], tuple(self.features))

    @property
    def has_threads(self) -> bool:
        """Whether its targets choose a thread count, as those of a CPU's instruction sets do."""
        return self.isa in INSTRUCTION_SETS

    @property
    def lanes(self) -> int:
        """Float32 values in the widest vector."""
        return INSTRUCTION_SETS[self.isa].lanes

    @property
    def registers(self) -> int:
        """Vector registers."""
        return INSTRUCTION_SETS[self.isa].registers

    def offers(self, isa: str) -> bool:
        """Whether this CPU runs code for an instruction set: its own, or a narrower one."""
        wanted, own = INSTRUCTION_SETS[isa], self.instruction_set
        return wanted.architecture == own.architecture and wanted.lanes <= own.lanes

    def held_to(self, isa: str) -> "Device":
        """This CPU with a narrower instruction set, and only the features that fit that."""
        features = _extended(INSTRUCTION_SETS[isa], tuple(self.features)).extensions
        return dataclasses.replace(self, isa=isa, features=features)

    def completes(self, stored: "Device") -> bool:
        """Whether this record has the features that an earlier one of the same device left out."""
        return bool(self.features) and not stored.features

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON. Empty `features` are left out, as in older records."""
        record = dataclasses.asdict(self)
        features = record.pop("features")
        return record | {"features": list(features)} if features else record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Device":
        fields = dict(record)
        limits = fields.pop("gpu", None)
        fields["features"] = tuple(fields.get("features", ()))
        return cls(**fields, gpu=GpuLimits(**limits) if limits else None)
