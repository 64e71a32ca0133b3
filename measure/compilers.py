"""Helper processes that compile a batch of candidates on idle cores, before any is timed.

llvmlite holds one lock for all of LLVM, so threads could not.
"""

import fcntl
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from tuner.codegen.machine_code import object_code
from tuner.core.device import InstructionSet
from tuner.core.errors import CompileError
from tuner.measure.lifetime import helper_command
from tuner.measure.pinning import pin_process

_PIPE_BYTES = 1 << 20

_helpers: list["subprocess.Popen[bytes]"] = []


def compile_all(
    modules: Iterable[str], count: int, isa: InstructionSet, cpus: Sequence[int]
) -> dict[str, bytes]:
    """The object code of up to `count` modules, made here and by a helper on each of `cpus`.

    One that fails is left out: it fails again when it is loaded, where it gets the blame.
    """
    _helpers[:] = [helper for helper in _helpers if helper.poll() is None]
    _helpers.extend(_start() for _ in cpus[len(_helpers) :])
    for helper, cpu in zip(_helpers, cpus, strict=False):
        pin_process(helper.pid, [cpu])
    # This process also generates every module, which is about a third of the work.
    lent = count - count // (len(cpus) + 2) if cpus else 0
    owners: dict[str, Any] = {}
    for module in modules:
        if module not in owners:
            owners[module] = _helpers[len(owners) % len(cpus)] if len(owners) < lent else None
            if helper := owners[module]:
                with suppress(BrokenPipeError):
                    pickle.dump((module, isa), helper.stdin)
                    helper.stdin.flush()
    objects = {module: _compile(module, isa) for module, owner in owners.items() if not owner}
    for module, owner in owners.items():
        with suppress(EOFError, pickle.UnpicklingError):
            objects[module] = pickle.load(owner.stdout) if owner else objects[module]
    return {module: code for module, code in objects.items() if code}


def _start() -> "subprocess.Popen[bytes]":
    helper = subprocess.Popen(
        helper_command(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    with suppress(AttributeError, OSError):  # a helper that is still starting holds nobody up
        fcntl.fcntl(helper.stdin, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)  # type: ignore[arg-type]
    return helper


def _compile(module: str, isa: InstructionSet) -> bytes | None:
    with suppress(CompileError):
        return object_code(module, isa)
    return None


def main() -> None:
    # A thread writes, so that this one always gets back to reading and no full pipe stops both.
    finished: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def write() -> None:
        while True:
            pickle.dump(finished.get(), sys.stdout.buffer)
            sys.stdout.buffer.flush()

    threading.Thread(target=write, daemon=True).start()
    with suppress(EOFError):
        while True:
            finished.put(_compile(*pickle.load(sys.stdin.buffer)))
