"""The table of machine instructions that a template can ask for by name.

    sums = DOT_U8_S8(sums, activations, weights)

gives the same result on every device. A printer emits one of the instruction's lowerings if the
CPU has that lowering's features, and otherwise the instruction's meaning in plain IR.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.codegen.approximations import Let
from tuner.codegen.expressions import (
    absolute,
    bitcast,
    cast,
    fma,
    maximum,
    minimum,
    select,
    shuffle,
)
from tuner.codegen.value_types import Type
from tuner.codegen.values import Expr
from tuner.core.device import Device, InstructionSet
from tuner.core.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT32, DType


@dataclass(frozen=True)
class Lowering:
    """An instruction at one width, on the CPUs that have some features."""

    mnemonic: str
    lanes: int  # of the result
    features: tuple[str, ...]
    intrinsic: str  # LLVM's, which takes the same operands in the same order


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """Call it with IR values, at any width.

    `operands` holds what goes into one lane of the result. `meaning` takes a function that
    evaluates an expression once, and then the operands. The first lowering that fits is used.
    """

    name: str
    operands: tuple[Type, ...]
    result: DType
    meaning: Callable[..., Expr]
    lowerings: tuple[Lowering, ...]

    def __call__(self, *operands: Expr) -> Expr:
        given = [value.type if isinstance(value, Expr) else value for value in operands]
        first = given[0] if given else None
        lanes = max(first.lanes // self.operands[0].lanes, 1) if isinstance(first, Type) else 1
        if given != (wanted := self.operand_types(lanes)):
            listed = (", ".join(map(str, types)) for types in (wanted, given))
            raise TypeError("{} takes ({}), not ({})".format(self.name, *listed))
        return InstructionCall(Type(self.result, lanes), self, operands)

    def operand_types(self, lanes: int) -> list[Type]:
        """Return the operands' types, for a result of this many lanes."""
        return [Type(operand.dtype, operand.lanes * lanes) for operand in self.operands]

    def lowering(self, isa: InstructionSet, lanes: int) -> Lowering | None:
        fitting = (way for way in self.lowerings if way.lanes == lanes and isa.has(way.features))
        return next(fitting, None)

    def is_native(self, device: Device, lanes: int | None = None) -> bool:
        """Whether it is one machine instruction there. `lanes` counts those of the result, which
        by default fill the device's widest vector."""
        if device.kind != "cpu":
            return False
        lanes = lanes or device.lanes * FLOAT32.itemsize // self.result.itemsize
        return self.lowering(device.instruction_set, lanes) is not None

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True)
class InstructionCall(Expr):
    instruction: Instruction
    operands: tuple[Expr, ...]


# Meanings


def _members(vector: Expr, group: int, dtype: DType) -> list[Expr]:
    """The first lane of each group of adjacent lanes, then the second, and so on."""
    lanes = vector.type.lanes
    return [cast(shuffle(range(member, lanes, group), vector), dtype) for member in range(group)]


def _sum_of_products(a: Expr, b: Expr, group: int) -> Expr:
    pairs = zip(_members(a, group, INT32), _members(b, group, INT32), strict=True)
    first, *rest = (x * y for x, y in pairs)
    return sum(rest, first)


def _dot_of_bytes(let: Let, sums: Expr, a: Expr, b: Expr) -> Expr:
    return sums + _sum_of_products(a, b, 4)


def _pair_dot(let: Let, a: Expr, b: Expr) -> Expr:
    return _sum_of_products(a, b, 2)


def _saturating_pair_dot(let: Let, a: Expr, b: Expr) -> Expr:
    least, greatest = Type(INT16).limits
    return cast(maximum(minimum(_sum_of_products(a, b, 2), greatest), least), INT16)


def _dot_of_bfloat16(let: Let, sums: Expr, a: Expr, b: Expr) -> Expr:
    """The second product of each pair is added first. Subnormal values, in or out, become zero."""

    def flushed(value: Expr) -> Expr:
        value = let(value)
        zero = bitcast(bitcast(value, UINT32) & (1 << 31), FLOAT32)
        return select(absolute(value) < 2.0**-126, zero, value)

    pairs = zip(_members(a, 2, FLOAT32), _members(b, 2, FLOAT32), strict=True)
    for x, y in reversed(list(pairs)):
        sums = fma(flushed(x), flushed(y), flushed(sums))
    return flushed(sums)


# The table. Integer sums wrap unless the instruction's name says that they saturate.

PAIR_DOT_U8_S8_SATURATING = Instruction(
    "pair_dot_u8_s8_saturating",
    (Type(UINT8, 2), Type(INT8, 2)),
    INT16,
    _saturating_pair_dot,
    (
        Lowering("vpmaddubsw", 8, ("avx",), "x86.ssse3.pmadd.ub.sw.128"),
        Lowering("vpmaddubsw", 16, ("avx2",), "x86.avx2.pmadd.ub.sw"),
        Lowering("vpmaddubsw", 32, ("avx512bw",), "x86.avx512.pmaddubs.w.512"),
    ),
)
PAIR_DOT_S16 = Instruction(
    "pair_dot_s16",
    (Type(INT16, 2), Type(INT16, 2)),
    INT32,
    _pair_dot,
    (
        Lowering("vpmaddwd", 4, ("avx",), "x86.sse2.pmadd.wd"),
        Lowering("vpmaddwd", 8, ("avx2",), "x86.avx2.pmadd.wd"),
        Lowering("vpmaddwd", 16, ("avx512bw",), "x86.avx512.pmaddw.d.512"),
        Lowering("pmaddwd", 4, ("sse2",), "x86.sse2.pmadd.wd"),
    ),
)
DOT_U8_S8 = Instruction(
    "dot_u8_s8",
    (Type(INT32), Type(UINT8, 4), Type(INT8, 4)),
    INT32,
    _dot_of_bytes,
    (
        Lowering("vpdpbusd", 4, ("avx512vnni",), "x86.avx512.vpdpbusd.128"),
        Lowering("vpdpbusd", 8, ("avx512vnni",), "x86.avx512.vpdpbusd.256"),
        Lowering("vpdpbusd", 16, ("avx512vnni",), "x86.avx512.vpdpbusd.512"),
        Lowering("vpdpbusd", 4, ("avxvnni",), "x86.avx512.vpdpbusd.128"),
        Lowering("vpdpbusd", 8, ("avxvnni",), "x86.avx512.vpdpbusd.256"),
        Lowering("usdot", 2, ("i8mm",), "aarch64.neon.usdot.v2i32.v8i8"),
        Lowering("usdot", 4, ("i8mm",), "aarch64.neon.usdot.v4i32.v16i8"),
    ),
)
DOT_S8 = Instruction(
    "dot_s8",
    (Type(INT32), Type(INT8, 4), Type(INT8, 4)),
    INT32,
    _dot_of_bytes,
    (
        Lowering("sdot", 2, ("dotprod",), "aarch64.neon.sdot.v2i32.v8i8"),
        Lowering("sdot", 4, ("dotprod",), "aarch64.neon.sdot.v4i32.v16i8"),
    ),
)
DOT_U8 = Instruction(
    "dot_u8",
    (Type(INT32), Type(UINT8, 4), Type(UINT8, 4)),
    INT32,
    _dot_of_bytes,
    (
        Lowering("udot", 2, ("dotprod",), "aarch64.neon.udot.v2i32.v8i8"),
        Lowering("udot", 4, ("dotprod",), "aarch64.neon.udot.v4i32.v16i8"),
    ),
)
DOT_BF16 = Instruction(
    "dot_bf16",
    (Type(FLOAT32), Type(BFLOAT16, 2), Type(BFLOAT16, 2)),
    FLOAT32,
    _dot_of_bfloat16,
    (
        Lowering("vdpbf16ps", 4, ("avx512bf16",), "x86.avx512bf16.dpbf16ps.128"),
        Lowering("vdpbf16ps", 8, ("avx512bf16",), "x86.avx512bf16.dpbf16ps.256"),
        Lowering("vdpbf16ps", 16, ("avx512bf16",), "x86.avx512bf16.dpbf16ps.512"),
    ),
)

INSTRUCTIONS = (PAIR_DOT_U8_S8_SATURATING, PAIR_DOT_S16, DOT_U8_S8, DOT_S8, DOT_U8, DOT_BF16)
