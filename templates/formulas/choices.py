"""What the CPU's and the GPU's formula templates share: the knobs that place each stage."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from tuner.codegen.builder import Builder
from tuner.codegen.tensor import Tensor
from tuner.core.dims import is_known
from tuner.core.dtypes import DTYPES
from tuner.core.errors import CompileError, WorkloadError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.core.tensor_type import TensorType
from tuner.ops.formulas.defined import DefinedOp
from tuner.ops.formulas.terms import (
    Apply,
    Formula,
    Source,
    Stage,
    reads_of,
    reductions_of,
    volume,
    walk,
)
from tuner.ops.registry import find_op
from tuner.templates.formulas.placement import inlined, may_inline, splittable_sum, with_split_sums
from tuner.templates.formulas.reciprocals import with_reciprocals
from tuner.templates.formulas.reshaping import reshaped
from tuner.templates.knob import Knob
from tuner.templates.template import Template

_CHEAP = {"add", "subtract", "multiply", "negative", "abs", "float32"}
_MOST_PADDED_USES = 64  # of each element; with more, a padded copy is repaid


class FormulaTemplate(Template[DefinedOp]):
    """A stage's knobs are named `STAGE_KNOB`."""

    ops = ()
    dtypes = tuple(DTYPES)
    any_shape = True

    def __init__(
        self, op: DefinedOp, target: ResolvedTarget, typical: Formula | None = None
    ) -> None:
        """`typical` is the formula to choose knobs for, if not the op's at its own sizes."""
        super().__init__(op, target)
        self._typical, self._placed = typical, dict[Any, Formula]()

    @classmethod
    def takes_op(cls, op: str) -> bool:
        return defined_op(op) is not None

    def applies(self) -> bool:
        return self.op.has_formula()

    def takes_sizes(self, inputs: Mapping[str, TensorType]) -> bool:
        if self.op.is_trusted:
            return True
        try:
            return _outline(self.op.formula_for(inputs, {})) == _outline(self.formula)
        except WorkloadError:  # its indices cannot be shown to fit at every size
            return False

    @cached_property
    def formula(self) -> Formula:
        return reshaped(self._typical or self.op.formula)

    def knobs(self) -> Mapping[str, Knob]:
        knobs = self.own_knobs() | self._knobs
        if not self.op.is_trusted:
            return knobs
        # A built-in op had nothing to tune before it had a formula, and strict builds must pass.
        return {n: Knob(k.meaning, k.values, k.default, k.default) for n, k in knobs.items()}

    def own_knobs(self) -> dict[str, Knob]:
        """Return the knobs that belong to no stage."""
        return {}

    @abstractmethod
    def stage_knobs(self, stage: Stage) -> dict[str, Knob]:
        """Return the knobs of a stage that is not inlined, by their names within the stage."""

    @abstractmethod
    def places(self, stage: Stage) -> list[str]:
        """Where an intermediate stage may be computed, other than inline, the usual first."""

    @abstractmethod
    def parts(self, stage: Stage, length: int) -> Knob | None:
        """The parts that its reduction may be cut into, along a first axis of this length."""

    def placed(self, config: Mapping[str, Any], formula: Formula | None = None) -> Formula:
        """The formula with a config's stages inlined and its sums split."""
        formula, names = formula or self.formula, [stage.name for stage in self.formula.stages]
        inline = frozenset(name for name in names if config.get(f"{name}_place") == "inline")
        parts = {name: config.get(f"{name}_parts", 1) for name in names}
        if (key := (formula, inline, *parts.values())) not in self._placed:
            self._placed[key] = with_split_sums(with_reciprocals(inlined(formula, inline)), parts)
        return self._placed[key]

    def begin(self, k: Builder, config: Config) -> tuple[Formula, dict[Source, Tensor]]:
        """The placed formula at the builder's own sizes, and its inputs and outputs there."""
        inputs, outputs = tensor_types(k, self.op)
        if not self.takes_sizes(inputs):
            raise CompileError(f"the stages of {self.op.name} depend on its run-time size")
        formula = self.placed(config, reshaped(self.op.formula_for(inputs, outputs)))
        named = zip([*inputs, *outputs], [*formula.inputs, *formula.outputs], strict=True)
        return formula, {own: k[name].reshape(*map(k.index_of, own.shape)) for name, own in named}

    @cached_property
    def usually_inlined(self) -> frozenset[str]:
        """The stages that are inlined by default: those for which it adds little or no work."""
        chosen: set[str] = set()
        for stage in self.formula.stages:
            if may_inline(self.formula, stage):
                current = inlined(self.formula, chosen)
                (own,) = (other for other in current.stages if other.name == stage.name)
                if _is_worth_inlining(current, own):
                    chosen.add(stage.name)
        return frozenset(chosen)

    @cached_property
    def usual_formula(self) -> Formula:
        return inlined(self.formula, self.usually_inlined)

    @cached_property
    def _knobs(self) -> dict[str, Knob]:
        usual = {stage.name: stage for stage in self.usual_formula.stages}
        knobs: dict[str, Knob] = {}
        for given in self.formula.stages:
            stage, own = usual.get(given.name, given), {}
            if given not in self.formula.outputs:
                places = self.places(stage) + ["inline"] * may_inline(self.formula, given)
                default = places[0] if given.name in usual else "inline"
                own["place"] = Knob("where it is computed", places, default=default)
            whole = splittable_sum(stage)
            if whole and is_known(stage.shape) and isinstance(n := whole.over[0].extent, int):
                own |= {"parts": knob} if (knob := self.parts(stage, n)) else {}
            own |= self.stage_knobs(stage)
            knobs |= {f"{stage.name}_{name}": k for name, k in own.items()}
        return knobs


def defined_op(name: str) -> type[DefinedOp] | None:
    """A user's subclass of a built-in op may compute anything, so it has no formula."""
    with suppress(WorkloadError):
        op = find_op(name)
        if issubclass(op, DefinedOp) and (op.__module__.startswith("tuner.") or not op.is_trusted):
            return op
    return None


def tensor_types(k: Builder, op: DefinedOp) -> tuple[dict[str, TensorType], ...]:
    """Return the types of the kernel's inputs, and those of its outputs."""
    sides = op.input_types(), op.output_types()
    return tuple({name: k[name].buffer.type for name in side} for side in sides)


def settings(config: Mapping[str, Any], stage: Stage) -> dict[str, Any]:
    """A stage's own knobs, by their own names."""
    named = ((name.rpartition("_"), value) for name, value in config.items())
    return {knob: value for (owner, _, knob), value in named if owner == stage.name}


def _outline(formula: Formula) -> list[str]:
    return [stage.name for stage in formula.stages]


def _is_worth_inlining(formula: Formula, stage: Stage) -> bool:
    uses, is_summed = 0, False
    for reader in formula.stages:
        summed = {r: whole for whole in reductions_of(reader.body) for r in reads_of(whole.body)}
        for read in reads_of(reader.body):
            if read.source is stage:
                uses += volume(
                    {*reader.axes, *read.axes, *(summed[read].over if read in summed else ())}
                )
                is_summed |= read in summed
    if uses <= 1.5 * volume(stage.axes):
        return True
    work = [term for term in walk(stage.body) if isinstance(term, Apply)]
    if work and all(term.function in ("where", "and") for term in work):  # it only pads
        return uses <= _MOST_PADDED_USES * volume(stage.axes)
    is_cheap = len(work) <= 2 and all(term.function in _CHEAP for term in work)
    return is_cheap and not (is_summed and uses > 4 * volume(stage.axes))
