"""Prints a program as an LLVM module.

Every entry point takes one table of 64-bit slots: the thread count, each buffer's address in the
program's order, then each run-time size.

    run(table)            the kernel
    repeat(table, count)  the kernel `count` times, for timing
    pack_NAME(table)      fills the packed form of the input NAME

A stage forks with `GOMP_parallel`, which the GNU, LLVM and Intel OpenMP runtimes all export.
"""

from collections.abc import Sequence

from tuner.codegen.expressions import INDEX, Var, as_expr
from tuner.codegen.llvm_body import BodyPrinter
from tuner.codegen.program import Buffer, Declare, For, Packer, Program, Stage
from tuner.core.device import InstructionSet

OPENMP_SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")

_OPENMP_DECLARATIONS = {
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

_SERIAL = """\
define internal void @{name}(ptr %table) nounwind {{
  call void @{name}.share(ptr %table, i64 0, i64 1)
  ret void
}}
"""

_FORKING = """\
define internal void @{name}.thread(ptr %table) nounwind {{
  %number = call i32 @omp_get_thread_num()
  %count = call i32 @omp_get_num_threads()
  %thread = zext i32 %number to i64
  %threads = zext i32 %count to i64
  call void @{name}.share(ptr %table, i64 %thread, i64 %threads)
  ret void
}}

define internal void @{name}(ptr %table) nounwind {{
  %threads = load i64, ptr %table
  %is_alone = icmp eq i64 %threads, 1
  br i1 %is_alone, label %alone, label %fork
alone:
  call void @{name}.share(ptr %table, i64 0, i64 1)
  ret void
fork:
  %count = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @{name}.thread, ptr %table, i32 %count, i32 0)
  ret void
}}
"""


def pack_symbol(packer: Packer) -> str:
    return f"pack_{packer.source.name}"


def print_llvm(program: Program, isa: InstructionSet, parallel: bool) -> str:
    """Without `parallel` the module needs no OpenMP runtime."""
    printer = _ModulePrinter(program, isa, parallel)
    printer.entry_point("run", program.stages, program.run_buffers)
    for packer in program.packers:
        printer.entry_point(pack_symbol(packer), packer.stages, [packer.source, packer.packed])
    return "\n".join([*printer.functions, _REPEAT, *sorted(printer.declarations), ""])


class _ModulePrinter:
    def __init__(self, program: Program, isa: InstructionSet, parallel: bool) -> None:
        self.functions: list[str] = []
        self.declarations = set(_OPENMP_DECLARATIONS if parallel else ())
        self._program = program
        self._isa = isa
        self._parallel = parallel

    def entry_point(self, name: str, stages: Sequence[Stage], buffers: Sequence[Buffer]) -> None:
        calls = []
        for number, stage in enumerate(stages):
            stage_name = f"{name}.stage{number}"
            self._share(stage_name, stage, buffers)
            forks = self._parallel and stage.tasks != 1
            self.functions.append((_FORKING if forks else _SERIAL).format(name=stage_name))
            calls.append(f"  call void @{stage_name}(ptr %table)")
        self._define(f"void @{name}(ptr %table)", calls)

    def _share(self, name: str, stage: Stage, buffers: Sequence[Buffer]) -> None:
        """One thread's run of a stage's tasks."""
        threads, tasks = Var(INDEX, "threads"), Var(INDEX, "tasks")
        values: dict[Var | Buffer, str] = {stage.thread: "%thread", threads: "%threads"}
        loads = []
        slots: list[Buffer | Var] = [*self._program.buffers, *self._program.sizes]
        for slot, item in enumerate(slots, start=1):
            if isinstance(item, Var) or item in buffers:
                value = values[item] = f"%{item.name}.arg"
                kind = "i64" if isinstance(item, Var) else "ptr"
                loads.append(f"  {value}.slot = getelementptr i64, ptr %table, i64 {slot}")
                loads.append(f"  {value} = load {kind}, ptr {value}.slot")

        first, last = tasks * stage.thread // threads, tasks * (stage.thread + 1) // threads
        body = BodyPrinter(values, self.declarations, self._isa)
        body.lines += loads
        body.statements(
            [Declare(tasks, as_expr(stage.tasks)), For(stage.task, first, last, 1, stage.body)]
        )
        self._define(
            f"internal void @{name}.share(ptr %table, i64 %thread, i64 %threads)", body.lines
        )

    def _define(self, signature: str, lines: Sequence[str]) -> None:
        self.functions.append(
            "\n".join([f"define {signature} nounwind {{", *lines, "  ret void", "}\n"])
        )
