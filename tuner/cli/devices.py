"""`tuner devices`."""

import tuner
from tuner.cli import options


def devices(db: options.Db = None, json: options.Json = False) -> None:
    """List this machine's devices, and those that the log knows."""
    from tuner.cli import output

    local = {device.name: device for device in tuner.devices()}
    with tuner.Log(db) as log:
        found = local | {
            device.name: device for device in log.devices() if device.name not in local
        }
    if json:
        output.print_json(
            [{"name": n, "local": n in local, **d.to_dict()} for n, d in found.items()]
        )
        return
    rows = [
        (name, device.kind if name in local else "in the log", _describe(device))
        for name, device in found.items()
    ]
    output.print_table(["name", "target", "hardware"], rows)


def _describe(device: "tuner.Device") -> str:
    caches = (
        f"L{level} {size // 1024} KiB"
        for level, size in enumerate((device.l1, device.l2, device.l3), 1)
    )
    return ", ".join([device.model, f"{device.cores} cores", device.isa, *caches])
