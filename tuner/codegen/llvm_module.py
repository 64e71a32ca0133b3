"""Prints a program as an LLVM module.

Every entry point takes one table of 64-bit slots: the thread count, each buffer's address in the
program's order, then each run-time size.

    run(table)            the kernel
    repeat(table, count)  the kernel `count` times, for timing
    pack_NAME(table)      fills the packed form of the input NAME

A stage forks with `GOMP_parallel`, which the GNU, LLVM and Intel OpenMP runtimes all export.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from tuner.codegen.buffer import Buffer
from tuner.codegen.llvm_body import BodyPrinter
from tuner.codegen.program import Declare, For, Packer, Program, Stage
from tuner.codegen.value_types import INDEX
from tuner.codegen.values import Var, as_expr
from tuner.core.device import InstructionSet

OPENMP_SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")

OPENMP_DECLARATIONS = {
    "declare void @GOMP_parallel(ptr, ptr, i32, i32)",
    "declare i32 @omp_get_thread_num()",
    "declare i32 @omp_get_num_threads()",
}

_REPEAT = """\
define void @repeat(ptr %table, i64 %count) nounwind {
entry:
  br label %again
again:
  %done = phi i64 [0, %entry], [%next, %again]
  call void @run(ptr %table)
  %next = add i64 %done, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %again, label %end
end:
  ret void
}
"""

# A thread runs its own share of a stage in 8 pieces, then takes what its next three neighbours
# have not begun. So it keeps its caches, yet a slow or late core does not hold up the rest.
FORK = """\
define internal void @work(ptr %team) nounwind {
entry:
  %fields = load [3 x ptr], ptr %team
  %piece_of_stage = extractvalue [3 x ptr] %fields, 0
  %table = extractvalue [3 x ptr] %fields, 1
  %counters = extractvalue [3 x ptr] %fields, 2
  %number = call i32 @omp_get_thread_num()
  %count = call i32 @omp_get_num_threads()
  %thread = zext i32 %number to i64
  %threads = zext i32 %count to i64
  %pieces = mul i64 %threads, 8
  br label %next_share
next_share:
  %distance = phi i64 [0, %entry], [%further, %spent]
  %around = add i64 %thread, %distance
  %owner = urem i64 %around, %threads
  %counter = getelementptr [128 x i8], ptr %counters, i64 %owner
  %first = mul i64 %owner, 8
  br label %take
take:
  %taken = atomicrmw add ptr %counter, i64 1 monotonic
  %is_left = icmp ult i64 %taken, 8
  br i1 %is_left, label %run, label %spent
run:
  %piece = add i64 %first, %taken
  call void %piece_of_stage(ptr %table, i64 %thread, i64 %piece, i64 %pieces)
  br label %take
spent:
  %further = add i64 %distance, 1
  %is_near = icmp ult i64 %further, 4
  %is_other = icmp ult i64 %further, %threads
  %goes_on = and i1 %is_near, %is_other
  br i1 %goes_on, label %next_share, label %end
end:
  ret void
}

define internal void @fork(ptr %piece_of_stage, ptr %table) nounwind {
entry:
  %threads = load i64, ptr %table
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %prepare
alone:
  call void %piece_of_stage(ptr %table, i64 0, i64 0, i64 1)
  ret void
prepare:
  %counters = alloca [128 x i8], i64 %threads, align 16
  br label %clear
clear:
  %owner = phi i64 [0, %prepare], [%next, %clear]
  %counter = getelementptr [128 x i8], ptr %counters, i64 %owner
  store i64 0, ptr %counter
  %next = add i64 %owner, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %clear, label %start
start:
  %team = alloca [3 x ptr]
  %one = insertvalue [3 x ptr] poison, ptr %piece_of_stage, 0
  %two = insertvalue [3 x ptr] %one, ptr %table, 1
  %fields = insertvalue [3 x ptr] %two, ptr %counters, 2
  store [3 x ptr] %fields, ptr %team
  %count = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @work, ptr %team, i32 %count, i32 0)
  ret void
}
"""


def pack_symbol(packer: Packer) -> str:
    return f"pack_{packer.source.name}"


def print_llvm(program: Program, isa: InstructionSet, parallel: bool) -> str:
    """Return a program as LLVM IR. Without `parallel` it needs no OpenMP runtime."""
    return _print(program, isa, parallel, True, program.packers)


@lru_cache(maxsize=16)  # a trial prints its program to compare it, and then to compile it
def print_apart(program: Program, isa: InstructionSet, parallel: bool) -> tuple[str, ...]:
    """A module for the kernel, then one for each packer. Many configs share their packers."""
    packers = (_print(program, isa, parallel, False, [packer]) for packer in program.packers)
    return _print(program, isa, parallel, True, []), *packers


def print_internal(programs: Mapping[str, Program], isa: InstructionSet, parallel: bool) -> str:
    """The start of a module: each program as `NAME`, and its packers as `NAME.pack_INPUT`."""
    functions, declarations = [FORK * parallel], set[str]()
    for name, program in programs.items():
        printer = _ModulePrinter(program, isa, parallel, linkage="internal ")
        printer.entry_point(name, program.stages, program.run_buffers)
        for packer in program.packers:
            buffers = [packer.source, packer.packed]
            printer.entry_point(f"{name}.{pack_symbol(packer)}", packer.stages, buffers)
        functions += printer.functions
        declarations |= printer.declarations
    return "\n".join([*functions, *sorted(declarations), ""])


def _print(
    program: Program, isa: InstructionSet, parallel: bool, runs: bool, packers: Sequence[Packer]
) -> str:
    printer = _ModulePrinter(program, isa, parallel)
    if runs:
        printer.entry_point("run", program.stages, program.run_buffers)
    for packer in packers:
        printer.entry_point(pack_symbol(packer), packer.stages, [packer.source, packer.packed])
    return "\n".join(
        [*printer.functions, FORK * parallel, _REPEAT * runs, *sorted(printer.declarations), ""]
    )


class _ModulePrinter:
    def __init__(
        self, program: Program, isa: InstructionSet, parallel: bool, linkage: str = ""
    ) -> None:
        self._linkage = linkage
        self.functions: list[str] = []
        self.declarations = set(OPENMP_DECLARATIONS if parallel else ())
        self._program = program
        self._isa = isa
        self._parallel = parallel

    def entry_point(self, name: str, stages: Sequence[Stage], buffers: Sequence[Buffer]) -> None:
        calls = []
        for number, stage in enumerate(stages):
            stage_name = f"{name}.stage{number}"
            self._piece(stage_name, stage, buffers)
            if self._parallel and stage.tasks != 1:
                calls.append(f"  call void @fork(ptr @{stage_name}, ptr %table)")
            else:
                calls.append(f"  call void @{stage_name}(ptr %table, i64 0, i64 0, i64 1)")
        self._define(f"{self._linkage}void @{name}(ptr %table)", calls)

    def _piece(self, name: str, stage: Stage, buffers: Sequence[Buffer]) -> None:
        """Runs one of so many equal pieces of a stage's tasks."""
        piece, pieces, tasks = (Var(INDEX, name) for name in ("piece", "pieces", "tasks"))
        values: dict[Var | Buffer, str] = {
            stage.thread: "%thread",
            piece: "%piece",
            pieces: "%pieces",
        }
        loads = []
        slots: list[Buffer | Var] = [*self._program.buffers, *self._program.sizes.values()]
        for slot, item in enumerate(slots, start=1):
            if isinstance(item, Var) or item in buffers:
                value = values[item] = f"%{item.name}.arg"
                kind = "i64" if isinstance(item, Var) else "ptr"
                loads.append(f"  {value}.slot = getelementptr i64, ptr %table, i64 {slot}")
                loads.append(f"  {value} = load {kind}, ptr {value}.slot")

        first, last = tasks * piece // pieces, tasks * (piece + 1) // pieces
        body = BodyPrinter(values, self.declarations, self._isa)
        body.lines += loads
        body.statements(
            [Declare(tasks, as_expr(stage.tasks)), For(stage.task, first, last, 1, stage.body)]
        )
        signature = f"internal void @{name}(ptr %table, i64 %thread, i64 %piece, i64 %pieces)"
        self._define(signature, body.lines, sorted(body.features - {*self._isa.features}))

    def _define(self, signature: str, lines: Sequence[str], extensions: Sequence[str] = ()) -> None:
        """Add a function to the module.

        Only a function that uses an extension is compiled with it, so no other can need it.
        """
        attributes = "nounwind"
        if extensions:
            features = ",".join(f"+{name}" for name in (*self._isa.features, *extensions))
            attributes += f' "target-features"="{features}"'
        self.functions.append(
            "\n".join([f"define {signature} {attributes} {{", *lines, "  ret void", "}\n"])
        )
