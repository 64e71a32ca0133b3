"""Builds a formula's stages and reductions from a user's functions, and traces a whole formula."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tuner.core.dtypes import BOOL, DTYPES, FLOAT32, INT32, INT64, DType
from tuner.core.fields import is_list
from tuner.ops.formulas.checks import check_stage
from tuner.ops.formulas.indices import Axis
from tuner.ops.formulas.terms import (
    Apply,
    Formula,
    Reduce,
    Source,
    Stage,
    Term,
    reads_of,
    with_sources,
)
from tuner.ops.formulas.values import (
    Extent,
    FormulaError,
    Notes,
    Tensor,
    Value,
    as_size,
    as_term,
    callers_frame,
    converted,
    current_notes,
    notes,
)

Body = Callable[..., Any]


def tensor(shape: Any, body: Body, name: str = "", axes: Sequence[str] = ()) -> Tensor:
    """`axes` names the indices, where the body's parameters do not."""
    extents = _extents(shape)
    own, term = _evaluate(extents, body, axes)
    stage = Stage(name, tuple(axis.extent for axis in own), _stored_dtype(term), own, term)
    if not current_notes().is_trusted:
        check_stage(stage, current_notes())
    current_notes().frames[stage] = callers_frame()
    return Tensor(stage, extents)


def reduce(function: str, extents: Any, body: Body, axes: Sequence[str] = ()) -> Value:
    over, term = _evaluate(_extents(extents), body, axes)
    if function == "add" and not term.dtype.is_float and term.dtype not in (INT32, INT64):
        term = converted(term, INT32 if term.dtype.itemsize < 4 else INT64)
    elif term.dtype == BOOL:  # whether any or all hold
        return Value(converted(Reduce(INT32, function, over, converted(term, INT32)), BOOL))
    return Value(Reduce(term.dtype, function, over, term) if over else term)


def trace(function: Body, inputs: Sequence[Source], dtype: DType, is_trusted: bool) -> Formula:
    """Call a formula's function on its inputs. Float outputs take `dtype`, if that is a half."""
    token = notes.set(Notes(is_trusted))
    try:
        returned = function(*map(Tensor, inputs))
        results = returned if isinstance(returned, tuple | list) else [returned]
        if not results or returned is None:
            raise FormulaError("a formula must return a tensor, or several")
        outputs: list[Stage] = []
        for result in results:
            outputs.append(_as_output(result, outputs))
        if dtype.is_float and dtype != FLOAT32:  # other stages must not read what is rounded
            read = _stages_read_by(outputs)
            outputs = [_as_output(Tensor(stage), [*read]) for stage in outputs]
        return _finished(tuple(inputs), outputs, dtype, current_notes())
    finally:
        notes.reset(token)


def _extents(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if is_list(shape) else (shape,)


def _evaluate(
    extents: Sequence[Any], body: Body, names: Sequence[str]
) -> tuple[tuple[Axis, ...], Term]:
    if not callable(body):
        raise FormulaError("give the element as a function of its indices: `lambda i, j: ...`")
    parameters = inspect.signature(body).parameters.values()
    named = names or [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    axes = tuple(
        Axis(named[number] if number < len(named) else f"i{number}", as_size(extent))
        for number, extent in enumerate(extents)
    )
    for axis, extent in zip(axes, extents, strict=True):
        if isinstance(extent, Extent):
            current_notes().origins[axis] = extent.origin
    return axes, as_term(body(*(Value(axis.index) for axis in axes)))


def _stored_dtype(body: Term) -> DType:
    """Return the dtype in which a body is stored. A cast at its top may make that a half."""
    return _cast_of(body) or body.dtype


def _cast_of(body: Term) -> DType | None:
    return DTYPES.get(body.function) if isinstance(body, Apply) else None


def _as_output(result: Any, earlier: Sequence[Stage]) -> Stage:
    """Return a result as a stage of its own, copying a scalar, an input or a repeated output."""
    if not isinstance(result, Tensor):
        result = tensor((), lambda: result)
    elif not isinstance(result.source, Stage) or result.source in earlier:
        original = result
        result = tensor(original.shape, lambda *at: original[at])
    stage: Stage = result.source
    return stage


def _stages_read_by(stages: Sequence[Stage]) -> set[Stage]:
    found, waiting = set[Stage](), [*stages]
    while waiting:
        sources = {read.source for read in reads_of(waiting.pop().body)}
        waiting += (new := {source for source in sources if isinstance(source, Stage)} - found)
        found |= new
    return found


def _finished(
    inputs: tuple[Source, ...], outputs: Sequence[Stage], dtype: DType, kept: Notes
) -> Formula:
    """The stages that the outputs need, in order, each with a name of its own."""
    taken, final = {source.name for source in inputs}, dict[Source, Stage]()

    def visit(stage: Stage) -> Stage:
        if stage in final:
            return final[stage]
        if not stage.body.axes <= set(stage.axes):
            stray = min(axis.name for axis in stage.body.axes - set(stage.axes))
            raise FormulaError(f"a tensor uses the index {stray} of another; define it outside")
        for read in reads_of(stage.body):
            if isinstance(read.source, Stage):
                visit(read.source)
        stem = name = stage.name or _variable_of(stage, kept) or ("y" if stage in outputs else "t")
        for number in range(2, len(taken) + 3):
            if name in taken:
                name = f"{stem}{number}"
        taken.add(name)
        body = with_sources(stage.body, final)
        if stage in outputs and dtype.is_float and dtype != body.dtype == FLOAT32:
            body = body if _cast_of(body) else converted(body, dtype)
        final[stage] = replace(stage, name=name, body=body, dtype=_stored_dtype(body))
        return final[stage]

    results = tuple(map(visit, outputs))
    return Formula(inputs, tuple(final.values()), results)


def _variable_of(stage: Stage, kept: Notes) -> str:
    """The name that the user's function gave it."""
    variables = kept.frames[stage].f_locals.items()
    return next((n for n, v in variables if isinstance(v, Tensor) and v.source is stage), "")
