"""The pieces of a model that run in ONNX Runtime, when that is its fallback.

To the graph, what a piece computes is a further input, and what it reads is a further output. So
passes and tuning need to know nothing of pieces. `pipeline` runs the two in turn.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.errors import InputError, suggest
from tuner.core.extras import require_extra

RUNTIME = "onnxruntime"


class ForeignNode(NamedTuple):
    name: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Piece:
    """An ONNX model. Its tensors have the names that they have in the whole one."""

    model: bytes
    inputs: list[str]
    outputs: list[str]
    nodes: list[ForeignNode]


@dataclass(frozen=True)
class Fallback:
    """The parts of a model that run in ONNX Runtime.

    `inputs` and `outputs` are the whole model's. The pieces are in the order of running.
    """

    inputs: list[str]
    outputs: list[str]
    pieces: list[Piece]


def check_fallback(name: str | None) -> None:
    if name is None:
        return
    if name != RUNTIME:
        raise InputError(f"there is no fallback {name!r}; {suggest(name, [RUNTIME])}")
    require_extra("fallback", RUNTIME)


def open_session(model: bytes, threads: int = 1) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Its threads would spin on the cores that the next kernels need.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
