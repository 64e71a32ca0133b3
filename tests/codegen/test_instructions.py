"""Every instruction in the table: its plain form, its lowerings, and the features they need."""

import re
from itertools import product

import numpy as np
import pytest

import tuner
from tests.codegen.machines import EmulatedArm, Host, check_rows, cpu, extremes, row_program
from tests.cuda.gpus import GPUS
from tuner.codegen import instructions as table
from tuner.codegen.expressions import cast, constant
from tuner.codegen.llvm_module import print_llvm
from tuner.codegen.machine_code import assembly, features_needed
from tuner.core.device import EXTENSIONS, INSTRUCTION_SETS
from tuner.core.dtypes import FLOAT16, FLOAT32
from tuner.core.target import ResolvedTarget
from tuner.runtime.cpu import host
from tuner.runtime.devices import load

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of extreme values

LOWERINGS = pytest.mark.parametrize(
    ("instruction", "lowering"),
    [
        pytest.param(one, way, id=f"{way.mnemonic}-{way.lanes}-{'-'.join(way.features)}")
        for one in table.INSTRUCTIONS
        for way in one.lowerings
    ],
)


def _dot(a, b, group):
    return (a.astype(np.int64) * b).reshape(len(a), -1, group).sum(2)


def _dot_of_bytes(sums, a, b):
    return (sums + _dot(a, b, 4)).astype(np.int32)


def _dot_of_bfloat16(sums, a, b):
    def flushed(x):
        x = x.astype(np.float32).astype(np.float64)
        return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x)

    products = flushed(a) * flushed(b)
    first = flushed(flushed(sums) + products[:, 1::2])
    return flushed(first + products[:, ::2]).astype(np.float32)


IN_NUMPY = {
    table.PAIR_DOT_U8_S8_SATURATING: lambda a, b: (
        _dot(a, b, 2).clip(-(2**15), 2**15 - 1).astype(np.int16)
    ),
    table.PAIR_DOT_S16: lambda a, b: _dot(a, b, 2).astype(np.int32),
    table.DOT_U8_S8: _dot_of_bytes,
    table.DOT_S8: _dot_of_bytes,
    table.DOT_U8: _dot_of_bytes,
    table.DOT_BF16: _dot_of_bfloat16,
}


def case(instruction, lanes):
    """Rows of each operand's least or greatest value, then of extreme ones, then of random ones."""
    rng, types, operands = np.random.default_rng(0), instruction.operand_types(lanes), []
    corners = np.array(list(product([0, 1], repeat=len(types))))
    for kind, corner in zip(types, corners.T, strict=True):
        shape, values = (64, kind.lanes), extremes(kind.dtype)
        if kind.kind == "float":
            # Without FMA a product is rounded, which matters only if it overflows or underflows.
            values = np.array([0, -0.0, 1e-39, -1e-39, 1, -255, 2**60, np.inf, np.nan])
            ends, drawn = np.array([-np.inf, 1e-39]), rng.standard_normal(shape)
        else:
            ends, drawn = np.array(kind.limits), rng.integers(*kind.limits, shape, endpoint=True)
        rows = [np.repeat(ends[corner, None], kind.lanes, 1), rng.choice(values, shape), drawn]
        operands.append(np.concatenate(rows).astype(kind.dtype.numpy))
    return instruction, operands, IN_NUMPY[instruction](*operands)


def narrowest_cpu(lowering):
    """Its instruction set, and then the extensions that it needs."""
    extensions = [name for name in lowering.features if name in EXTENSIONS]
    isas = ["neon", "sse2", "avx2", "avx512"]
    devices = (cpu(isa, *extensions) for isa in isas)
    return next(d.isa for d in devices if d.instruction_set.has(lowering.features)), *extensions


def module(cases, device):
    return print_llvm(row_program(cases)[0], device.instruction_set, False)


@pytest.mark.slow("compiles many kernels")
def test_plain_forms_agree_with_numpy(machine):
    widths = (1, 3, 7)  # at which nothing is native
    check_rows(machine, {(i, n): case(i, n) for i in table.INSTRUCTIONS for n in widths})


@pytest.mark.slow("compiles many kernels")
def test_cpu_without_extensions_runs_each_instruction_at_each_width(machine):
    widths = {(one, way.lanes) for one in table.INSTRUCTIONS for way in one.lowerings}
    check_rows(machine, {width: case(*width) for width in sorted(widths, key=str)})


@LOWERINGS
def test_lowering_gives_what_the_plain_form_does(instruction, lowering, tmp_path):
    isa, *features = narrowest_cpu(lowering)
    machine = EmulatedArm(tmp_path, *features) if isa == "neon" else Host(isa, *features)
    assert instruction.lowering(machine.device.instruction_set, lowering.lanes) is lowering
    check_rows(machine, {instruction: case(instruction, lowering.lanes)})


@LOWERINGS
def test_lowering_assembles_to_its_instruction(instruction, lowering):
    isa, *features = narrowest_cpu(lowering)
    cases, device = {instruction: case(instruction, lowering.lanes)}, cpu(isa, *features)
    text = module(cases, device)
    assert instruction.is_native(device, lowering.lanes)
    assert re.search(rf"\s{lowering.mnemonic}\s", assembly(text, device.instruction_set))
    assert features_needed(text, device.instruction_set) == {
        *INSTRUCTION_SETS[isa].features,
        *features,
    }
    if features:
        assert not instruction.is_native(cpu(isa), lowering.lanes)
        assert lowering.mnemonic not in assembly(module(cases, cpu(isa)), cpu(isa).instruction_set)


def test_template_can_ask_what_is_native_at_the_full_width():
    assert table.DOT_U8_S8.is_native(cpu("avx2", "avxvnni"))
    assert not table.DOT_U8_S8.is_native(cpu("avx512", "avxvnni"))
    assert not table.DOT_U8_S8.is_native(cpu("avx2", "avx512vnni"), 8)
    assert table.PAIR_DOT_U8_S8_SATURATING.is_native(cpu("avx2"))
    assert not table.DOT_S8.is_native(GPUS[1].device)


def test_operands_of_the_wrong_types_are_named():
    sums, signed = constant(0, 4, "int32"), constant(0, 16, "int8")
    expected = r"dot_u8_s8 takes \(int32x4, uint8x16, int8x16\), not \(int32x4, int8x16, int8x16\)"
    with pytest.raises(TypeError, match=expected):
        table.DOT_U8_S8(sums, signed, signed)


def _to_half_and_back():
    x = extremes(FLOAT32).reshape(-1, 4)
    return {
        "narrow": (lambda v: cast(v, FLOAT16), [x], x.astype(np.float16)),
        "widen": (lambda v: cast(v, FLOAT32), [h := x.astype(np.float16)], h.astype(np.float32)),
    }


def test_float16_casts_use_f16c():
    device = cpu("avx2", "f16c")
    text = assembly(module(_to_half_and_back(), device), device.instruction_set)
    assert "vcvtps2ph" in text
    assert "vcvtph2ps" in text


def test_float16_casts_are_the_same_with_f16c():
    check_rows(Host("avx2", "f16c"), _to_half_and_back())


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_kernel_that_uses_no_extension_is_the_same_with_them(isa):
    # LLVM would fuse such a sum into a VNNI instruction if it were allowed to.
    _, operands, products = case(table.PAIR_DOT_S16, 8)
    cases = {"sum": (lambda c, a, b: c + table.PAIR_DOT_S16(a, b), [products, *operands], products)}
    bare, full = (
        assembly(module(cases, device), device.instruction_set)
        for device in (cpu(isa), cpu(isa, *EXTENSIONS))
    )
    assert bare == full


def test_record_that_claims_too_much_is_refused_only_for_code_that_relies_on_it(monkeypatch):
    own = tuner.devices()[0]
    if own.isa == "sse2":
        pytest.skip("SSE2 has no extensions")
    monkeypatch.setattr(host, "host_cpu", lambda: cpu(own.isa))
    target = ResolvedTarget(cpu(own.isa, *EXTENSIONS), 1)
    load(row_program({"plain": case(table.DOT_U8_S8, 3)})[0], target)
    with pytest.raises(tuner.TargetError, match=r"this machine lacks (avx(512)?vnni|i8mm), which"):
        load(row_program({"native": case(table.DOT_U8_S8, 4)})[0], target)
