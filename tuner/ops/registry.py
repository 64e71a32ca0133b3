"""The ops that workloads may name. The package's own are registered as it is imported."""

from typing import TypeVar

from tuner.core.blame import note_plugin
from tuner.core.errors import InputError, WorkloadError, suggest
from tuner.core.op import Op
from tuner.core.plugins import load_installed_plugins
from tuner.ops.user_kernel import NAME, PREFIX, KernelOp, kernel_op

OpClass = TypeVar("OpClass", bound=type[Op])

# A built-in op whose name was once free has this prefix. A user's op of that name shadows it, and
# shares neither its templates nor its schedules.
_BUILT_IN = "tuner."
_RESERVED_FIELDS = frozenset({"op", "name", "sizes"})
_ops: dict[str, type[Op]] = {}


def register_op(op: OpClass) -> OpClass:
    """Make an `Op` subclass available under its `name`. Works as a class decorator."""
    if not isinstance(getattr(op, "name", None), str):
        raise InputError(f"{op.__name__} needs a class attribute `name`")
    if op.name in _ops:
        raise InputError(f"an op named {op.name!r} is already registered")
    definition: type[Op] = op
    if reserved := _RESERVED_FIELDS.intersection(definition.model_fields):
        raise InputError(f"op {op.name!r} may not have a field named {min(reserved)!r}")
    note_plugin(op.__module__)
    _ops[op.name] = op
    return op


def register_kernel_op(op: type[KernelOp]) -> None:
    """Make the op of a user's kernel available, also under the kernel's own name.

    Its module may declare it again, as a notebook's cell does when it is run again.
    """
    if taken := _ops.get(name := op.name.removeprefix(PREFIX)):
        if (taken.name, taken.__module__) != (op.name, op.__module__):
            raise InputError(f"an op named {name!r} is already registered; give the kernel a name=")
        del _ops[op.name]
    _ops[name] = register_op(op)


def find_op(name: object) -> type[Op]:
    if isinstance(name, str) and name not in _ops:
        load_installed_plugins()
    if isinstance(name, str) and (op := _ops.get(name) or _ops.get(_BUILT_IN + name)):
        return op
    if isinstance(name, str) and name.startswith(PREFIX) and NAME.fullmatch(name[len(PREFIX) :]):
        return kernel_op(name.removeprefix(PREFIX))
    raise WorkloadError("op", f"unknown op {name!r}; {suggest(name, map(short_name, _ops))}")


def plugins_ops() -> dict[str, type[Op]]:
    """Return the ops that users have registered, by the names that they gave them."""
    load_installed_plugins()
    own = {name: op for name, op in _ops.items() if not name.startswith(_BUILT_IN)}
    return {name: op for name, op in own.items() if not op.__module__.startswith(_BUILT_IN)}


def ops_with_default(field: str, value: object) -> list[str]:
    """Return the ops whose field has this default. One number stands for a list of them."""

    def items(given: object) -> set[str]:
        return set(map(str, given if isinstance(given, list | tuple) else [given]))

    having = (op for op in _ops.values() if field in op.model_fields)
    return [op.name for op in having if items(op.model_fields[field].default) == items(value)]


def short_name(name: str) -> str:
    return name.removeprefix(_BUILT_IN)
