"""Hands ONNX Runtime the nodes that tuner lacks, and gives their results types in the graph.

An extent that ONNX Runtime cannot infer, such as the count that NonZero finds, becomes a run-time
size like any other. A result that a graph cannot hold, such as a sequence, stays in the pieces.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tuner.compiler.from_onnx.conversion import Results
from tuner.compiler.from_onnx.definitions import type_of
from tuner.compiler.from_onnx.files import names_read, one_line
from tuner.compiler.from_onnx.partition import partition
from tuner.compiler.from_onnx.site import (
    GraphInterface,
    Tensor,
    UnsupportedError,
    as_value,
    dtype_of,
    holds_sizes,
    name_of,
    operator_of,
)
from tuner.compiler.nodes import Input, Value
from tuner.compiler.pieces import Fallback, ForeignNode, Piece, open_session
from tuner.core.dims import Dim, Size, names_in
from tuner.core.errors import ModelError

_TYPICAL_FOUND_SIZE = 128
_BETWEEN = "it lies between nodes that tuner lacks"


class FallbackBuilder:
    """Collects the nodes that are left to ONNX Runtime, while a model is imported.

    `tensors` is the importer's own table, which fills as it goes.
    """

    def __init__(
        self,
        model: Any,
        graph: GraphInterface,
        tensors: Mapping[str, Tensor],
        known: Mapping[str, int],
    ) -> None:
        self._model, self._graph, self._tensors, self._known = model, graph, tensors, known
        self._inputs: list[str] = []
        self._types: dict[str, Any] = {}  # of the tensors that the graph cannot hold
        self._reasons: dict[str, str] = {}  # for each output of a lacking node
        self._size_names: dict[Dim, str] = {}  # as ONNX Runtime is told them

    def note_input(self, described: Any) -> None:
        self._inputs.append(described.name)
        self._types[described.name] = described.type

    def accepts(self, node: Any) -> bool:
        try:
            self._probe(node)
        except ModelError:
            return False
        return True

    def take(self, node: Any, reason: str) -> Results:
        """Return the node's results as inputs of the graph; None for any that cannot be one."""
        results: dict[str, Value] = {}
        for name, (kind, shape) in self._probe(node).items():
            self._reasons[name] = reason
            described = self._types[name] = _type_from_text(kind, shape)
            try:
                if shape is None or not described.HasField("tensor_type"):
                    continue
                dtype = dtype_of(described.tensor_type.elem_type)
            except UnsupportedError:
                continue
            sizes = [self._size(f"{name}.shape[{axis}]", n) for axis, n in enumerate(shape)]
            results[name] = self._graph.input(name, sizes, dtype=dtype)
        return [results.get(name) for name in node.output]

    def finish(self, nodes: Sequence[Any], outputs: Sequence[str]) -> None:
        """Group the lacking nodes into pieces, and give the graph its inputs and outputs."""
        constants = {name for name in self._tensors if self._is_constant(name)}
        groups, graph = partition(nodes, self._reasons, constants), self._graph
        made = [[name for node in group for name in node.output if name] for group in groups]
        theirs = {name for names in made for name in names}
        read = [self._operands(group) for group in groups]
        for name in dict.fromkeys([*outputs, *(name for names in read for name in names)]):
            if name not in theirs and name not in self._inputs:
                graph.output(self._as_output(name))
                graph.output_names.append(name)
        self._replace_by_inputs(theirs - self._reasons.keys())
        self._drop_unused()
        wanted = {*outputs, *(item.value.name for item in graph.inputs)}.union(*read)
        pieces = [
            self._piece(group, operands, [name for name in results if name in wanted])
            for group, operands, results in zip(groups, read, made, strict=True)
        ]
        graph.fallback = Fallback(self._inputs, [*outputs], [p for p in pieces if p.outputs])

    def _probe(self, node: Any) -> dict[str, tuple[str, list[Any] | None]]:
        """Each output's type as ONNX Runtime infers it, and its shape if it has a known rank."""
        names = [*filter(None, node.output)]
        try:
            found = open_session(self._as_model([node], names)).get_outputs()
            # It writes a scalar's shape and an unknown one alike. That of a Shape tells which.
            unsure = [y.name for y in found if y.type.startswith("tensor") and not y.shape]
            shapes = [helper.make_node("Shape", [name], [f"{name}:shape"]) for name in unsure]
            ranks = self._as_model([node, *shapes], [shape.output[0] for shape in shapes])
            lengths = [y.shape for y in open_session(ranks).get_outputs()] if unsure else []
        except Exception as error:  # its errors have no common base
            problem = f"neither tuner nor ONNX Runtime takes {operator_of(node)} {name_of(node)!r}"
            raise ModelError(f"{problem}: {one_line(error)}") from None
        scalars = {name for name, length in zip(unsure, lengths, strict=True) if length == [0]}
        return {
            y.name: (y.type, y.shape if y.shape or y.name in scalars else self._declared(y.name))
            for y in found
        }

    def _declared(self, name: str) -> list[Any] | None:
        """A shape of the rank that the model's file gives a tensor, if it does."""
        for described in (*self._model.graph.value_info, *self._model.graph.output):
            if described.name == name and described.type.tensor_type.HasField("shape"):
                return [None] * len(described.type.tensor_type.shape.dim)
        return None

    def _size(self, own_name: str, inferred: int | str | None) -> Size:
        if isinstance(inferred, int):
            return inferred
        for size in (size for size, name in self._size_names.items() if name == inferred):
            return size
        if own_name in self._known:
            return self._known[own_name]
        self._graph.typical[own_name] = _TYPICAL_FOUND_SIZE
        return Dim(own_name)

    def _is_constant(self, name: str) -> bool:
        tensor = self._tensors.get(name)
        return isinstance(tensor, np.ndarray) and not holds_sizes(tensor)

    def _operands(self, nodes: Iterable[Any], constant: bool = False) -> list[str]:
        """What some nodes read, and do not make."""
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in names_read(node))
        return [name for name in read if name not in made and self._is_constant(name) == constant]

    def _as_model(self, nodes: Sequence[Any], outputs: Sequence[str]) -> bytes:
        def size_name(size: Dim) -> str:
            return self._size_names.setdefault(size, f"tuner_size_{len(self._size_names)}")

        tensors: Mapping[str, Any] = self._tensors
        inputs = [
            helper.make_value_info(
                n, type_of(tensors[n], size_name) if n in tensors else self._types[n]
            )
            for n in self._operands(nodes)
        ]
        weights = [onnx.numpy_helper.from_array(tensors[n], n) for n in self._operands(nodes, True)]
        results = [*map(helper.make_empty_tensor_value_info, outputs)]
        model = helper.make_model(
            helper.make_graph(nodes, "piece", inputs, results, weights),
            opset_imports=self._model.opset_import,
            ir_version=max(self._model.ir_version, 4),
        )
        return bytes(model.SerializeToString())

    def _as_output(self, name: str) -> Value:
        try:
            return as_value(self._tensors[name], self._graph, name)
        except UnsupportedError as error:
            raise ModelError(f"the output {name!r} is a constant of {error}") from None

    def _replace_by_inputs(self, names: Collection[str]) -> None:
        """Turn the named tensors into inputs of the graph, since a piece computes them.

        They were imported only to give them exact types.
        """
        owners: dict[Value, str] = {}  # several names may stand for one value
        for name, tensor in self._tensors.items():
            if isinstance(tensor, Value) and tensor.data is None:
                owners.setdefault(tensor, name)
        new = {old: Value(name, old.type) for old, name in owners.items() if name in names}
        self._graph.inputs += map(Input, new.values())
        self._graph.substitute(new)

    def _drop_unused(self) -> None:
        """A piece's result stays an input if it is read, or is the first to have a size in use."""
        graph = self._graph
        needed = graph.remove_unused()
        sizes = names_in([[value.shape for value in needed], [n.attributes for n in graph.nodes]])
        givers: dict[str | None, Value] = {}
        for value in (item.value for item in graph.inputs):
            givers |= {n.name: givers.get(n.name, value) for n in value.shape if isinstance(n, Dim)}
        while lacking := {givers[name] for name in sizes} - needed:
            needed |= lacking
            sizes |= names_in([value.shape for value in lacking])
        graph.inputs = [
            i for i in graph.inputs if i.value in needed or i.value.name in self._inputs
        ]

    def _piece(self, nodes: Sequence[Any], inputs: list[str], outputs: list[str]) -> Piece:
        reasons = (self._reasons.get(max(node.output), _BETWEEN) for node in nodes)
        described = map(ForeignNode, map(name_of, nodes), map(operator_of, nodes), reasons)
        return Piece(self._as_model(nodes, outputs), inputs, outputs, [*described])


def _type_from_text(text: str, shape: Sequence[Any] | None = None) -> Any:
    """Return the ONNX type that ONNX Runtime spells as, say, `seq(tensor(float))`."""
    kind, inner = re.findall(r"(\w+)\((.*)\)", text)[0]
    if kind == "seq":
        return helper.make_sequence_type_proto(_type_from_text(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_type_from_text(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_number_of(key), _type_from_text(value))
    return helper.make_tensor_type_proto(_number_of(inner), shape)


def _number_of(name: str) -> Any:
    return onnx.TensorProto.DataType.Value(name.upper())
