"""Finds which of a service's devices a target names, alike in the service and in its clients."""

from collections.abc import Collection, Sequence

from tuner.core.device import Device
from tuner.core.errors import TargetError, suggest


def service_device(target: str, devices: Sequence[Device], live: Collection[str]) -> Device:
    """Return the device of that name, or the only one of that kind, such as `cuda`.

    `live` names the devices that have a worker. They come first, because the log also knows
    devices that only left their trials in it.
    """
    by_name = {device.name: device for device in devices}
    if target in by_name:
        return by_name[target]
    of_kind = [device for device in devices if device.kind == target]
    of_kind = [device for device in of_kind if device.name in live] or of_kind
    if len(of_kind) == 1:
        return of_kind[0]
    if of_kind:
        names = ", ".join(device.name for device in of_kind)
        raise TargetError(f"the service has several {target} devices; name one of {names}")
    hint = suggest(target, by_name) if by_name else "it has none yet"
    raise TargetError(f"the service has no device {target!r} (start a worker on it); {hint}")
