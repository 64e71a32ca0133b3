"""The contract of an op: what is computed, whatever the device."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from tuner.core.fields import Dims, Shape, known, one_of

Array = NDArray[Any]

_EPSILON = float(np.finfo(np.float32).eps)
# Past this many terms rounding could hide a dropped one, so test data is made to sum exactly.
_LONGEST_INEXACT_SUM = 2**16
DRIFT = 2.5e-4
"""The relative error that a sum of terms of one sign may have."""
# Each addition may be off by half of _EPSILON, so no shorter sum can drift that far.
_LONGEST_STEADY_SUM = 2**13
_LEVEL = 0.7  # no power of two, so that every addition rounds


class Op(BaseModel):
    """Subclass this, declare the workload's fields as pydantic fields, and `register_op` it.

    A validator turns each spelling of a field into one form, and raises `ValueError`, or
    `WorkloadError` where several fields disagree.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: ClassVar[str]
    dtype: Annotated[str, one_of("float32")] = "float32"

    @abstractmethod
    def inputs(self) -> dict[str, Shape]:
        """The name and shape of each input, in calling order."""

    @abstractmethod
    def outputs(self) -> dict[str, Shape]:
        """The name and shape of each output."""

    if TYPE_CHECKING:
        reference: ClassVar[Callable[..., Any]]  # each op names its own inputs
    else:

        @abstractmethod
        def reference(self, *inputs: Array) -> Array | tuple[Array, ...]:
            """The right answer, in NumPy. It is given float64 inputs."""

    @classmethod
    def infer(cls, *shapes: Dims, **attributes: Any) -> dict[str, Any]:
        """In a graph: the workload's fields, from its inputs' shapes and the node's attributes.

        As it stands, it fills a field `input` with the first shape, and `shapes` with them all.
        """
        found = {"input": shapes[0] if shapes else (), "shapes": shapes}
        return {name: found[name] for name in found if name in cls.model_fields} | attributes

    @classmethod
    def channel_axis(cls, **attributes: Any) -> int | None:
        """The axis of the first input that a graph may not leave unknown."""
        return None

    @property
    def is_view(self) -> bool:
        """Whether the output is the first input's own memory, under another shape."""
        return False

    def flops(self) -> int:
        """Floating-point operations in one call; a multiply-add is two."""
        return 0

    def least_flops(self) -> float:
        """Fewer operations than any kernel can do with, however clever. It bounds a call's time."""
        return sum(math.prod(known(shape)) for shape in self.outputs().values())

    def terms(self) -> int:
        """How many terms are summed into one output element."""
        return 1

    def term_scale(self) -> float:
        """The largest term of that sum on `random_inputs`. None is under a quarter of it."""
        return 1.0

    def random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        """Signed data to check kernels on. No value is near zero, so every term matters."""
        arrays = {}
        for name, shape in self.inputs().items():
            values = rng.random(known(shape), dtype=np.float32)
            values -= 0.5
            values += np.copysign(np.float32(0.5), values)
            arrays[name] = np.sign(values) if self.terms() > _LONGEST_INEXACT_SUM else values
        return arrays

    def level_inputs(self) -> dict[str, Array] | None:
        """For a long sum, data whose terms are all alike. None if there is no need for them.

        The errors of signed terms cancel. Those of equal terms add up, and show a kernel that does
        not sum in blocks. An op with `random_inputs` of its own must give these itself, if at all.
        """
        has_plain_data = type(self).random_inputs is Op.random_inputs
        return self._level_inputs() if has_plain_data else None

    def _level_inputs(self) -> dict[str, Array] | None:
        if self.terms() <= _LONGEST_STEADY_SUM:
            return None
        return {name: np.full(known(s), _LEVEL, np.float32) for name, s in self.inputs().items()}

    def tolerance(self, expected: Array) -> Array:
        """How far each element of a float32 result may lie from `expected`, on `random_inputs`.

        Rounding errors and partial sums each grow as the root of the number of terms.
        """
        summation = 4 * _EPSILON * min(self.terms(), _LONGEST_INEXACT_SUM) * self.term_scale()
        return np.asarray(summation + 16 * _EPSILON * np.abs(expected))

    def expected(self, *inputs: Array) -> tuple[Array, ...]:
        """The reference's outputs, computed in float64."""
        result = self.reference(*(np.asarray(array, dtype=np.float64) for array in inputs))
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def traits(self) -> dict[str, float]:
        """Where this workload lies among the op's others, for one to learn from its neighbours.

        A size that doubles moves it by 1.
        """
        traits = {}
        for field, value in self.model_dump(mode="json").items():
            for place, item in enumerate(value if isinstance(value, list) else [value]):
                if isinstance(item, int) and not isinstance(item, bool):
                    traits[f"{field} {place}"] = math.log2(max(item, 1))
                else:
                    traits[f"{field} {place} is {item}"] = 0.25
        return traits

    def identity(self) -> dict[str, Any]:
        """The fields that are not at their default, so that a new field orphans no schedule."""
        return self.model_dump(mode="json", exclude_defaults=True)
