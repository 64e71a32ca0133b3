"""A schedule's generated code, as text."""

from tuner.codegen.llvm_module import print_llvm
from tuner.codegen.machine_code import assembly
from tuner.core.errors import InputError, suggest
from tuner.core.schedule import Schedule
from tuner.templates.catalog import Catalog

LANGUAGES = ("llvm", "asm")


def generated_code(schedule: Schedule, language: str) -> str:
    """Works for any device, whether or not this machine has it."""
    if language not in LANGUAGES:
        raise InputError(f"there is no {language!r} code; {suggest(language, LANGUAGES)}")
    target, isa = schedule.target, schedule.target.device.instruction_set
    program = Catalog(schedule.workload, target).program(schedule.config)
    module = print_llvm(program, isa, parallel=target.threads > 1)
    return module if language == "llvm" else assembly(module, isa)
