"""Prints expressions as CUDA C.

The IR's indices have 64 bits, which a GPU is slow at. One is printed as `int` wherever its range
proves that 32 are enough. A vector is computed lane by lane.
"""

from typing import NamedTuple

from tuner.codegen.buffer import Buffer
from tuner.codegen.cuda_types import lane_of, literal, make_vector, name_of, type_name
from tuner.codegen.expansions import expand
from tuner.codegen.instructions import InstructionCall
from tuner.codegen.opcodes import COMPARISONS, Opcode
from tuner.codegen.ranges import Range, range_of
from tuner.codegen.value_types import FLOAT, INDEX, Type
from tuner.codegen.values import Const, Expr, Index, Load, Operation, Shuffle, Var, as_expr
from tuner.core.dtypes import FLOAT16

_ATOM, _UNARY, _LOOSEST = 9, 8, 0
# With their precedences. Those of bit operations do not matter, as they are always in brackets.
_OPERATORS = {
    Opcode.MULTIPLY: ("*", 6),
    Opcode.DIVIDE: ("/", 6),
    Opcode.QUOTIENT: ("/", 6),
    Opcode.REMAINDER: ("%", 6),
    Opcode.ADD: ("+", 5),
    Opcode.SUBTRACT: ("-", 5),
    Opcode.LESS: ("<", 4),
    Opcode.LESS_EQUAL: ("<=", 4),
    Opcode.EQUAL: ("==", 3),
    Opcode.NOT_EQUAL: ("!=", 3),
    Opcode.AND: ("&", _LOOSEST),
    Opcode.OR: ("|", _LOOSEST),
    Opcode.XOR: ("^", _LOOSEST),
    Opcode.SHIFT_LEFT_IN_RANGE: ("<<", _LOOSEST),
    Opcode.SHIFT_RIGHT_IN_RANGE: (">>", _LOOSEST),
}
_OF_CONDITIONS = _OPERATORS | {
    Opcode.AND: ("&&", 2),
    Opcode.MINIMUM: ("&&", 2),
    Opcode.OR: ("||", 1),
    Opcode.MAXIMUM: ("||", 1),
    Opcode.XOR: ("!=", 3),
}
_OVERFLOWING = (Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY, Opcode.SHIFT_LEFT_IN_RANGE)
_INTEGER_FUNCTIONS = {Opcode.MINIMUM: "min", Opcode.MAXIMUM: "max"}
_FLOAT_FUNCTIONS = {
    Opcode.FMA: "fmaf",
    Opcode.ABSOLUTE: "fabsf",
    Opcode.ROUND: "rintf",
    Opcode.EXP: "expf",
    Opcode.FLUSHED_EXP: "expf",
    Opcode.LOG2: "log2f",
    Opcode.SQRT: "sqrtf",
    Opcode.ERFC: "erfcf",
    Opcode.MINIMUM: "min_or_nan",
    Opcode.MAXIMUM: "max_or_nan",
}


class Code(NamedTuple):
    text: str
    precedence: int = _ATOM
    is_wide: bool = False  # an index that is a `long long`

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def cast(self, c_type: str) -> "Code":
        return Code(f"({c_type}){self.within(_ATOM)}", _UNARY)

    def widened(self) -> "Code":
        return self if self.is_wide else self.cast("long long")._replace(is_wide=True)


class ExpressionPrinter:
    """Prints the expressions of one kernel, a statement at a time."""

    def __init__(self) -> None:
        self.ranges: dict[Var, Range] = {}
        self._temporaries: list[str] = []
        self._expanded: dict[Expr, Expr] = {}  # so that all lanes share one plain form
        self._count = 0

    def take_temporaries(self) -> list[str]:
        """The declarations that must come before the expressions printed since the last call."""
        temporaries, self._temporaries, self._expanded = self._temporaries, [], {}
        return temporaries

    def declaration(self, var: Var) -> str:
        if var.type == INDEX:
            return f"{'long long' if self._is_wide(var) else 'int'} {name_of(var)}"
        return f"{type_name(var.type)} {name_of(var)}"

    def value(self, expr: Index) -> str:
        expr = as_expr(expr)
        if expr.type.lanes == 1:
            return self.lane(expr, 0).text
        if isinstance(expr, Var):
            return name_of(expr)
        if isinstance(expr, Load) and expr.active == expr.type.lanes:
            return f"*(const {type_name(expr.type)}*)&{self.element(expr.buffer, expr.offset)}"
        return make_vector(expr.type, [self.lane(expr, n).text for n in range(expr.type.lanes)])

    def element(self, buffer: Buffer, offset: Index) -> str:
        return f"{name_of(buffer)}[{self.value(offset)}]"

    def lane(self, expr: Expr, lane: int) -> Code:
        match expr:
            case Var() if expr.type.lanes > 1:
                return Code(lane_of(expr, lane))
            case Var():
                return Code(name_of(expr), is_wide=expr.type == INDEX and self._is_wide(expr))
            case Const() if expr.type == INDEX:
                is_wide = not range_of(expr, {}).fits_32_bits
                suffix = "LL" if is_wide else ""
                return Code(f"{expr.value}{suffix}", _ATOM - (expr.value < 0), is_wide)
            case Const():
                return Code(literal(expr), _UNARY if expr.value < 0 else _ATOM)
            case Load() if lane < expr.active:
                return Code(self.element(expr.buffer, expr.offset + lane))
            case Load():
                return self.lane(Const(expr.type, 0), 0)
            case Shuffle():
                source, position = divmod(expr.pattern[lane], expr.first.type.lanes)
                return self.lane(expr.second if source else expr.first, position)
            case Operation(opcode=Opcode.VECTOR):
                return self.lane(expr.operands[lane], 0)
            case Operation() if code := self._operation(expr, lane):
                return code
        assert isinstance(expr, Operation | InstructionCall)
        if expr not in self._expanded:
            self._expanded[expr] = expand(self._let, expr)
        return self.lane(self._expanded[expr], lane)

    def _operation(self, operation: Operation, lane: int) -> Code | None:
        """Print one lane of an operation.

        Return None if C lacks it, so its plain form is needed.
        """
        opcode, source = operation.opcode, Type(operation.operands[0].type.dtype)
        result = Type(operation.type.dtype)

        def operands() -> list[Code]:
            return [self.lane(a, lane if a.type.lanes > 1 else 0) for a in operation.operands]

        if opcode in (operators := _OF_CONDITIONS if source.kind == "bool" else _OPERATORS):
            return self._infix(operation, *operators[opcode], *operands())
        if source == FLOAT and opcode in _FLOAT_FUNCTIONS:
            return _call(_FLOAT_FUNCTIONS[opcode], operands())
        if opcode in _INTEGER_FUNCTIONS:
            return _integer_call(_INTEGER_FUNCTIONS[opcode], operands(), result)
        match opcode:
            case Opcode.BROADCAST:
                return operands()[0]
            case Opcode.SELECT:
                parts = operands()
                is_wide = result == INDEX and any(part.is_wide for part in parts)
                return Code("{} ? {} : {}".format(*(p.within(1) for p in parts)), _LOOSEST, is_wide)
            case Opcode.CONVERT if result == INDEX:
                (data,) = operands()
                is_narrow = range_of(operation, {}).fits_32_bits
                return data.cast("int") if is_narrow else data.widened()
            case Opcode.CONVERT:
                return operands()[0].cast(type_name(result))
            case Opcode.BITCAST if source.bits == result.bits:
                (given,) = operation.operands
                bits = self.lane(self._loaded_whole(given) if source.is_half else given, lane)
                if result == FLOAT:
                    return _call("__uint_as_float", [bits])
                if source == FLOAT:
                    bits = _call("__float_as_uint", [bits])
                return bits.cast(type_name(result))
            case Opcode.WIDEN_HALF if source.dtype == FLOAT16:
                half = self._loaded_whole(operation.operands[0])
                return _call("widen_float16", [self.lane(half, lane)])
            case Opcode.NARROW_TO_HALF if result.dtype == FLOAT16:
                return _call("narrow_to_float16", operands())
            case Opcode.FROM_LANE_ABOVE:
                value, distance = operands()
                moved = _call("__shfl_down_sync", [Code("0xffffffffu"), value, distance])
                if result in (FLOAT, INDEX):
                    return moved._replace(is_wide=value.is_wide)
                return moved.cast(type_name(result))
        return None

    def _infix(
        self, operation: Operation, symbol: str, precedence: int, left: Code, right: Code
    ) -> Code:
        source = Type(operation.operands[0].type.dtype)
        if source.kind in ("int", "uint") and operation.opcode not in COMPARISONS:
            if operation.opcode in _OVERFLOWING:  # which C defines only for unsigned types
                unsigned = "unsigned long long" if source.bits == 64 else "unsigned"
                left, right = left.cast(unsigned), right.cast(unsigned)
            text = f"{left.within(_UNARY)} {symbol} {right.within(_UNARY)}"
            return Code(text, _LOOSEST).cast(type_name(source))
        is_index = operation.type == INDEX
        is_wide = is_index and (left.is_wide or right.is_wide)
        if is_index and not is_wide and not range_of(operation, self.ranges).fits_32_bits:
            left, is_wide = left.widened(), True
        last = right.within(precedence + 1)
        if symbol == "+" and isinstance(operation.operands[1], Const) and last.startswith("-"):
            symbol, last = "-", last[1:]
        return Code(f"{left.within(precedence)} {symbol} {last}", precedence, is_wide)

    def _loaded_whole(self, expr: Expr) -> Expr:
        """A vector in memory is read in one access, for all its lanes."""
        if not (isinstance(expr, Load) and expr.active > 1):
            return expr
        if expr not in self._expanded:
            self._expanded[expr] = self._let(expr)
        return self._expanded[expr]

    def _let(self, expr: Expr) -> Expr:
        if isinstance(expr, Var | Const):
            return expr
        self._count += 1
        var, value = Var(expr.type, f"_t{self._count}"), self.value(expr)
        self._temporaries.append(f"const {self.declaration(var)} = {value};")
        return var

    def _is_wide(self, var: Var) -> bool:
        return not range_of(var, self.ranges).fits_32_bits


def _call(function: str, arguments: list[Code]) -> Code:
    return Code(f"{function}({', '.join(argument.text for argument in arguments)})")


def _integer_call(function: str, arguments: list[Code], result: Type) -> Code:
    if result != INDEX:
        return _call(function, arguments).cast(type_name(result))
    if any(argument.is_wide for argument in arguments):
        return _call(function, [argument.widened() for argument in arguments])._replace(
            is_wide=True
        )
    return _call(function, arguments)
