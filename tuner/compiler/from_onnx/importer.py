"""Turns an ONNX model into a graph, or lists all that stands in the way."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx

from tuner.compiler.from_onnx.constants import Constants, UnsupportedError
from tuner.compiler.from_onnx.files import one_line, read_model
from tuner.compiler.from_onnx.folding import ConstantSite, fold
from tuner.compiler.from_onnx.operators import OPERATORS
from tuner.compiler.from_onnx.site import Site, Tensor
from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Value
from tuner.core.errors import ModelError
from tuner.core.fields import UNKNOWN

_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def import_onnx(source: Any, graph: Graph) -> Graph:
    model, label = read_model(source)
    try:
        importer = _Importer(model, graph)
        for node in model.graph.node:
            importer.add(node)
        importer.finish(model.graph.output)
    except ModelError as error:
        raise ModelError(f"{label}: {error}") from None
    return graph


class _Importer:
    def __init__(self, model: Any, graph: Graph) -> None:
        opsets = {
            opset.domain.replace("ai.onnx", ""): opset.version for opset in model.opset_import
        }
        self._graph, self._opset, self._constants = graph, opsets.get("", 0), Constants()
        self._tensors: dict[str, Tensor] = {t.name: _weights(t) for t in model.graph.initializer}
        self._unsupported: dict[str, list[str]] = defaultdict(list)
        # What comes of an unsupported node, and whether it might have been a constant.
        self._lost: dict[str, bool] = {}
        self._used = {name for node in model.graph.node for name in node.input}
        self._used |= {output.name for output in model.graph.output}
        for described in model.graph.input:
            if described.name not in self._tensors:
                self._add_input(described.name, described.type.tensor_type)

    def add(self, node: Any) -> None:
        name = node.name or next(iter(node.output), "")
        for given in node.input:
            if given and given not in self._tensors and given not in self._lost:
                raise ModelError(
                    f"{node.op_type} {name!r} reads {given!r}, which nothing before it makes"
                )
        is_constant = node.op_type == "Shape" or all(
            self._lost.get(n, not isinstance(self._tensors.get(n), Value)) for n in node.input
        )
        is_constant = is_constant and self._constants.can_fold(node)
        results: list[Tensor] = []
        try:
            if node.domain not in ("", "ai.onnx") or not (is_constant or node.op_type in OPERATORS):
                raise UnsupportedError
            if self._lost.keys().isdisjoint(node.input):
                results = self._convert(node, is_constant)
                if self._used.intersection(filter(None, node.output[len(results) :])):
                    raise UnsupportedError("its further outputs")
        except UnsupportedError as error:
            kind = ".".join(filter(None, [node.domain, node.op_type]))
            self._unsupported[f"{kind} with {error}" if error.args else kind].append(name)
        except ModelError:
            raise
        except Exception as error:  # a damaged node may break a converter, or onnx, in any way
            raise ModelError(f"{node.op_type} {name!r} is not valid: {one_line(error)}") from None
        self._tensors.update(zip(node.output, results, strict=False))
        self._lost.update(dict.fromkeys(node.output[len(results) :], is_constant))
        self._lost.pop("", None)

    def finish(self, outputs: Any) -> None:
        for output in outputs:
            tensor = self._tensors.get(output.name)
            if isinstance(tensor, np.ndarray) and tensor.dtype != np.float32:
                self._unsupported[f"an output of {tensor.dtype}"].append(output.name)
            elif tensor is None and output.name not in self._lost:
                raise ModelError(f"nothing makes the output {output.name!r}")
        if self._unsupported:
            kinds = (f"{kind} ({_listed(names)})" for kind, names in self._unsupported.items())
            raise ModelError(f"not supported: {'; '.join(kinds)}")
        self._graph.output(*(self._tensors[output.name] for output in outputs))

    def _add_input(self, name: str, kind: Any) -> None:
        if kind.elem_type not in (onnx.TensorProto.FLOAT, *_INTEGERS) or not kind.HasField("shape"):
            self._unsupported["an input that is not a float32 tensor of known rank"].append(name)
            self._lost[name] = False
            return
        shape = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or UNKNOWN
            for d in kind.shape.dim
        ]
        self._tensors[name] = self._graph.input(name, shape, is_integer=kind.elem_type in _INTEGERS)

    def _convert(self, node: Any, is_constant: bool) -> list[Tensor]:
        inputs: list[Any] = [self._tensors[name] if name else None for name in node.input]
        kind = ConstantSite if is_constant else Site
        site = kind(node, inputs, self._opset, self._graph, self._constants)
        if node.op_type == "Shape" and isinstance(inputs[0], Value):
            return [self._constants.shape_of(inputs[0])[site.get("start", 0) : site.get("end")]]
        if isinstance(site, ConstantSite):
            self._constants.check_tokens(node, inputs)
            return list(fold(site))
        results = OPERATORS[node.op_type](site)
        return list(results) if isinstance(results, tuple) else [results]


def _weights(tensor: Any) -> Any:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # onnx's errors are of many kinds
        raise ModelError(f"the weights {tensor.name!r} are damaged: {one_line(error)}") from None


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
