"""Records of real GPU models, one for each architecture, with their documented limits."""

import tuner
from tuner.core.device import GpuLimits
from tuner.core.target import ResolvedTarget


def _gpu(model, isa, cores, threads, shared_kib, blocks):
    limits = GpuLimits(1024, 48 << 10, 65536, threads, shared_kib << 10, 65536, blocks)
    return ResolvedTarget(tuner.Device("cuda", model, isa, cores, gpu=limits))


GPUS = [
    _gpu("T4", "sm_75", 40, 1024, 64, 16),
    _gpu("A100", "sm_80", 108, 2048, 164, 32),
    _gpu("RTX 3090", "sm_86", 82, 1536, 100, 16),
    _gpu("H100", "sm_90", 132, 2048, 228, 32),
    _gpu("RTX 5090", "sm_120", 170, 1536, 100, 24),
]
