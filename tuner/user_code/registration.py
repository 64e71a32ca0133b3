"""Makes a kernel that can make its own samples an ordinary op, which workloads may name."""

import inspect
from typing import Any, ClassVar, Self

from pydantic import ValidationError, model_validator

from tuner.core.blame import with_place
from tuner.core.errors import InputError, WorkloadError, suggest
from tuner.ops.registry import register_kernel_op
from tuner.ops.user_kernel import PREFIX, RESERVED_FIELDS, KernelOp
from tuner.ops.workload import wrong_value
from tuner.templates.registry import replace_template
from tuner.templates.transfer import cached_catalog
from tuner.user_code.declaration import Declaration, Function
from tuner.user_code.template import sample_field, template_of


class _DeclaredOp(KernelOp):
    """A workload that names no source is a person's, and is checked against `samples`.

    One that does comes from a log or another machine, where the kernel may be declared otherwise.
    """

    declaration: ClassVar[Declaration]

    @model_validator(mode="wrap")
    @classmethod
    def _complete(cls, fields: dict[str, Any], validate: Any) -> Self:
        if "source" not in fields:
            assert cls.declaration.samples
            fields = _checked(cls.declaration.name, cls.declaration.samples, fields)
            fields["source"] = cls.declaration.digest()
        op: Self = validate(fields)
        return op


def register_kernel(declaration: Declaration, kind: str) -> None:
    assert declaration.samples
    for name, parameter in inspect.signature(declaration.samples).parameters.items():
        is_plain = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not is_plain or name in RESERVED_FIELDS:
            problem = f"samples cannot have the parameter {parameter}; give it another name"
            raise InputError(with_place(problem, declaration.samples))
    attributes = {"name": PREFIX + declaration.name, "declaration": declaration}
    op: type[KernelOp] = type(
        declaration.name,
        (_DeclaredOp,),
        attributes | {"__module__": declaration.samples.__module__},
    )
    register_kernel_op(op)
    replace_template(template_of(declaration, kind, check_digest=declaration.check.digest()))
    cached_catalog.cache_clear()


def _checked(kernel: str, samples: Function, fields: dict[str, Any]) -> dict[str, Any]:
    parameters, checked = inspect.signature(samples, eval_str=True).parameters, {}
    for field in fields.keys() - parameters.keys():
        hint = f"; {suggest(field, parameters)}" if parameters else ""
        raise WorkloadError(field, f"{kernel} has no such field{hint}")
    for name, parameter in parameters.items():
        if (value := fields.get(name, parameter.default)) is parameter.empty:
            raise WorkloadError(name, f"is required by {kernel}")
        try:
            checked[name] = sample_field(parameter, value)
        except ValidationError as error:
            raise WorkloadError(name, wrong_value(error.errors()[0]["msg"], value)) from None
    return checked
