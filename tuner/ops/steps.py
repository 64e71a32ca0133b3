"""A chain of ops as text, so that what a graph fuses is still a plain workload.

    mean(x0, axes=[-1], keep=True); subtract(x0, t0); multiply(t1, x1)

x0, x1... are the inputs, and t0, t1... the results of the steps. The last one is the chain's.
"""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BeforeValidator

from tuner.core.dtypes import FLOAT32
from tuner.core.fields import Dims, is_list, known
from tuner.core.op import Array
from tuner.ops.formulas.building import trace
from tuner.ops.formulas.defined import DefinedOp
from tuner.ops.formulas.terms import Formula, Source
from tuner.ops.formulas.values import Tensor
from tuner.ops.registry import find_op
from tuner.ops.workload import Workload

MOST_STEPS = 32

_T = TypeVar("_T")


class StepOp(DefinedOp):
    """An op that can be a step: it has one output, whose shape `define` works out."""

    is_elementwise: ClassVar[bool] = False


class Step(NamedTuple):
    op: str
    operands: tuple[str, ...]
    attributes: Mapping[str, Any]

    def at(self, shapes: Sequence[Dims]) -> StepOp:
        """Return the step's op, for operands of these shapes."""
        fields = Workload(self.op, **find_op(self.op).infer(*shapes, **self.attributes)).fields
        tensors = [*fields.input_types().values(), *fields.output_types().values()]
        is_float = all(tensor.dtype == FLOAT32 for tensor in tensors)
        if not (isinstance(fields, StepOp) and fields.has_formula() and is_float):
            raise ValueError(f"{self.op} cannot be a step")
        if [tensor.shape for tensor in fields.input_types().values()] != [*map(tuple, shapes)]:
            raise ValueError(f"{self} has the wrong operands")
        return fields

    def at_ranks(self, operands: Sequence[Any]) -> StepOp:
        """Return the step's op with every extent 1, for what depends only on ranks."""
        return self.at([(1,) * len(operand.shape) for operand in operands])

    def __str__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in sorted(self.attributes.items()))
        return f"{self.op}({', '.join([*self.operands, *settings])})"


@dataclass(frozen=True)
class Steps:
    steps: tuple[Step, ...]

    @property
    def inputs(self) -> int:
        names = (name for step in self.steps for name in step.operands if name[0] == "x")
        return 1 + max((int(name[1:]) for name in names), default=0)

    @property
    def are_elementwise(self) -> bool:
        return all(getattr(find_op(step.op), "is_elementwise", False) for step in self.steps)

    def shape(self, shapes: Sequence[Dims]) -> Dims:
        return self._run(shapes, lambda step, own: known(step.at(own).output_types()["y"].shape))

    def reference(self, *inputs: Array) -> Array:
        return self._run(inputs, lambda step, own: step.at([a.shape for a in own]).reference(*own))

    def define(self, *inputs: Tensor) -> Tensor:
        return self._run(inputs, lambda step, own: step.at_ranks(own).define(*own))

    def formula(self, shapes: Sequence[Dims]) -> Formula:
        sources = [Source(f"x{number}", shape, FLOAT32) for number, shape in enumerate(shapes)]
        return trace(self.define, sources, FLOAT32, is_trusted=True)

    def _run(self, inputs: Sequence[_T], apply: Callable[[Step, list[_T]], _T]) -> _T:
        values = {f"x{number}": given for number, given in enumerate(inputs)}
        for number, step in enumerate(self.steps):
            values[f"t{number}"] = result = apply(step, [values[name] for name in step.operands])
        return result

    def __str__(self) -> str:
        return "; ".join(map(str, self.steps))


@lru_cache(maxsize=256)
def read_steps(text: str) -> Steps:
    """The text is only parsed, and never run. Raises `ValueError`."""
    try:
        statements = ast.parse(text.strip()).body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"must be steps such as 'add(x0, x1); exp(t0)', not {text!r}") from None
    if not 1 <= len(statements) <= MOST_STEPS:
        raise ValueError(f"must have from 1 to {MOST_STEPS} steps")
    return Steps(tuple(map(_read_step, statements, range(len(statements)))))


def _read_step(statement: ast.stmt, number: int) -> Step:
    match statement:
        case ast.Expr(ast.Call(ast.Name() | ast.Attribute(ast.Name()) as op, arguments, keywords)):
            operands = tuple(map(ast.unparse, arguments))
            for name in operands:
                is_named = re.fullmatch(r"[xt](0|[1-9][0-9]?)", name)
                if not is_named or (name[0] == "t" and int(name[1:]) >= number):
                    raise ValueError(f"{name} is neither an input nor an earlier step's result")
            attributes = {str(k.arg): ast.literal_eval(k.value) for k in keywords}
            return Step(ast.unparse(op), operands, attributes)
    raise ValueError(f"{ast.unparse(statement)!r} is no call of an op")


def _steps_text(given: Any) -> str:
    """The command line gives text that has commas as a list."""
    text = ",".join(map(str, given)) if is_list(given) else str(given)
    return text and str(read_steps(text))


StepsText = Annotated[str, BeforeValidator(_steps_text)]
