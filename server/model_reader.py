"""The child process that reads an uploaded model, and answers with its job's body.

It gets the model as an open file with no name, so the model has no folder to refer to.
"""

import json
import os
import resource
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from tuner.core.blame import describe_error
from tuner.core.device import Device
from tuner.core.errors import ModelError, TunerError
from tuner.core.plugins import load_plugin
from tuner.core.target import ResolvedTarget

_NICENESS = 5  # look-ups come first


def main() -> None:
    orders = json.load(sys.stdin)
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library may print
    os.nice(_NICENESS)
    warnings.simplefilter("ignore")
    for plugin in orders["plugins"]:
        load_plugin(plugin)
    _limit_memory(orders["memory"])
    with answers:
        json.dump(_answer(orders), answers)


def _limit_memory(allowance: int) -> None:
    """Allow so many bytes beyond what the process has taken so far."""
    taken = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (taken + allowance, taken + allowance))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would keep the model


def _answer(orders: dict[str, Any]) -> dict[str, Any]:
    target = ResolvedTarget(Device.from_dict(orders["device"]), orders["threads"])
    try:
        model = _parse(orders["file"], orders["name"])
        # Imported only now, which takes a second: a file that is no model is refused without it.
        from tuner.compiler.model_job import model_job

        return {"job": model_job(model, orders["name"], target, **orders["options"])}
    except Exception as error:  # onnx's and NumPy's errors for a damaged model are of many kinds
        if _ran_out_of_memory(error):
            return {"out_of_memory": True}
        is_ours = isinstance(error, TunerError)
        return {"problem": str(error) if is_ours else f"cannot be read: {describe_error(error)}"}


def _ran_out_of_memory(error: BaseException | None) -> bool:
    while error and not isinstance(error, MemoryError):
        error = error.__context__
    return error is not None


def _parse(descriptor: int, name: str) -> Any:
    with os.fdopen(descriptor, "rb") as file:
        try:
            model = onnx.ModelProto.FromString(file.read())
        except DecodeError:
            model = None
    if model is None or not model.graph.output:
        raise ModelError(f"{name} is not an ONNX model, or is cut short")
    # Checked here, once and for all, since ONNX Runtime would look for them on this machine.
    for tensor in _tensors(model):
        if tensor.external_data or tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ModelError(
                f"the weights {tensor.name!r} are in another file, which an upload cannot bring; "
                "use `tuner tune MODEL --server URL`"
            )
    return model


def _tensors(message: Any) -> Iterator[Any]:
    """Every tensor in a message, however deep: in attributes, branches and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)
