"""Turns an ONNX model into a graph, or counts all that stands in the way."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

import onnx

from tuner.compiler.from_onnx.conversion import OF_SHAPES, Conversion, Results
from tuner.compiler.from_onnx.definitions import has_definition
from tuner.compiler.from_onnx.fallback import FallbackBuilder
from tuner.compiler.from_onnx.files import ModelFile, names_read
from tuner.compiler.from_onnx.folding import can_fold
from tuner.compiler.from_onnx.operators import OPERATORS
from tuner.compiler.from_onnx.site import (
    GraphInterface,
    SizeIsKnownError,
    Tensor,
    UnsupportedError,
    as_value,
    dtype_of,
    name_of,
    operator_of,
)
from tuner.compiler.nodes import Defaults, Value
from tuner.core.errors import ModelError

# Exporters give these to sizes that have nothing to do with each other.
_NO_NAMES = ("", "?", "-1", "none", "unknown")
_MOST_KINDS = 12  # that a refusal lists
_ADVICE = 'fallback="onnxruntime", or --fallback onnxruntime, runs these in ONNX Runtime'

_G = TypeVar("_G", bound=GraphInterface)


def import_onnx(source: Any, new_graph: Callable[[], _G], has_fallback: bool) -> _G:
    return _import(ModelFile(source), new_graph, has_fallback)


def _import(
    file: ModelFile,
    new_graph: Callable[[], _G],
    has_fallback: bool,
    overridden: Collection[str] = (),
) -> _G:
    """The `overridden` initializers are inputs."""
    known: dict[str, int] = {}
    try:
        weights = file.initializers(file.proto.graph)
        constants = {name: array for name, array in weights.items() if name not in overridden}
        while True:
            try:
                _Importer(file, graph := new_graph(), constants, known, has_fallback).run()
                break
            except SizeIsKnownError as found:
                known[found.name] = found.value
    except ModelError as error:
        raise ModelError(f"{file.label}: {error}") from None
    # Until version 4 of the format, every initializer had to be listed as an input.
    listed = [item.name for item in file.proto.graph.input if item.name in constants]
    if listed and file.proto.ir_version >= 4:
        graph.defaults = Defaults(
            frozenset(listed), partial(_import, file, new_graph, has_fallback)
        )
    return graph


class _Importer:
    def __init__(
        self,
        file: ModelFile,
        graph: GraphInterface,
        constants: Mapping[str, Tensor],
        known: Mapping[str, int],
        has_fallback: bool,
    ) -> None:
        self._source, self._graph, self._known = file.proto.graph, graph, known
        standard = (o.version for o in file.proto.opset_import if o.domain in ("", "ai.onnx"))
        self._opset = next(standard, 0)
        self._conversion = Conversion(file, self._graph, self._opset)
        self._tensors = dict(constants)
        self._unsupported: dict[str, list[str]] = defaultdict(list)
        # What the graph cannot hold or compute, and whether it might have been a constant.
        self._lost: dict[str, bool] = {}
        self._nodes = _needed_nodes(self._source)
        self._used = {name for node in self._nodes for name in names_read(node)}
        self._used |= {output.name for output in self._source.output}
        self._fallback = (
            FallbackBuilder(file.proto, graph, self._tensors, known) if has_fallback else None
        )

    def run(self) -> None:
        for described in self._source.input:
            if described.name not in self._tensors:
                self._add_input(described)
        for node in self._nodes:
            self._add(node)
        outputs = [output.name for output in self._source.output]
        for name in (n for n in outputs if n not in self._tensors and n not in self._lost):
            raise ModelError(f"nothing makes the output {name!r}")
        if self._fallback and self._unsupported:
            self._fallback.finish(self._nodes, outputs)
            return
        for name in (name for name in outputs if name not in self._lost):
            try:
                self._graph.output(as_value(self._tensors[name], self._graph, name))
                self._graph.output_names.append(name)
            except UnsupportedError as error:
                self._unsupported[f"an output of {error}"].append(name)
        if self._unsupported:
            raise ModelError(_refusal(self._unsupported))

    def _add_input(self, described: Any) -> None:
        name, kind = described.name, described.type.tensor_type
        shape = [self._extent(name, axis, size) for axis, size in enumerate(kind.shape.dim)]
        try:
            is_tensor = kind.elem_type in onnx.helper.get_all_tensor_dtypes()
            if not (is_tensor and kind.HasField("shape")):
                raise UnsupportedError("other than a tensor of known rank")
            self._tensors[name] = self._graph.input(name, shape, dtype=dtype_of(kind.elem_type))
        except UnsupportedError as error:
            self._unsupported[f"an input of {error}"].append(name)
            self._lost[name] = False
        if self._fallback:
            self._fallback.note_input(described)

    def _extent(self, name: str, axis: int, size: Any) -> int | str:
        if size.HasField("dim_value") and size.dim_value >= 0:
            return int(size.dim_value)
        own = f"{name}.shape[{axis}]" if size.dim_param.lower() in _NO_NAMES else size.dim_param
        return self._known.get(own, own)

    def _add(self, node: Any) -> None:
        read, operator, name = names_read(node), operator_of(node), name_of(node)
        for given in (n for n in read if n not in self._tensors and n not in self._lost):
            raise ModelError(f"{operator} {name!r} reads {given!r}, which nothing before it makes")
        is_constant = can_fold(node) and (
            operator in OF_SHAPES
            or all(self._lost.get(n, not isinstance(self._tensors.get(n), Value)) for n in read)
        )
        results: Results = [None] * len(node.output)
        try:
            if self._lost.keys().isdisjoint(read):
                results = self._convert(node)
            elif not (is_constant or self._may_take(node)):
                raise UnsupportedError
            elif self._fallback:
                raise UnsupportedError("an input of this type")
        except UnsupportedError as error:
            kind = f"{operator} with {error}" if error.args else operator
            self._unsupported[kind].append(name)
            if self._fallback:
                results = self._fallback.take(node, f"tuner lacks {kind}")
        for output, result in zip(node.output, results, strict=True):
            if output and result is None:
                self._lost[output] = is_constant
            elif result is not None:
                self._tensors[output] = result

    def _convert(self, node: Any) -> Results:
        try:
            results = self._conversion.convert(node, self._tensors)
        except ModelError:
            if self._fallback and self._fallback.accepts(node):
                raise UnsupportedError from None
            raise
        pairs = zip(node.output, results, strict=True)
        if any(result is None and name in self._used for name, result in pairs):
            raise UnsupportedError("its further outputs")
        return results

    def _may_take(self, node: Any) -> bool:
        operator = operator_of(node)
        return operator in OPERATORS or operator == "If" or has_definition(node, self._opset)


def _needed_nodes(graph: Any) -> list[Any]:
    """Return the nodes that some output depends on."""
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(names_read(node))
            kept.append(node)
    return kept[::-1]


def _refusal(unsupported: Mapping[str, list[str]]) -> str:
    kinds = [
        f"{kind} ({names[0]!r})"
        if len(names) == 1
        else f"{len(names)} x {kind} ({names[0]!r}, ...)"
        for kind, names in sorted(unsupported.items(), key=lambda item: -len(item[1]))
    ]
    if len(kinds) > _MOST_KINDS:
        kinds[_MOST_KINDS:] = [f"and {len(kinds) - _MOST_KINDS} more kinds"]
    return f"not supported: {'; '.join(kinds)}. {_ADVICE}"
