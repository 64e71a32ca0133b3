"""The base of every op that has a formula, and so has kernels derived for it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.core.blame import describe_error, with_place
from tuner.core.dims import Size
from tuner.core.dtypes import as_dtype
from tuner.core.errors import WorkloadError
from tuner.core.op import Op
from tuner.core.tensor_type import TensorType
from tuner.ops.formulas.building import trace
from tuner.ops.formulas.terms import Formula, Source
from tuner.ops.formulas.values import Tensor, as_extent


class DefinedOp(Op):
    """`define` takes its sizes from its tensors, where they may be known only at run time.

    Its result may have any shape that holds the output's elements in order.
    """

    has_knobs: ClassVar[bool] = False
    """Whether its schedule is tuned. If not, its kernel is the derived default."""
    is_trusted: ClassVar[bool] = True
    """Whether its own shape function vouches for its indices, which then need no proof."""
    packed_input: ClassVar[str] = "weight"
    """The input that is usually a constant, and may be packed ahead."""
    takes_output_shape: ClassVar[bool] = False
    """Whether `define` is given that before its inputs."""

    if TYPE_CHECKING:
        define: ClassVar[Callable[..., Any]]  # each op names its own inputs
    else:

        @abstractmethod
        def define(self, *inputs: Tensor) -> Any:
            """Return the output, or a tuple of them."""

    def has_formula(self) -> bool:
        """False for fields that `define` does not cover."""
        return True

    @property
    def formula(self) -> Formula:
        outputs = self.output_types() if self.takes_output_shape else {}
        return self.formula_for(self.input_types(), outputs)

    def formula_for(
        self, inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]
    ) -> Formula:
        """Return the op's formula for tensors of other types, which may have run-time sizes."""
        shape = outputs["y"].shape if self.takes_output_shape else ()
        return _remembered(self, tuple(inputs.items()), shape)


def trace_op(
    op: DefinedOp, inputs: tuple[tuple[str, TensorType], ...], shape: tuple[Size, ...] = ()
) -> Formula:
    sources = [Source(n, t.shape, t.dtype, is_constant=n == op.packed_input) for n, t in inputs]
    define = partial(op.define, [*map(as_extent, shape)]) if op.takes_output_shape else op.define
    try:
        return trace(define, sources, as_dtype(op.dtype), op.is_trusted)
    except WorkloadError:
        raise
    except Exception as error:  # it is anybody's code
        problem = describe_error(error).removeprefix("FormulaError: ")
        raise WorkloadError("op", with_place(problem, getattr(op, "function", None))) from None


_remembered = lru_cache(maxsize=256)(trace_op)
