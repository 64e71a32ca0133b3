"""Each operation gives NumPy's result on each back end, for every dtype that it takes."""

import operator
import re
from functools import partial

import numpy as np
import pytest

from tests.codegen import machines
from tests.codegen.machines import check_rows, extremes, in_rows, row_program
from tuner.codegen import expressions as e
from tuner.codegen.cuda_c import print_cuda
from tuner.codegen.llvm_module import print_llvm
from tuner.codegen.machine_code import assembly
from tuner.codegen.nvrtc import find_nvrtc
from tuner.core.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT16, FLOAT32, INT32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of extreme values

FLOATS = [dtype for dtype in DTYPES.values() if dtype.is_float]
INTEGERS = [dtype for dtype in DTYPES.values() if dtype.is_integer]
NUMBERS = [*FLOATS, *INTEGERS]


def _toward_zero(a, b):
    return (a - np.fmod(a, b)) // b


def _with_positive_zero(function):
    """Which of 0 and -0 is the larger is left open."""
    return lambda *values: function(*values) + 0


_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge)
_BITWISE = (operator.and_, operator.or_, operator.xor)
_OF_INTEGERS = (operator.floordiv, operator.mod, operator.lshift, operator.rshift)
# The IR's function, NumPy's, and the dtypes.
BINARY = [
    *((f, f, NUMBERS) for f in (operator.add, operator.sub, operator.mul)),
    *((f, f, [*NUMBERS, BOOL]) for f in _COMPARISONS),
    *((f, f, [*INTEGERS, BOOL]) for f in _BITWISE),
    *((f, f, INTEGERS) for f in _OF_INTEGERS),
    (operator.truediv, operator.truediv, FLOATS),
    (e.divide_toward_zero, _toward_zero, INTEGERS),
    (e.equal, np.equal, [*NUMBERS, BOOL]),
    (e.not_equal, np.not_equal, [*NUMBERS, BOOL]),
    (e.minimum, np.minimum, [*INTEGERS, BOOL]),
    (e.maximum, np.maximum, [*INTEGERS, BOOL]),
    (_with_positive_zero(e.minimum), _with_positive_zero(np.minimum), FLOATS),
    (_with_positive_zero(e.maximum), _with_positive_zero(np.maximum), FLOATS),
    (lambda a, b: e.select(a < b, a, b), lambda a, b: np.where(a < b, a, b), [*NUMBERS, BOOL]),
]
UNARY = [
    (operator.neg, operator.neg, NUMBERS),
    (operator.invert, operator.invert, [*INTEGERS, BOOL]),
    (e.logical_not, np.logical_not, [BOOL]),
    (e.absolute, np.abs, NUMBERS),
    (e.round_to_even, np.rint, FLOATS),
    *(
        (f, f, INTEGERS)
        for f in (lambda x: x >> 3, lambda x: x << 7, lambda x: x >> 70, lambda x: 100 // x)
    ),
]


def arithmetic(lanes):
    cases = {}
    for count, table in enumerate((UNARY, BINARY), start=1):
        for number, (ours, numpys, dtypes) in enumerate(table):
            for dtype in dtypes:
                grids = np.meshgrid(*[extremes(dtype)] * count)
                arguments = [in_rows(grid, lanes) for grid in grids]
                expected = numpys(*arguments)
                expected = expected if expected.dtype == bool else expected.astype(dtype.numpy)
                cases[f"{ours.__name__} ({count}.{number}) in {dtype}"] = ours, arguments, expected
    return cases


def expected_cast(x, dtype):
    is_float = DTYPES[x.dtype.name].is_float
    if is_float and dtype.is_integer:  # NumPy leaves what is out of range undefined
        least, most = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        values = np.nan_to_num(x.astype(np.float64)).ravel().tolist()
        clipped = [min(max(int(value), least), most) for value in values]
        return np.array(clipped, dtype.numpy).reshape(x.shape)
    return (x.astype(np.float32) if dtype.is_float else x).astype(dtype.numpy)


def casts(lanes):
    return {
        f"{source} to {wanted}": (partial(e.cast, dtype=wanted), [x], expected_cast(x, wanted))
        for source in DTYPES.values()
        for x in [in_rows(extremes(source), lanes)]
        for wanted in DTYPES.values()
    }


def halves(lanes):
    """Every half, and the float32 values on and beside each tie between two."""
    cases = {}
    for dtype in (FLOAT16, BFLOAT16):
        every = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        odd_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
        near = [wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), odd_nans]
        for x, wanted in ((every, FLOAT32), (np.concatenate(near), dtype)):
            x, cast = in_rows(x, lanes), partial(e.cast, dtype=wanted)
            cases[f"{x.dtype} to {wanted}"] = cast, [x], x.astype(wanted.numpy)
    return cases


def bitcasts():
    data = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    return {
        f"{a} as {b}": (partial(e.bitcast, dtype=b), [data.view(a.numpy)], data.view(b.numpy))
        for a in NUMBERS
        for b in NUMBERS
    }


def reductions(lanes):
    rng, cases = np.random.default_rng(0), {}
    for dtype in DTYPES.values():
        x = rng.choice(extremes(dtype), (40, lanes))
        x[x == 0] = 0  # not -0
        cases[f"min of {dtype}"] = e.reduce_min, [x], x.min(1, keepdims=True)
        cases[f"max of {dtype}"] = e.reduce_max, [x], x.max(1, keepdims=True)
        if dtype.is_float:  # whose sums in float32 are exact in any order
            x = rng.integers(-3000, 3000, x.shape).astype(dtype.numpy)
        if dtype != BOOL:
            total = x.astype(np.float32 if dtype.is_float else x.dtype).sum(1, keepdims=True)
            cases[f"sum of {dtype}"] = e.reduce_sum, [x], total.astype(dtype.numpy)
    return cases


def constants(lanes):
    def choosing(values, dtype, position):
        chosen = e.constant(values[0], lanes, dtype)
        for number, value in enumerate(values):
            chosen = e.select(e.equal(position, number), value, chosen)
        return chosen

    cases = {}
    for dtype in DTYPES.values():
        values = extremes(dtype)
        positions = in_rows(np.arange(len(values), dtype=INT32.numpy), lanes)
        function = partial(choosing, values.tolist(), dtype)
        cases[f"constants of {dtype}"] = function, [positions], values[positions]
    return cases


def everything(lanes):
    return arithmetic(lanes) | casts(lanes) | reductions(lanes) | constants(lanes) | bitcasts()


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("lanes", [1, 4])
def test_operations_agree_with_numpy_at_extreme_values(machine, lanes):
    check_rows(machine, everything(lanes))


@pytest.mark.slow("compiles many kernels")
def test_halves_widen_exactly_and_round_to_nearest_even(machine):
    check_rows(machine, halves(8))


@pytest.mark.parametrize("lanes", [3, 16])
def test_casts_and_reductions_take_any_number_of_lanes(machine, lanes):
    sources = ("float32", "int64")
    some = {name: case for name, case in casts(lanes).items() if name.startswith(sources)}
    check_rows(machine, some | reductions(lanes))


def test_floats_are_summed_in_the_same_order_everywhere(machine):
    x = np.random.default_rng(0).standard_normal((50, 9), np.float32)
    four = x[:, :4] + x[:, 4:8]
    two = four[:, :2] + four[:, 2:]
    check_rows(machine, {"sum": (e.reduce_sum, [x], two[:, :1] + two[:, 1:] + x[:, 8:])})


@pytest.mark.parametrize("isa", [*machines.X86, "neon"])
def test_no_cast_or_rounding_calls_a_library(isa):
    cases = {(name, lanes): case for lanes in (1, 3) for name, case in casts(lanes).items()}
    cases |= {name: case for name, case in arithmetic(1).items() if "round" in name}
    instructions = machines.cpu(isa).instruction_set
    text = assembly(print_llvm(row_program(cases)[0], instructions, False), instructions)
    called = re.findall(r"^\s+(?:callq|bl)\s+(\S+)", text, re.MULTILINE)
    assert {name.partition("@")[0] for name in called} == {"run", "run.stage0"}


@pytest.mark.slow("compiles a large kernel with NVRTC")
def test_nvrtc_takes_every_operation():
    program, _, _ = row_program(everything(2), block=1)
    assert find_nvrtc().compile(print_cuda(program), "sm_80").image


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda byte: byte + e.cast(byte, "int32"), "expected uint8, not int32"),
        (lambda byte: byte * 0.5, "expected uint8, not 0.5"),
        (lambda byte: byte + 256, "256 does not fit in uint8"),
        (lambda byte: byte / 2, "/ is not defined for uint8"),
        (lambda byte: e.exp(byte), "exp is not defined for uint8"),
        (lambda byte: (byte < 1) + 1, r"\+ is not defined for bool"),
        (lambda byte: e.cast(byte, "float16") >> 1, ">> is not defined for float16"),
        (lambda byte: ~e.cast(byte, "float32"), "~ is not defined for float32"),
        (lambda byte: e.logical_not(byte), "expected bool, not uint8"),
        (lambda byte: e.select(byte, 1.0, 2.0), "cannot select float32 by uint8"),
        (lambda byte: e.bitcast(byte, "int32"), "cannot bitcast uint8 to int32"),
    ],
)
def test_operands_of_the_wrong_type_are_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(e.constant(1, dtype="uint8"))
