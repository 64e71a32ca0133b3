"""A workload: an op with its shapes and attributes."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from tuner.core.dims import is_known
from tuner.core.errors import WorkloadError, suggest
from tuner.core.fields import UNKNOWN, is_list, known, whole_number
from tuner.core.op import Op
from tuner.core.tensor_type import TensorType
from tuner.ops.registry import find_op
from tuner.ops.user_kernel import KernelOp

DEFAULT_SIZES = (1, 16)


class Workload:
    """`Workload("dense", m=128, n=768, k=768)`: checked when made, and equal however spelt.

    `name` is only a label. `sizes` lists the typical values of a size given as `"?"`.
    Fields read as attributes: `workload.m`.
    """

    def __init__(self, /, op: str, *, name: str | None = None, **fields: Any) -> None:
        if name is not None and not isinstance(name, str):
            raise WorkloadError("name", f"must be text, not {name!r}")
        sizes = fields.pop("sizes", None)
        self.fields = _validate(find_op(op), fields)
        self.op = self.fields.name
        self.name = name
        self.sizes = self._check_sizes(sizes)

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> "Workload":
        if not isinstance(description, Mapping):
            kind = type(description).__name__
            raise WorkloadError("op", f"a workload is an object with an op, not a {kind}")
        if "op" not in description:
            raise WorkloadError("op", "is required")
        return cls(**{str(field): value for field, value in description.items()})

    def to_dict(self) -> dict[str, Any]:
        """The flat JSON object that `from_dict` reads."""
        return ({"name": self.name} if self.name else {}) | self.identity()

    def identity(self) -> dict[str, Any]:
        """What makes this workload itself: no label, and no field at its default."""
        sizes = {"sizes": list(self.sizes)} if self.sizes else {}
        return {"op": self.op, **self._changed_fields, **sizes}

    @cached_property
    def _changed_fields(self) -> dict[str, Any]:
        return self.fields.identity()

    @cached_property
    def key(self) -> str:
        return json.dumps(self.identity(), sort_keys=True, separators=(",", ":"))

    @cached_property
    def input_types(self) -> dict[str, TensorType]:
        return self.fields.input_types()

    @cached_property
    def output_types(self) -> dict[str, TensorType]:
        return self.fields.output_types()

    @property
    def is_dynamic(self) -> bool:
        return not all(is_known(tensor.shape) for tensor in self.input_types.values())

    @cached_property
    def is_empty(self) -> bool:
        has_outputs = any(math.prod(known(t.shape)) for t in self.output_types.values())
        return not (has_outputs or self.is_users_kernel)

    @property
    def is_users_kernel(self) -> bool:
        """Whether its code is a user's C, CUDA or Python, whose tensors and work are unknown."""
        return isinstance(self.fields, KernelOp)

    def typical(self) -> list["Workload"]:
        """The ordinary workloads that are tuned and logged for this one, one for each size."""
        return [self.with_size(size) for size in self.sizes] or [self]

    def with_size(self, size: int) -> "Workload":
        """This workload with `size` in place of `"?"`."""

        def fill(value: Any) -> Any:
            if isinstance(value, list):
                return [fill(item) for item in value]
            return size if value == UNKNOWN else value

        fields = {field: fill(value) for field, value in self._changed_fields.items()}
        return Workload(self.op, name=self.name and f"{self.name} (size {size})", **fields)

    def _check_sizes(self, sizes: Any) -> tuple[int, ...]:
        if sizes is None:
            return DEFAULT_SIZES if self.is_dynamic else ()
        if not self.is_dynamic:
            raise WorkloadError("sizes", 'needs a size given as "?"')
        try:
            listed = {whole_number(size) for size in (sizes if is_list(sizes) else [sizes])}
        except ValueError as error:
            raise WorkloadError("sizes", str(error)) from None
        if not listed:
            raise WorkloadError("sizes", "must list at least one size")
        return tuple(sorted(listed))

    def __getattr__(self, field: str) -> Any:
        fields = vars(self).get("fields")
        if fields is not None and field in (fields.model_extra or ()):
            return fields.model_extra[field]
        if fields is None or field not in type(fields).model_fields:
            raise AttributeError(f"this workload has no field {field!r}")
        return getattr(fields, field)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return self.name or spell(self.identity())

    def __repr__(self) -> str:
        fields = (f"{field}={value!r}" for field, value in self.to_dict().items() if field != "op")
        return f"Workload({', '.join([repr(self.op), *fields])})"


WorkloadLike = Workload | Mapping[str, Any]


def as_workload(workload: WorkloadLike) -> Workload:
    return workload if isinstance(workload, Workload) else Workload.from_dict(workload)


def identity_of(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The identity of a workload from a file, however it is spelt there.

    That of a plug-in's op, which is not loaded here, is taken as it is.
    """
    if not isinstance(op := stored.get("op"), str) or not op.isprintable() or len(op) > 200:
        raise WorkloadError("op", "must name an op")
    try:
        find_op(op)
    except WorkloadError:
        return dict(stored)
    if (workload := Workload.from_dict(stored)).is_dynamic:
        raise WorkloadError("sizes", "must all be known in a trial or a schedule")
    return workload.identity()


def spell(identity: Mapping[str, Any]) -> str:
    """A workload as the command line writes it."""
    fields = (f"{field}={spell_value(value)}" for field, value in identity.items() if field != "op")
    return " ".join([identity["op"], *fields])


def spell_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        if any(isinstance(item, list | tuple) for item in value):
            return "[" + ",".join(f"[{spell_value(item)}]" for item in value) + "]"
        return ",".join(spell_value(item) for item in value)
    return value if isinstance(value, str) else json.dumps(value)


def _validate(op: type[Op], fields: dict[str, Any]) -> Op:
    # A misspelt field comes first: it is usually why another one is missing.
    for field in fields:
        if field not in op.model_fields and not issubclass(op, KernelOp):
            hint = suggest(field, op.model_fields)
            raise WorkloadError(field, f"{op.name} has no such field; {hint}")
    try:
        return op.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors()[0]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, WorkloadError):
        raise cause
    field = str(error["loc"][0]) if error["loc"] else "op"
    if error["type"] == "missing":
        raise WorkloadError(field, f"is required by {op.name}")
    raise WorkloadError(field, str(cause or wrong_value(error["msg"], error["input"])))


def wrong_value(message: str, value: Any) -> str:
    """Return pydantic's complaint about a field, in the words of our own."""
    expected = message.removeprefix("Input ").split(", unable")[0]
    return f"{expected}, not {value!r}"
