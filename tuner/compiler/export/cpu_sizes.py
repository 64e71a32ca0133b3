"""Prints symbolic sizes as LLVM, at the start of a library's function."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from tuner.compiler.export.assembly import Assembly
from tuner.core import dims
from tuner.core.bounds import MAX_EXTENT
from tuner.core.dims import Factor, Size, Symbol
from tuner.core.fields import MAX_ELEMENTS
from tuner.runtime.cpu.memory import ALIGNMENT

DECLARATIONS = "\n".join(
    f"declare {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64, i64)" for name in ("add", "mul")
)


class SizePrinter:
    """Prints the computation of a function's symbolic sizes.

    Each expression is printed once. All lie in the entry block, so any step may use them.

    It gathers the faults for which sizes are refused, overflow among them. Without an assembly, it
    serves a function that has no run-time sizes.
    """

    def __init__(self, assembly: Assembly | None) -> None:
        self.lines, self.levels, self._faults = list[str](), list[str](), list[str]()
        self._printed: dict[Size | Factor, str] = {}
        if assembly is None or not assembly.sizes:
            return
        self._names = {size.label: f"%{size.name}" for size in assembly.sizes}
        self._faults += [self.test("ugt", own, MAX_EXTENT) for own in self._names.values()]
        self._faults += [self.test("eq", self(condition), 0) for condition in assembly.conditions]
        for shape in assembly.shapes:
            self._faults += [self.test("ugt", self(extent), MAX_EXTENT) for extent in shape]
            self._faults.append(self.test("ugt", self.elements(shape), MAX_ELEMENTS))
        for inputs, outputs in assembly.nonempty:
            lacks_input = self._any(self.test("eq", self(count), 0) for count in inputs)
            has_output = self.test("ne", self(outputs), 0)
            self._faults.append(self._emit(f"and i1 {lacks_input}, {has_output}"))
        for below in assembly.arena.levels:
            ends = (self._add(self.levels[level], self._rounded(size)) for level, size in below)
            self.levels.append(reduce(partial(self._extreme, "sgt"), ends, "0"))

    def __call__(self, size: Size) -> str:
        if isinstance(size, int):
            return str(max(min(size, 2**63 - 1), -(2**63)))
        if size not in self._printed:
            terms = (
                reduce(self._multiply, map(self._factor, factors), self(coefficient))
                for coefficient, factors in dims.ordered_terms(size)
            )
            self._printed[size] = reduce(self._add, terms)
        return self._printed[size]

    def elements(self, shape: Sequence[Size]) -> str:
        return reduce(self._multiply, map(self, shape), "1")

    def test(self, comparison: str, a: str, b: str | int) -> str:
        return self._emit(f"icmp {comparison} i64 {a}, {b}")

    def is_refused(self) -> str:
        """Ask this last, as every expression may add a fault."""
        return self._any(self._faults)

    def _factor(self, factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return self._names[factor.name]
        if factor not in self._printed:
            self._printed[factor] = self._applied(factor.function, [*map(self, factor.operands)])
        return self._printed[factor]

    def _applied(self, function: object, operands: list[str]) -> str:
        first, *others = operands
        match function:
            case dims.floor_divide:
                return self._floor_divide(first, *others)
            case dims.minimum | dims.maximum:
                return self._extreme("slt" if function is dims.minimum else "sgt", first, *others)
            case dims.broadcast:
                return reduce(lambda a, b: self._select(self.test("eq", a, 1), b, a), operands)
        return self._select(
            self.test("eq" if function is dims.if_zero else "slt", first, 0), *others
        )

    def _floor_divide(self, dividend: str, divisor: str) -> str:
        is_usable = self.test("sgt", divisor, 0)
        safe = self._select(is_usable, divisor, "1")
        quotient, rest = (self._emit(f"{op} i64 {dividend}, {safe}") for op in ("sdiv", "srem"))
        floor = self._add(quotient, self._select(self.test("slt", rest, 0), "-1", "0"))
        return self._select(is_usable, floor, "0")

    def _rounded(self, size: Size) -> str:
        return self._emit(f"and i64 {self._add(self(size), str(ALIGNMENT - 1))}, {-ALIGNMENT}")

    def _add(self, a: str, b: str) -> str:
        return self._checked("add", a, b)

    def _multiply(self, a: str, b: str) -> str:
        return b if a == "1" else self._checked("mul", a, b)

    def _checked(self, name: str, a: str, b: str) -> str:
        pair = self._emit(f"call {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64 {a}, i64 {b})")
        self._faults.append(self._emit(f"extractvalue {{i64, i1}} {pair}, 1"))
        return self._emit(f"extractvalue {{i64, i1}} {pair}, 0")

    def _extreme(self, comparison: str, a: str, b: str) -> str:
        return self._select(self.test(comparison, a, b), a, b)

    def _select(self, condition: str, a: str, b: str) -> str:
        return self._emit(f"select i1 {condition}, i64 {a}, i64 {b}")

    def _any(self, conditions: Iterable[str]) -> str:
        return reduce(lambda a, b: self._emit(f"or i1 {a}, {b}"), conditions, "false")

    def _emit(self, instruction: str) -> str:
        self.lines.append(f"  %v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"
