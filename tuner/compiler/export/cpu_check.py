"""Prints a CPU library's `P_supported`, which tells whether this CPU can run its kernels."""

from collections.abc import Sequence

from tuner.codegen.machine_code import features_needed
from tuner.core.device import EXTENSIONS, Extension, InstructionSet

# Their bits in `__cpu_model`, which libgcc and compiler-rt fill in alike, the system's support too.
_FEATURE_BITS = {"sse2": 4, "avx": 9, "avx2": 10, "fma": 14, "avx512f": 15, "bmi": 16, "bmi2": 17}
_FEATURE_BITS |= {"avx512vl": 20, "avx512bw": 21, "avx512dq": 22}

# Only recent versions of those libraries know the extensions, so CPUID is asked directly. It is
# given as bytes because llvmlite parses assembly only for the host's own architecture.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "48c1e120"  # shl rcx, 32
    "4809c8"  # or rax, rcx
    "5b"  # pop rbx
    "c3"  # ret
)


def baseline_attributes(isa: InstructionSet) -> str:
    """Return LLVM attributes for a function that runs before the check, and so on any CPU."""
    return 'nounwind "target-features"="+sse2"' if isa.architecture == "x86_64" else "nounwind"


def print_supported(prefix: str, isa: InstructionSet, kernels: str) -> str:
    """Define `PREFIX_supported` in LLVM. `kernels` is the LLVM text of the library's kernels."""
    used = [EXTENSIONS[name] for name in sorted(features_needed(kernels, isa) - {*isa.features})]
    lines, definitions = _x86_check(isa, used) if isa.architecture == "x86_64" else _arm_check(used)
    body = "\n".join(lines)
    # Every call of the library asks, and in a virtual machine CPUID takes microseconds.
    return f"""\
define i32 @{prefix}_supported() {baseline_attributes(isa)} {{
  %known = load atomic i32, ptr @cpu.is_supported monotonic, align 4
  %is_known = icmp ne i32 %known, 0
  br i1 %is_known, label %again, label %ask
again:
  ret i32 1
ask:
{body}
  %answer = zext i1 %has.{len(used)} to i32
  store atomic i32 %answer, ptr @cpu.is_supported monotonic, align 4
  ret i32 %answer
}}
@cpu.is_supported = internal global i32 0
{definitions}"""


def _x86_check(isa: InstructionSet, extensions: Sequence[Extension]) -> tuple[list[str], str]:
    """Return the check's instructions, and the definitions that they need."""
    needed = sum(1 << _FEATURE_BITS[feature] for feature in isa.features)
    lines = [
        "  call i32 @__cpu_indicator_init()",
        "  %features = load i32, ptr getelementptr (i32, ptr @__cpu_model, i64 3)",
        f"  %present = and i32 %features, {needed}",
        f"  %has.0 = icmp eq i32 %present, {needed}",
    ]
    definitions = """\
@__cpu_model = external hidden global [4 x i32]
declare hidden i32 @__cpu_indicator_init()
"""
    for number, extension in enumerate(extensions):
        leaf, subleaf = extension.query
        lines += _test_bit(number, f"@cpu.identify(i32 {leaf}, i32 {subleaf})", extension.bit)
    if extensions:
        code = f"[{len(_CPUID)} x i8] [{', '.join(f'i8 {byte}' for byte in _CPUID)}]"
        signature = "internal i64 @cpu.identify(i32 %leaf, i32 %subleaf) naked nounwind"
        definitions += f"define {signature} prologue {code} {{\n  unreachable\n}}"
    return lines, definitions


def _arm_check(extensions: Sequence[Extension]) -> tuple[list[str], str]:
    lines = ["  %has.0 = and i1 true, true"]  # every AArch64 CPU has NEON
    for number, extension in enumerate(extensions):
        lines += _test_bit(number, f"@getauxval(i64 {extension.query[0]})", extension.bit)
    return lines, "declare i64 @getauxval(i64)" if extensions else ""


def _test_bit(number: int, call: str, bit: int) -> list[str]:
    """Return the lines that test one feature bit.

    `%has.N` is whether the CPU has the instruction set and the first N extensions.
    """
    return [
        f"  %word.{number} = call i64 {call}",
        f"  %shifted.{number} = lshr i64 %word.{number}, {bit}",
        f"  %bit.{number} = trunc i64 %shifted.{number} to i1",
        f"  %has.{number + 1} = and i1 %has.{number}, %bit.{number}",
    ]
