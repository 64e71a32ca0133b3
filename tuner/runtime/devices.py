"""Finds the device that a target means, and loads programs onto it."""

from contextlib import suppress

from tuner.codegen.program import Program
from tuner.core.device import Device
from tuner.core.errors import TargetError, suggest
from tuner.core.target import ResolvedTarget, Target, TargetLike
from tuner.log_protocol import LogProtocol
from tuner.runtime.backends import BACKENDS, backend_of
from tuner.runtime.module import Module


def devices() -> list[Device]:
    """This machine's CPU, and then its GPUs in the order of `cuda:N`."""
    return list(devices_by_target().values())


def devices_by_target() -> dict[str, Device]:
    """Return this machine's devices under the names that a target gives them, such as `cuda:0`."""
    found: dict[str, Device] = {}
    for backend in BACKENDS.values():
        with suppress(TargetError):
            found |= backend.devices()
    return found


def resolve(target: TargetLike, log: LogProtocol | None = None) -> ResolvedTarget:
    """Find a target's device, on this machine or in the log, and settle its thread count."""
    if isinstance(target, ResolvedTarget):
        return target
    target = target if isinstance(target, Target) else Target(target)
    device, ordinal = target.device, None
    if isinstance(device, str):
        device, ordinal = _find(device, log)
    return backend_of(device).resolve(target, device, ordinal)


def kind_of(target: TargetLike) -> str:
    """Return the kind of device that `cpu`, `cuda:N` or a record means. No driver is started."""
    device = target.device if isinstance(target, Target) else Target(target).device
    kind = device.kind if isinstance(device, Device) else device.partition(":")[0]
    if kind not in BACKENDS:
        raise TargetError(f"{device!r} is no kind of device; {suggest(kind, BACKENDS)}")
    return kind


def load(program: Program, target: ResolvedTarget) -> Module:
    """Compile a program, and load it onto the target's device."""
    backend = backend_of(target.device)
    module: Module = backend.load(backend.artifact(program, target), target)
    return module


def _find(name: str, log: LogProtocol | None) -> tuple[Device, int | None]:
    for backend in BACKENDS.values():
        if found := backend.find(name):
            return found
    # The log comes first, because listing this machine's devices starts their drivers.
    known = {device.name: device for device in (log.devices() if log else ())}
    if name not in known:
        known |= {device.name: device for device in devices()}
    if name not in known:
        raise TargetError(f"unknown target {name!r}; {suggest(name, [*BACKENDS, *known])}")
    return known[name], None
