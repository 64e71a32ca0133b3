"""The contract of an op: what is computed, whatever the device."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, field_validator

from tuner.core.dtypes import FLOAT32, DType
from tuner.core.fields import Dims, Shape, known, one_of
from tuner.core.tensor_type import TensorType
from tuner.core.tracing import holds_traced_size

Array = NDArray[Any]

EPSILON = float(np.finfo(np.float32).eps)
# Past this many terms rounding could hide a dropped one, so test data is made to sum exactly.
_LONGEST_INEXACT_SUM = 2**16
DRIFT = 2.5e-4
"""The relative error that a sum of terms of one sign may have."""
# Each addition may be off by half of EPSILON, so no shorter sum can drift that far.
_LONGEST_STEADY_SUM = 2**13
_LEVEL = 0.7  # no power of two, so that every addition rounds


class Op(BaseModel):
    """Subclass this, declare the workload's fields as pydantic fields, and `register_op` it.

    A validator turns each spelling of a field into one form, and raises `ValueError`, or
    `WorkloadError` where several fields disagree.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: ClassVar[str]
    takes_empty_inputs: ClassVar[bool] = False  # in its kernels; else a model runs the reference
    dtype: Annotated[str, one_of("float32")] = "float32"

    @field_validator("*", mode="wrap")
    @classmethod
    def _pass_traced_sizes(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """A field with a run-time size in it is validated when a call gives the size."""
        return _as_tuples(value) if holds_traced_size(value) else validate(value)

    @abstractmethod
    def inputs(self) -> Mapping[str, Shape | TensorType]:
        """The name and type of each input, in calling order. A plain shape has the op's `dtype`."""

    @abstractmethod
    def outputs(self) -> Mapping[str, Shape | TensorType]:
        """The name and type of each output. A plain shape has the op's `dtype`."""

    def input_types(self) -> dict[str, TensorType]:
        return self._typed(self.inputs())

    def output_types(self) -> dict[str, TensorType]:
        return self._typed(self.outputs())

    def _typed(self, tensors: Mapping[str, Shape | TensorType]) -> dict[str, TensorType]:
        return {
            name: given if isinstance(given, TensorType) else TensorType(given, self.dtype)
            for name, given in tensors.items()
        }

    def index_ranges(self) -> dict[str, range]:
        """For each input that indexes a table, the values that it may hold.

        A call with any other is refused before the kernel or the reference runs.
        """
        return {name: range(*bounds) for name, bounds in self.index_bounds().items()}

    def index_bounds(self) -> dict[str, tuple[int, int]]:
        """The start and stop of each of `index_ranges`, which a library with run-time sizes can
        trace. An op gives either."""
        return {}

    def value_check(self) -> Callable[..., None] | None:
        """A function of the inputs that a model calls before the kernel, to raise `ArrayError`."""
        return None

    if TYPE_CHECKING:
        reference: ClassVar[Callable[..., Any]]  # each op names its own inputs
    else:

        @abstractmethod
        def reference(self, *inputs: Array) -> Array | tuple[Array, ...]:
            """The right answer, in NumPy. It is given floats as float64, integers as int64."""

    @classmethod
    def infer(cls, *shapes: Dims, **attributes: Any) -> dict[str, Any]:
        """In a graph: the workload's fields, from its inputs' shapes and the node's attributes.

        As it stands, it fills a field `input` with the first shape, and `shapes` with them all.
        """
        found = {"input": shapes[0] if shapes else (), "shapes": shapes}
        return {name: found[name] for name in found if name in cls.model_fields} | attributes

    @classmethod
    def infer_dtypes(cls, *dtypes: DType | None) -> dict[str, Any]:
        """In a graph: the fields that its inputs' dtypes give.

        By default, an op that declares its own `dtype` field gets the first input's. None stands
        for a plain array or number, which then takes the dtype that the op wants.
        """
        first = next(filter(None, dtypes), FLOAT32)
        is_fixed = cls.model_fields["dtype"].metadata == Op.model_fields["dtype"].metadata
        return {} if is_fixed or first == FLOAT32 else {"dtype": first.name}

    @classmethod
    def channel_axis(cls, **attributes: Any) -> int | None:
        """The axis of the first input that a graph may not leave unknown."""
        return None

    @classmethod
    def compiled_in(cls, attributes: Mapping[str, Any]) -> Any:
        """In a graph: what its kernel's code takes from the attributes, and not from its shapes."""
        return attributes

    @property
    def is_low_precision(self) -> bool:
        """Whether it is a layer with a tensor in another format than float32."""
        return False

    @property
    def is_view(self) -> bool:
        """Whether the output is the first input's own memory, under another shape."""
        return False

    def flops(self) -> int:
        """Floating-point operations in one call; a multiply-add is two."""
        return 0

    def least_flops(self) -> float:
        """Fewer operations than any kernel can do with, however clever. It bounds a call's time."""
        return sum(math.prod(known(output.shape)) for output in self.output_types().values())

    def terms(self) -> int:
        """How many terms are summed into one output element."""
        return 1

    def term_scale(self) -> float:
        """The largest term of that sum on `random_inputs`. None is under a quarter of it."""
        return 1.0

    def random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        """Data to check kernels on. Floats are signed, and none is near zero, so every term
        matters. Integers cover their dtype, or their `index_ranges`."""
        arrays, ranges = {}, self.index_ranges()
        for name, tensor in self.input_types().items():
            shape, dtype = known(tensor.shape), tensor.dtype.numpy
            if name in ranges:
                values = rng.integers(ranges[name].start, ranges[name].stop, shape)
            elif tensor.dtype.is_float:
                values = self._signed_floats(rng, shape)
            else:
                values = rng.integers(*_integer_bounds(dtype), shape, dtype, endpoint=True)
            arrays[name] = np.asarray(values, dtype)
        return arrays

    def _signed_floats(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = rng.random(shape, dtype=np.float32)
        values -= 0.5
        values += np.copysign(np.float32(0.5), values)
        return np.sign(values) if self.terms() > _LONGEST_INEXACT_SUM else values

    def level_inputs(self) -> dict[str, Array] | None:
        """For a long sum, data whose terms are all alike. None if there is no need for them.

        The errors of signed terms cancel. Those of equal terms add up, and show a kernel that does
        not sum in blocks. An op with `random_inputs` of its own must give these itself, if at all.
        """
        has_plain_data = type(self).random_inputs is Op.random_inputs
        return self._level_inputs() if has_plain_data else None

    def _level_inputs(self) -> dict[str, Array] | None:
        inputs = self.input_types()
        if self.terms() <= _LONGEST_STEADY_SUM or not all(
            t.dtype.is_float for t in inputs.values()
        ):
            return None
        return {name: np.full(known(t.shape), _LEVEL, t.dtype.numpy) for name, t in inputs.items()}

    def tolerance(self, expected: Array) -> Array:
        """How far each element of a float32 result may lie from `expected`, on `random_inputs`.

        Rounding errors and partial sums each grow as the root of the number of terms.
        """
        summation = 4 * EPSILON * min(self.terms(), _LONGEST_INEXACT_SUM) * self.term_scale()
        return np.asarray(summation + 16 * EPSILON * np.abs(expected))

    def expected(self, *inputs: Array) -> tuple[Array, ...]:
        """The reference's outputs, computed with floats in float64 and integers in int64."""
        wide = {"float": np.float64, "int": np.int64, "uint": np.int64, "bool": np.bool_}
        given = zip(inputs, self.input_types().values(), strict=False)
        result = self.reference(*(np.asarray(a, wide[tensor.dtype.kind]) for a, tensor in given))
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    def expected_within(self, *inputs: Array) -> list[tuple[Array, Array | None]]:
        """Each of the `expected` outputs, with its tolerance unless it must be exact."""
        pairs = zip(self.expected(*inputs), self.output_types().values(), strict=True)
        return [(y, self.tolerance(y) if tensor.dtype.is_float else None) for y, tensor in pairs]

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


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _integer_bounds(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
