"""Reads this machine's CPU from the operating system."""

import math
import os
import platform
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from tuner.core.device import INSTRUCTION_SETS, Device
from tuner.core.errors import TargetError

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
# Trademarks, clock speeds and core counts lengthen a model's name without telling it apart.
_NOISE = re.compile(r"\((r|tm)\)|@.*|\b(\d+-core|cpu|processor)\b|\bwith .*", re.IGNORECASE)


@cache
def host_cpu() -> Device:
    isas = [isa for isa in INSTRUCTION_SETS if host_runs(isa)]
    if not isas:
        raise TargetError(f"tuner has no CPU kernels for {platform.machine()} machines")
    cores = len({_first_sibling(cpu) for cpu in _online_cpus()})
    l1, l2, l3 = map(_cache_bytes, (1, 2, 3))
    return Device("cpu", _model(), isas[0], cores, l1, l2, l3)


@cache
def host_runs(isa: str) -> bool:
    machine, wanted = platform.machine().lower(), INSTRUCTION_SETS[isa]
    if _ARCHITECTURES.get(machine, machine) != wanted.architecture:
        return False
    # Every AArch64 CPU has NEON, though not every system reports it.
    return isa == "neon" or all(map(llvm.get_host_cpu_features().get, wanted.features))


def is_host(device: Device) -> bool:
    """Whether a device is this machine's CPU, perhaps held to a narrower instruction set."""
    return replace(host_cpu(), isa=device.isa).name == device.name and host_runs(device.isa)


def allowed_cores() -> dict[int, int]:
    """The physical cores that this process may use, each with one allowed logical CPU."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else _online_cpus()
    return {_first_sibling(cpu): cpu for cpu in sorted(cpus, reverse=True)}


def usable_cores() -> int:
    """The cores that affinity and a container's CPU quota leave to this process."""
    version_1 = [_read(_CGROUP / "cpu" / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = _read(_CGROUP / "cpu.max").split() or version_1
    cores = len(allowed_cores())
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def _model() -> str:
    found = re.search(r"^model name\s*:(.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    words = _NOISE.sub(" ", found[1] if found else platform.machine()).split()
    # Hypervisors often hide the model's number; the microarchitecture then stands for it.
    if not found or not any(character.isdigit() for word in words for character in word):
        words.append(llvm.get_host_cpu_name())
    return " ".join(words)


def _online_cpus() -> list[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(_CPUS / "online"))
    listed = [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]
    return listed or list(range(os.cpu_count() or 1))


@cache
def _first_sibling(cpu: int) -> int:
    siblings = re.match(r"\d+", _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list"))
    return int(siblings[0]) if siblings else cpu


def _cache_bytes(level: int) -> int:
    for index in sorted(_CPUS.glob("cpu0/cache/index*")):
        if _read(index / "level") == str(level) and _read(index / "type") != "Instruction":
            return int(_read(index / "size").removesuffix("K") or 0) * 1024
    return 0


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
