"""Multiplies by a reciprocal, which can be hoisted, where one divisor serves many elements."""

import math
from dataclasses import replace

from tuner.ops.formulas.terms import (
    Apply,
    Constant,
    Formula,
    Source,
    Stage,
    Term,
    reads_of,
    rewritten,
    walk,
    with_sources,
)


def with_reciprocals(formula: Formula) -> Formula:
    """Replace divisions by a shared divisor with products by its reciprocal.

    A formula that truncates, rounds or compares floats is left alone: there a last bit may decide.
    """
    if any(map(_is_discontinuous, walk(*(stage.body for stage in formula.stages)))):
        return formula
    done: dict[Source, Stage] = {}
    for stage in formula.stages:
        body = rewritten(with_sources(stage.body, done), change=_product)
        done[stage] = replace(stage, body=body)
    return Formula(formula.inputs, tuple(done.values()), tuple(done[s] for s in formula.outputs))


def _is_discontinuous(term: Term) -> bool:
    if not isinstance(term, Apply) or not term.arguments[0].dtype.is_float:
        return False
    return term.function == "round" or not term.dtype.is_float


def _product(term: Term) -> Term:
    if not (isinstance(term, Apply) and term.function == "divide"):
        return term
    dividend, divisor = term.arguments
    is_exact = isinstance(divisor, Constant) and abs(math.frexp(divisor.value)[0]) == 0.5
    # A size divides alike whether it is known now or at run time.
    if dividend.axes <= divisor.axes or not (is_exact or reads_of(divisor)):
        return term
    reciprocal = Apply(term.dtype, "divide", (Constant(term.dtype, 1.0), divisor))
    return Apply(term.dtype, "multiply", (dividend, reciprocal))
