"""The number formats of dense and convolution, and what their scales and zero points mean."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import model_validator

from tuner.core.dtypes import FLOAT32, DType
from tuner.core.errors import WorkloadError
from tuner.core.fields import Dims, Extent, Shape, known, one_of
from tuner.core.op import Array, Op
from tuner.core.tensor_type import TensorType
from tuner.ops.quantising import limits_of, quantized, unpacked
from tuner.ops.weighted import WeightedOp

BYTES, HALVES = ("uint8", "int8"), ("float16", "bfloat16")
INT4_ZERO = 8
MOST_TERMS_AT_ONCE = 8  # products in one lane and cycle, for each one of float32
LEAST_RANGE = 1e-30  # of a block of inputs, so that its reciprocal is finite
LEAST_BLOCK = 16
ScaleDType = Annotated[str, one_of("float32", *HALVES)]

_INPUT_BLOCK = 32
_TF32_BITS = np.uint32(0xFFFFE000)
_TEST_STEP = 1 / 24  # of 8-bit results on `random_inputs`, few of which then saturate


class LowPrecisionOp(WeightedOp):
    """A layer whose x has the `dtype`, and whose weight and result may have others.

    An integer stands for `(value - zero) * scale`. Those are inputs after the weight, as
    `parameters` lists them. Integer products are summed exactly, in 32 bits.

    An int4 weight has two values in each byte, the low bits first, and by default the zero point 8.
    With `block`, a weight has a scale in the `scale_dtype` for so many inputs, and not one for
    each output.
    `quantize_input` rounds a float32 x to 8 bits first: by the range of the whole `tensor`, as
    ONNX's DynamicQuantizeLinear does, or by that of each `block` of up to 32.
    With `round_sums`, the sums are quantised before an 8-bit residual is added.
    `tf32` allows a float32 x and weight to be rounded to TF32's 11 bits, for tensor cores.
    """

    takes_mixed_formats: ClassVar[bool] = False  # a weight in another format than a float x
    depth_field: ClassVar[str]  # the one that makes a sum long

    dtype: Annotated[str, one_of("float32", *HALVES, *BYTES)] = "float32"
    weight_dtype: Annotated[str, one_of("float32", *HALVES, *BYTES, "int4")] | None = None
    output_dtype: Annotated[str, one_of("float32", *HALVES, *BYTES, "int32")] | None = None
    block: Extent | None = None
    scale_dtype: ScaleDType = "float32"
    weight_zeros: bool = False
    quantize_input: Annotated[str, one_of("none", "tensor", "block")] = "none"
    round_sums: bool = False
    tf32: bool = False

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        for name in ("weight_dtype", "output_dtype"):
            if getattr(self, name) == self.dtype:
                object.__setattr__(self, name, None)
        if self.weight_format == "int4" and self.block is None:
            object.__setattr__(self, "block", _INPUT_BLOCK)
        for field, is_wrong, problem in self._rules():
            if is_wrong:
                raise WorkloadError(field, problem)
        return self

    def _rules(self) -> list[tuple[str, object, str]]:
        x, weight, y, terms = self.dtype, self.weight_format, self.output_format, self.terms()
        weights: Sequence[str]
        outputs: Sequence[str]
        if self.is_integer:
            weights = BYTES
            outputs = ("float32", *BYTES, "int32") if x in BYTES else ("float32", *BYTES)
        else:
            weights = ("float32", *HALVES, "int8", "int4") if x == "float32" else (x,)
            outputs = (x,) if x == "float32" else (x, "float32")
        most = self._largest_product
        is_finished = self.bias or self.residual or self.epilogue or self.activation != "none"
        is_mixed = x != weight and not self.is_integer
        takes_blocks = weight in ("int4", "int8") and not self.is_integer
        block, given = self.block or LEAST_BLOCK, f"with a {x} x"
        return [
            (
                "quantize_input",
                self.quantize_input != "none" and x != "float32",
                "needs a float32 x",
            ),
            ("weight_dtype", weight not in weights, f"must be {' or '.join(weights)} {given}"),
            ("output_dtype", y not in outputs, f"must be {' or '.join(outputs)} {given}"),
            (
                "weight_dtype",
                is_mixed and not self.takes_mixed_formats,
                f"{self.name} takes floats of one format, or 8-bit inputs with 8-bit weights",
            ),
            ("tf32", self.tf32 and self.is_low_precision, "is for float32 layers"),
            ("output_dtype", y == "int32" and is_finished, "int32 gives the plain sums alone"),
            ("epilogue", self.epilogue and y != "float32", "needs a float32 result"),
            (
                "block",
                self.block and not takes_blocks,
                "needs int4 or int8 weights and a float32 x",
            ),
            ("block", block % LEAST_BLOCK, f"must be a multiple of {LEAST_BLOCK}, not {block}"),
            ("block", self.block and terms % block, f"{block} does not divide the {terms} inputs"),
            (
                "quantize_input",
                self.quantize_input == "block" and not self.block,
                "needs a `block`",
            ),
            ("scale_dtype", self.scale_dtype != "float32" and not self.block, "needs a `block`"),
            ("weight_zeros", self.weight_zeros and "int" not in weight, "needs integer weights"),
            (
                "round_sums",
                self.round_sums and not (self.residual and y in BYTES),
                "needs an 8-bit residual",
            ),
            (
                self.depth_field,
                self.is_integer and self.largest_sum() >= 2**31,
                f"a sum of {terms} products could overflow 32 bits; {(2**31 - 1) // most} cannot",
            ),
        ]

    @property
    def weight_format(self) -> str:
        return self.weight_dtype or self.dtype

    @property
    def output_format(self) -> str:
        return self.output_dtype or self.dtype

    @property
    def is_low_precision(self) -> bool:
        return {self.dtype, self.weight_format, self.output_format} != {"float32"}

    @property
    def is_integer(self) -> bool:
        """Whether the whole sum is one of integers."""
        return self.dtype in BYTES or self.quantize_input == "tensor"

    @property
    def input_block(self) -> int:
        """How many inputs share a scale, with `quantize_input="block"`."""
        return math.gcd(self.block or _INPUT_BLOCK, _INPUT_BLOCK)

    @abstractmethod
    def weight_shape(self) -> Dims:
        """Return the weight's shape in values, however many of them share a byte."""

    @abstractmethod
    def sums(self, x: Array, weight: Array) -> Array:
        """The products' sums in NumPy, in the output's layout."""

    def terms(self) -> int:
        return math.prod(self.weight_shape()[1:])

    def largest_sum(self) -> int:
        """Return the largest magnitude that an integer layer's sum can have."""
        return self.terms() * self._largest_product

    @property
    def _largest_product(self) -> int:
        return 255 * (128 if self.weight_format == "int8" and not self.weight_zeros else 255)

    def parameters(self) -> dict[str, TensorType]:
        """The scales and the zero points, in calling order."""
        outputs, has_scales = self.weight_shape()[0], self.output_format != "int32"
        each = (outputs, self.terms() // self.block) if self.block else (outputs,)
        found = (
            {"weight_scale": TensorType(each, self.scale_dtype)}
            if "int" in self.weight_format
            else {}
        )
        found |= {"weight_zero": TensorType(each, self._stored)} if self.weight_zeros else {}
        y = self.output_format
        dtypes = {"x": self.dtype, "y": y, "residual": self.residual and y}
        for name, dtype in (dtypes | {"sums": self.round_sums and y}).items():
            if dtype in BYTES:
                found |= {f"{name}_scale": TensorType(()), f"{name}_zero": TensorType((), dtype)}
        return {name: found[name] for name in found if has_scales or name.endswith("zero")}

    def input_types(self) -> dict[str, TensorType]:
        if not self.is_low_precision:
            return super().input_types()
        dtypes = {"x": self.dtype, "weight": self._stored, "residual": self.output_format}
        dtypes |= {"bias": self.dtype} if self.dtype in HALVES else {}
        x, weight, *others = (
            (name, TensorType(shape, dtypes.get(name, FLOAT32)))
            for name, shape in self.inputs().items()
        )
        return dict([x, weight, *self.parameters().items(), *others])

    def output_types(self) -> dict[str, TensorType]:
        return {"y": TensorType(self.outputs()["y"], self.output_format)}

    @property
    def _stored(self) -> str:
        return "uint8" if self.weight_format == "int4" else self.weight_format

    def _layer_inputs(self, x: Shape) -> dict[str, Shape]:
        *leading, last = self.weight_shape()
        return self._inputs(x, (*leading, last // 2 if self.weight_format == "int4" else last))

    @staticmethod
    def parameter_count(shapes: Sequence[Any], attributes: Mapping[str, Any]) -> int:
        """How many of a node's inputs, after the weight, are scales and zero points."""
        own = shapes[2 : len(shapes) - WeightedOp.operand_count(attributes)]
        has_scalars = any(not shape for shape in own)  # as with an 8-bit x, named or not
        named = str(attributes.get("weight_dtype") or attributes.get("dtype")).lower()
        if not has_scalars and "int" not in named:
            return 0
        count = (attributes.get("output_dtype") != "int32") + bool(attributes.get("weight_zeros"))
        return count + sum(not shape for shape in own[count:])

    @classmethod
    def _extras(
        cls, shapes: Sequence[Dims], rank: int, attributes: dict[str, Any]
    ) -> dict[str, Any]:
        others = shapes[2 + cls.parameter_count(shapes, attributes) :]
        return super()._extras([*shapes[:2], *others], rank, attributes)

    @classmethod
    def infer_dtypes(cls, *dtypes: DType | None) -> dict[str, Any]:
        fields = zip(("dtype", "weight_dtype"), dtypes, strict=False)
        return {field: dtype.name for field, dtype in fields if dtype}

    def reference(self, *inputs: Array) -> Array:
        if not self.is_low_precision:
            x, weight, *addends = inputs
            return self._finish(self.sums(x, weight), addends, -1 if self.channels_last else 1)
        y, given = self._unrounded(inputs), dict(zip(self.input_types(), inputs, strict=True))
        if self.output_format in BYTES:
            return quantized(y, given["y_scale"], given["y_zero"], self.output_format)
        return y

    def _unrounded(self, inputs: Sequence[Array], nudge: float = 0.0) -> Array:
        """The result, before it is quantised. `nudge` moves the sums by a share of a step."""
        given = dict(zip(self.input_types(), inputs, strict=True))
        sums = self.sums(self._real_input(given), self._real_weight(given))
        if self.output_format == "int32":
            return sums.astype(np.int64)
        if self.output_format not in BYTES or not self.residual:
            addends = inputs[2 + len(self.parameters()) :]
            return self._finish(sums, addends, -1 if self.channels_last else 1)
        sums = sums + given.get("bias", 0)
        if self.round_sums:
            scale, zero = given["sums_scale"], given["sums_zero"]
            sums = (quantized(sums + nudge * scale, scale, zero, self.output_format) - zero) * scale
        residual = (given["residual"] - given["residual_zero"]) * given["residual_scale"]
        return self._finish(sums, [residual])

    def _real_input(self, given: Mapping[str, Array]) -> Array:
        x = given["x"]
        if self.dtype in BYTES:
            return np.asarray((x - given["x_zero"]) * given.get("x_scale", 1.0))
        if self.quantize_input == "tensor":
            low, high = np.float32(x.min(initial=0)), np.float32(x.max(initial=0))
            scale = np.asarray((high - low or np.float32(1)) / np.float32(255))
            zero = quantized(np.asarray(-low), scale, np.array(0), "uint8")
            return np.asarray((quantized(x, scale, zero, "uint8") - zero) * scale.astype(float))
        if self.quantize_input == "block":
            blocks = x.astype(np.float32).reshape(-1, self.input_block)
            largest = np.maximum(abs(blocks).max(1, keepdims=True), np.float32(LEAST_RANGE))
            with np.errstate(invalid="ignore"):
                steps = np.rint(blocks * (np.float32(127) / largest))
                return np.asarray(steps * (largest.astype(float) / 127)).reshape(x.shape)
        return x

    def _real_weight(self, given: Mapping[str, Array]) -> Array:
        weight, is_packed = given["weight"], self.weight_format == "int4"
        if "int" not in self.weight_format:
            return weight
        blocks = (unpacked(weight) if is_packed else weight).reshape(-1, self.block or self.terms())
        zero = np.reshape(given.get("weight_zero", INT4_ZERO if is_packed else 0), (-1, 1))
        scale = np.reshape(given.get("weight_scale", 1.0), (-1, 1))
        return np.asarray((blocks - zero) * scale).reshape(self.weight_shape())

    def expected_within(self, *inputs: Array) -> list[tuple[Array, Array | None]]:
        """An 8-bit result is the nearest step, or either where two are all but as near."""
        if self.output_format not in BYTES:
            return super().expected_within(*inputs)
        wide = [np.asarray(array, float) for array in inputs]
        given = dict(zip(self.input_types(), wide, strict=True))
        nudges = (-0.01, 0.01) if self.round_sums else (0.0,)
        ends = [
            self._unrounded(wide, nudge) / given["y_scale"] + given["y_zero"] for nudge in nudges
        ]
        first, last = (np.clip(end, *limits_of(self.output_format)) for end in (ends[0], ends[-1]))
        return [((first + last) / 2, abs(first - last) / 2 + 0.51)]

    def random_inputs(self, rng: np.random.Generator) -> dict[str, Array]:
        """The scales give the sums the floats' spread. Integers cover their whole range, but for
        most channels of 8-bit weights: files usually keep those to 7 bits, where x86 is faster."""
        if not self.is_low_precision:
            return self._exact_in_tf32(super().random_inputs(rng))
        arrays, types = Op.random_inputs(self, rng), self.input_types()
        span = INT4_ZERO if self.weight_format == "int4" else 128
        sizes = {"weight_scale": self.term_scale() / span, "x_scale": 1 / 128}
        for name, array in arrays.items():
            if name.endswith("_scale"):
                arrays[name] = abs(array) * sizes.get(name, 2 * _TEST_STEP)
            elif name.endswith("_zero"):
                middle = 0 if types[name].dtype.kind == "int" else 128
                is_narrow = name == "weight_zero" and span == INT4_ZERO
                near = rng.integers(-8, 8, known(types[name].shape))
                arrays[name] = near + (INT4_ZERO if is_narrow else middle)
            elif name != "x" and types[name].dtype.is_float:
                arrays[name] = array.astype(np.float32) * self.term_scale()
        if self.is_integer and self.weight_format == "int8":
            arrays["weight"][1:] >>= 1
        return {name: np.asarray(arrays[name], types[name].dtype.numpy) for name in types}

    def level_inputs(self) -> dict[str, Array] | None:
        arrays = None if self.is_low_precision else super().level_inputs()
        return arrays and self._exact_in_tf32(arrays)

    def _exact_in_tf32(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Data that rounding leaves alone keeps the check as tight as that of any other layer."""
        for name in ("x", "weight") if self.tf32 else ():
            arrays[name] = (arrays[name].view(np.uint32) & _TF32_BITS).view(np.float32)
        return arrays

    def traits(self) -> dict[str, float]:
        """Return the traits, leaving out format fields at their defaults, as in float32 layers."""
        usual = LowPrecisionOp.model_fields.keys() - WeightedOp.model_fields.keys()
        usual -= self.identity().keys()
        traits = {name: n for name, n in super().traits().items() if name.split()[0] not in usual}
        return traits | self._format_traits()

    def _format_traits(self) -> dict[str, float]:
        """Far from every other format, whose templates are others."""
        if not self.is_low_precision:
            return {}
        return {f"integer is {self.is_integer}, with {self.weight_format}": 16.0}
