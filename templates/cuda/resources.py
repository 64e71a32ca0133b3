"""What a block asks of a GPU, judged against the device's own limits."""

from typing import NamedTuple

from tuner.core.device import WARP, Device, GpuLimits
from tuner.templates.sizes import FLOAT_BYTES, filled

_THREAD_REGISTERS = 255
_BOOKKEEPING_REGISTERS = 24  # for addresses and loop counters
_SECTOR = 8  # floats in one memory transaction
_FIRST_WITH_LARGE_BLOCKS = 70
_RESERVED_SHARED = 1024  # bytes of each block, which the driver may keep


class Resources(NamedTuple):
    """A kernel's needs, estimated from its config."""

    blocks: int
    threads: int
    values: int  # floats that a thread keeps in registers
    shared: int = 0  # floats
    run: int = WARP  # neighbouring floats that a warp reads from global memory
    has_dynamic_shared: bool = False  # which may exceed the usual limit of a block

    def violation(self, device: Device) -> str | None:
        limits = _limits(device)
        registers = min(_THREAD_REGISTERS, limits.block_registers // max(self.threads, WARP))
        shared = most_shared(device) if self.has_dynamic_shared else limits.block_shared
        for needed, allowed, what in (
            (self.threads, limits.block_threads, "threads in a block"),
            (self.shared * FLOAT_BYTES, shared, "bytes of shared memory"),
            (self.values + _BOOKKEEPING_REGISTERS, registers, "registers for each thread"),
        ):
            if needed > allowed:
                return f"it needs {needed} {what}, and the GPU allows {allowed}"
        return None

    def features(self, device: Device) -> dict[str, float]:
        return {
            "threads": self.threads,
            "values": self.values,
            "shared_bytes": self.shared * FLOAT_BYTES,
            "occupancy": self.occupancy(device),
            "warp_fill": filled(self.threads, WARP),
            "blocks_a_core": self.blocks / device.cores,
            "balance": filled(max(self.blocks, 1), device.cores),
            "coalescing": self.run / (self.run + _SECTOR - 1),
        }

    def occupancy(self, device: Device) -> float:
        registers = self.values + _BOOKKEEPING_REGISTERS
        return _limits(device).occupancy(self.threads, registers, self.shared * FLOAT_BYTES)

    def resident_warps(self, device: Device) -> float:
        """Return how many warps are resident on one multiprocessor."""
        return self.occupancy(device) * _limits(device).core_threads / WARP

    def busy(self, device: Device) -> float:
        """A rough share of the GPU kept at work: every core needs a block, and about 8 warps."""
        warps = self.blocks * self.threads / WARP / device.cores
        spread = filled(max(self.blocks, 1), device.cores) * filled(self.threads, WARP)
        return float(spread * min(warps / 8, 1) ** 0.5)


def architecture(device: Device) -> int:
    """Return a GPU's compute capability as a number, such as 86 for sm_86."""
    return int(device.isa.removeprefix("sm_"))


def most_shared(device: Device) -> int:
    """The bytes of shared memory that a block may have if it asks for them."""
    limits = _limits(device)
    if architecture(device) < _FIRST_WITH_LARGE_BLOCKS:
        return limits.block_shared
    return limits.core_shared - _RESERVED_SHARED


def _limits(device: Device) -> GpuLimits:
    assert device.gpu
    return device.gpu
