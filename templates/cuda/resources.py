"""What a block asks of a GPU, judged against the device's own limits."""

from typing import NamedTuple

from tuner.core.device import WARP, Device, GpuLimits
from tuner.templates.sizes import FLOAT_BYTES, filled

_THREAD_REGISTERS = 255
_BOOKKEEPING_REGISTERS = 24  # for addresses and loop counters
_SECTOR = 8  # floats in one memory transaction


class Resources(NamedTuple):
    """A kernel's needs, estimated from its config."""

    blocks: int
    threads: int
    values: int  # floats that a thread keeps in registers
    shared: int = 0  # floats
    run: int = WARP  # neighbouring floats that a warp reads from global memory

    def violation(self, device: Device) -> str | None:
        limits = _limits(device)
        registers = min(_THREAD_REGISTERS, limits.block_registers // max(self.threads, WARP))
        for needed, allowed, what in (
            (self.threads, limits.block_threads, "threads in a block"),
            (self.shared * FLOAT_BYTES, limits.block_shared, "bytes of shared memory"),
            (self.values + _BOOKKEEPING_REGISTERS, registers, "registers for each thread"),
        ):
            if needed > allowed:
                return f"it needs {needed} {what}, and the GPU allows {allowed}"
        return None

    def features(self, device: Device) -> dict[str, float]:
        registers, shared = self.values + _BOOKKEEPING_REGISTERS, self.shared * FLOAT_BYTES
        return {
            "threads": self.threads,
            "values": self.values,
            "shared_bytes": shared,
            "occupancy": _limits(device).occupancy(self.threads, registers, shared),
            "warp_fill": filled(self.threads, WARP),
            "blocks_a_core": self.blocks / device.cores,
            "balance": filled(max(self.blocks, 1), device.cores),
            "coalescing": self.run / (self.run + _SECTOR - 1),
        }

    def busy(self, device: Device) -> float:
        """A rough share of the GPU kept at work: every core needs a block, and about 8 warps."""
        warps = self.blocks * self.threads / WARP / device.cores
        spread = filled(max(self.blocks, 1), device.cores) * filled(self.threads, WARP)
        return float(spread * min(warps / 8, 1) ** 0.5)


def _limits(device: Device) -> GpuLimits:
    assert device.gpu
    return device.gpu
