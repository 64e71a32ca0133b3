"""Turns an LLVM module into machine code for an instruction set, on any host."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tuner.core.device import InstructionSet
from tuner.core.errors import CompileError
from tuner.core.forks import delaying_forks, hold_over_forks
from tuner.core.system import architecture

COMPILER_VERSION = (
    f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"
)

_GENERIC_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
_lock = threading.Lock()  # a target machine serves one compilation at a time
hold_over_forks(llvm.ffi.lib._lock)  # any thread that drops a kernel takes it, to unload the code


def initialise_llvm(for_other_machines: bool = False) -> None:
    """LLVM's other targets take 10 MB, so they are set up only to cross-compile."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if for_other_machines:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def object_code(module: str, isa: InstructionSet) -> bytes:
    with _in_written_order():
        return bytes(_machine(isa).emit_object(_parse(module, isa)))


def assembly(module: str, isa: InstructionSet) -> str:
    with _in_written_order():
        return str(_machine(isa).emit_assembly(_parse(module, isa)))


def features_needed(module: str, isa: InstructionSet) -> set[str]:
    """What a CPU needs to run a module: its instruction set, and what its functions ask for."""
    lists = re.findall(r'"target-features"="([^"]*)"', module)
    return {*isa.features, *(name.lstrip("+") for names in lists for name in names.split(","))}


@contextmanager
def _in_written_order() -> Iterator[None]:
    """LLVM's scheduler hoists loads until a full register tile spills, for a third of its speed.

    The switch is global to llvmlite, which Numba may share, so it is put back.
    """
    with delaying_forks(), _lock:
        llvm.set_option("tuner", "--enable-misched=false")
        try:
            yield
        finally:
            llvm.set_option("tuner", "--enable-misched=true")


def _parse(text: str, isa: InstructionSet) -> Any:
    """Parse and verify a module, and set its target.

    No optimiser runs: a template has already chosen the loops, vectors and registers.
    """
    try:
        # A shared context would keep every kernel's constants and types for good.
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM rejected the kernel: {' '.join(str(error).split())}") from None
    module.triple = _machine(isa).triple
    module.data_layout = str(_machine(isa).target_data)
    return module


@cache
def _machine(isa: InstructionSet) -> Any:
    initialise_llvm(for_other_machines=isa.architecture != architecture())
    system = llvm.get_process_triple().partition("-")[2]
    features = [f"+{feature}" for feature in isa.features]
    return llvm.Target.from_triple(f"{isa.architecture}-{system}").create_target_machine(
        cpu=_GENERIC_CPUS[isa.architecture],
        features=",".join(features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )
