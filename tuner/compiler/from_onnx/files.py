"""Reads an ONNX model, or says how it is damaged."""

import os
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import load_external_data_for_model

from tuner.core.errors import ModelError


def read_model(model: Any) -> tuple[Any, str]:
    """With what to call it in a message."""
    if isinstance(model, onnx.ModelProto):
        label = "the model"
    elif isinstance(model, str | os.PathLike):
        label, model = os.fspath(model), _load(Path(model))
    else:
        kind = type(model).__name__
        raise ModelError(
            f"a model is a tuner.Graph, an ONNX file or an onnx.ModelProto, not {kind}"
        )
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{label} is not an ONNX model: it has no outputs, or names no opset")
    return model, label


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _load(path: Path) -> Any:
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # protobuf's own
        raise ModelError(
            f"{path} is not an ONNX model, or is cut short: {one_line(error)}"
        ) from None
    try:
        load_external_data_for_model(model, str(path.absolute().parent))
    except Exception as error:  # onnx refuses data outside the model's folder, in several ways
        raise ModelError(f"cannot read the weights of {path}: {one_line(error)}") from None
    return model
