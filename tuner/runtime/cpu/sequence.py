"""Runs many kernels in one native call, so that a model takes the GIL back only at its end."""

import ctypes
from functools import cache
from typing import Any

from tuner.codegen.machine_code import object_code
from tuner.runtime.cpu.host import host_cpu
from tuner.runtime.cpu.linker import link

_SEQUENCE = """\
define void @sequence(ptr %start, ptr %stop) nounwind {
entry:
  br label %check
check:
  %step = phi ptr [%start, %entry], [%next, %call]
  %is_left = icmp ult ptr %step, %stop
  br i1 %is_left, label %call, label %end
call:
  %header = load {ptr, i64}, ptr %step
  %function = extractvalue {ptr, i64} %header, 0
  %slots = extractvalue {ptr, i64} %header, 1
  %table = getelementptr i64, ptr %step, i64 2
  call void %function(ptr %table)
  %next = getelementptr i64, ptr %table, i64 %slots
  br label %check
end:
  ret void
}
"""


def run_sequence(start: int, stop: int) -> None:
    """Between the two addresses lie steps: an entry point, its table's length, and its table."""
    _native()[0](start, stop)


@cache
def _native() -> tuple[Any, Any]:
    """The function, and the library that holds it."""
    library = link(object_code(_SEQUENCE, host_cpu().instruction_set), ["sequence"], {})
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library["sequence"]), library
