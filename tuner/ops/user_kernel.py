"""The op of a user's own kernel. A workload names the kernel's source only by a digest, so a log or
a service can keep its trials without ever seeing the code."""

import math
import numbers
import re
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, Field, field_validator, model_validator

from tuner.core.errors import WorkloadError
from tuner.core.op import Array, Op

PREFIX = "tuner.kernel."
NAME = re.compile(r"\w{1,100}", re.ASCII)
RESERVED_FIELDS = ("op", "name", "sizes", "source", "dtypes")

_MAX_FIELDS, _MAX_ITEMS, _MAX_DEPTH, _MAX_CHARACTERS = 256, 256, 4, 2000
# Distances, on the scale of `Op.traits`. An edit changes the best config less than a size does.
_OTHER_SOURCE, _OTHER_DTYPES = 0.01, 2.0


class KernelOp(Op):
    """Its further fields are the kernel's key: by default, its arguments' shapes and values."""

    model_config = ConfigDict(extra="allow")

    source: Annotated[str, Field(pattern=r"^[a-z0-9]{1,64}$")]
    dtype: Any = "float32"  # the value of an argument of this name, if there is one

    @field_validator("dtype")
    @classmethod
    def _make_dtype_plain(cls, value: Any) -> Any:
        return plain_value("dtype", value)

    @model_validator(mode="after")
    def _make_key_plain(self) -> Self:
        key = self.model_extra or {}
        if len(key) > _MAX_FIELDS:
            raise WorkloadError("op", f"a kernel's key has at most {_MAX_FIELDS} fields")
        for field, value in key.items():
            if not field.isidentifier() or len(field) > _MAX_CHARACTERS:
                raise WorkloadError(field, "is not a name that an argument can have")
            key[field] = plain_value(field, value)
        return self

    def key_fields(self) -> dict[str, Any]:
        return {"dtype": self.dtype, **(self.model_extra or {})}

    def inputs(self) -> dict[str, Any]:
        """Empty, as `outputs` is: only the sample arguments tell what the kernel takes."""
        return {}

    def outputs(self) -> dict[str, Any]:
        return {}

    def reference(self, *inputs: Array) -> Array:
        raise not_generated(self.name)

    def traits(self) -> dict[str, float]:
        traits = super().traits()
        for name in traits:
            if name.startswith("source "):
                traits[name] = _OTHER_SOURCE
            elif name.startswith("dtypes "):
                traits[name] = _OTHER_DTYPES
        return traits


def not_generated(op: str) -> WorkloadError:
    """Return the error for asking tuner to generate or compute a user's kernel."""
    return WorkloadError("op", f"{op} is a user's own kernel, so only a call runs it")


@lru_cache(maxsize=1024)
def kernel_op(name: str) -> type[KernelOp]:
    """Return the op of the kernel that has this name, whether or not its code is here."""
    return type(name, (KernelOp,), {"name": PREFIX + name, "__module__": __name__})


def plain_value(field: str, value: Any, depth: int = 0) -> Any:
    """Return a field's value as JSON, in one form however it was spelt.

    `2.0` is `2` and `[128]` is `128`, since a command line cannot tell them apart.
    """
    if isinstance(value, list | tuple):
        if len(value) > _MAX_ITEMS or depth >= _MAX_DEPTH:
            raise WorkloadError(field, "is too long a list, or too deep")
        items = [plain_value(field, item, depth + 1) for item in value]
        return items[0] if len(items) == 1 and not isinstance(items[0], list) else items
    if value is None or isinstance(value, bool | np.bool_):
        return None if value is None else bool(value)
    if isinstance(value, numbers.Integral) and abs(int(value)) < 2**64:
        return int(value)
    if isinstance(value, float | np.floating):
        number = float(str(value))  # so that float32's 0.1 is 0.1
        if not math.isfinite(number):
            return str(number)
        return int(number) if number.is_integer() and abs(number) < 2**64 else number
    if isinstance(value, str) and value.isprintable() and len(value) <= _MAX_CHARACTERS:
        return str(value)
    raise WorkloadError(field, f"must be a number, short text or a list of them, not {value!r:.60}")
