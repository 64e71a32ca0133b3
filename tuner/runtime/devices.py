"""Finds the device that a target means."""

from tuner.core.device import Device
from tuner.core.errors import TargetError, suggest
from tuner.core.store import Store
from tuner.core.target import ResolvedTarget, Target, TargetLike
from tuner.runtime.host import host_cpu, usable_cores


def devices() -> list[Device]:
    """This machine's devices."""
    return [host_cpu()]


def resolve(target: TargetLike, log: Store | None = None) -> ResolvedTarget:
    """A name is looked for on this machine, and then among the log's devices."""
    target = target if isinstance(target, Target) else Target(target)
    device = target.device if isinstance(target.device, Device) else _find(target.device, log)
    cores = usable_cores() if device.name == host_cpu().name else device.cores
    return ResolvedTarget(device, target.threads or cores)


def _find(name: str, log: Store | None) -> Device:
    if name in ("cpu", host_cpu().name):
        return host_cpu()
    logged = {device.name: device for device in (log.devices() if log else ())}
    if name not in logged:
        choices = dict.fromkeys(["cpu", host_cpu().name, *logged])
        raise TargetError(f"unknown target {name!r}; {suggest(name, choices)}")
    return logged[name]
