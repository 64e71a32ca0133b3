"""The number formats that tensors and the IR's values have."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tuner.core.errors import InputError, suggest


@dataclass(frozen=True, repr=False)
class DType:
    """A number format.

    `name` is NumPy's, and `c_type` is what a library's header calls an element.
    """

    name: str
    kind: Literal["float", "int", "uint", "bool"]
    itemsize: int
    c_type: str

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes  # slow to import, and seldom needed

            dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return dtype
        return np.dtype(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)  # so that a pickle gives the very same object

    def __repr__(self) -> str:
        return self.name


FLOAT32 = DType("float32", "float", 4, "float")
FLOAT16 = DType("float16", "float", 2, "uint16_t")
BFLOAT16 = DType("bfloat16", "float", 2, "uint16_t")
INT8 = DType("int8", "int", 1, "int8_t")
UINT8 = DType("uint8", "uint", 1, "uint8_t")
INT16 = DType("int16", "int", 2, "int16_t")
UINT16 = DType("uint16", "uint", 2, "uint16_t")
INT32 = DType("int32", "int", 4, "int32_t")
UINT32 = DType("uint32", "uint", 4, "uint32_t")
INT64 = DType("int64", "int", 8, "int64_t")
BOOL = DType("bool", "bool", 1, "uint8_t")

_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_INTEGERS = (INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64)
DTYPES = {dtype.name: dtype for dtype in (*_FLOATS, *_INTEGERS, BOOL)}

DTypeLike = DType | str | np.dtype[Any] | type


def as_dtype(given: DTypeLike) -> DType:
    """Return the dtype for a name, or for a NumPy dtype or scalar type."""
    name = str(np.dtype(given) if isinstance(given, type) else given)
    if name not in DTYPES:
        raise InputError(f"the dtype {name!r} is not supported; {suggest(name, DTYPES)}")
    return DTYPES[name]


def float_bytes(dtype: np.dtype[Any]) -> int:
    """Return the size of a float, or of each half of a complex number; 0 for another dtype."""
    if dtype.kind == "c":
        return dtype.itemsize // 2
    return dtype.itemsize if "float" in dtype.name else 0
