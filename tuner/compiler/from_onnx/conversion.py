"""Converts one ONNX node, in the first way that serves: while importing, by its converter, or by
the function that defines its operator."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from tuner.compiler.from_onnx import shape_arithmetic
from tuner.compiler.from_onnx.definitions import defining_nodes
from tuner.compiler.from_onnx.files import ModelFile, one_line
from tuner.compiler.from_onnx.folding import ConstantSite, can_fold, fold
from tuner.compiler.from_onnx.halves import Halves
from tuner.compiler.from_onnx.operators import OPERATORS
from tuner.compiler.from_onnx.site import (
    GraphInterface,
    Site,
    SizeIsKnownError,
    Tensor,
    UnsupportedError,
    element_type,
    holds_sizes,
    name_of,
    operator_of,
)
from tuner.compiler.nodes import Value
from tuner.core.errors import ModelError
from tuner.ops.low_precision import HALVES

OF_SHAPES = ("Shape", "Size")
_LEAST_WEIGHT = 1024  # elements; a smaller constant may be another node's setting

Results = list[Tensor | None]


class Conversion:
    def __init__(self, file: ModelFile, graph: GraphInterface, opset: int) -> None:
        self._file, self._graph, self._opset = file, graph, opset
        self._halves = Halves()

    def convert(self, node: Any, tensors: Mapping[str, Tensor]) -> Results:
        """Return the node's results, or raise `UnsupportedError`."""
        try:
            results = self._results(node, tensors)
        except (UnsupportedError, SizeIsKnownError, ModelError):
            raise
        except Exception as error:  # a damaged node may break a converter, or onnx, in any way
            problem = f"is not valid: {one_line(error)}"
            raise ModelError(f"{node.op_type} {name_of(node)!r} {problem}") from None
        return [*results, *[None] * len(node.output)][: len(node.output)]

    def _results(self, node: Any, tensors: Mapping[str, Tensor]) -> Sequence[Tensor | None]:
        inputs = [tensors[name] if name else None for name in node.input]
        site, operator = Site(node, inputs, self._opset, self._graph), operator_of(node)
        if operator == "If":
            return self._taken_branch(site, tensors)
        if (known := self._while_importing(site)) is not None:
            return known
        try:
            if operator not in OPERATORS:
                raise UnsupportedError
            return self._halves.convert(site, OPERATORS[operator])
        except UnsupportedError:
            with suppress(UnsupportedError):
                return self._by_definition(node, inputs)
            raise

    def _while_importing(self, site: Site) -> Sequence[Tensor] | None:
        node, inputs, operator = site.node, site.inputs, operator_of(site.node)
        if operator in OF_SHAPES:
            return [shape_arithmetic.shape_of(site)]
        if operator == "Constant" and node.attribute[0].name.endswith("value"):
            return [self._file.array(site.get(node.attribute[0].name))]
        if operator == "CastLike" and inputs[1] is not None:  # only its dtype counts
            inputs = [inputs[0], np.zeros((), element_type(inputs[1]))]
        if not can_fold(node) or any(isinstance(tensor, Value) for tensor in inputs):
            return None
        if _widens_a_weight(site):
            return None
        constant_site = ConstantSite(node, inputs, self._opset, self._graph)
        if not any(map(holds_sizes, inputs)):
            return fold(constant_site)
        return shape_arithmetic.compute(constant_site)

    def _taken_branch(self, site: Site, tensors: Mapping[str, Tensor]) -> Results:
        body = site.get("then_branch" if site.scalar("a condition", 0) else "else_branch")
        own: dict[str, Tensor] = {**self._file.initializers(body)}
        scope = ChainMap(own, dict(tensors))
        return self._inline(body.node, scope, (output.name for output in body.output))

    def _by_definition(self, node: Any, inputs: Sequence[Tensor | None]) -> Results:
        opset, nodes = defining_nodes(node, inputs, self._opset)
        scope = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
        inner = copy.copy(self)
        inner._opset = opset
        return inner._inline(nodes, scope, node.output)

    def _inline(
        self, nodes: Iterable[Any], scope: MutableMapping[str, Tensor], outputs: Iterable[str]
    ) -> Results:
        for node in nodes:
            try:
                results = self.convert(node, scope)
            except UnsupportedError:
                raise UnsupportedError(f"{operator_of(node)} in it") from None
            for name, result in zip(node.output, results, strict=True):
                if name and result is None:
                    raise UnsupportedError(f"further outputs of {operator_of(node)} in it")
                if result is not None:
                    scope[name] = result
        return [scope[name] if name else None for name in outputs]


def _widens_a_weight(site: Site) -> bool:
    """Whether a node converts a narrow constant weight to floats.

    Such a node stays in the graph, so that a layer can read the weight in its own size.
    """
    operator, x = operator_of(site.node), site.inputs[0] if site.inputs else None
    if not isinstance(x, np.ndarray) or x.ndim < 2:
        return False
    if operator == "DequantizeLinear":
        return "int" in x.dtype.name
    is_half = operator == "Cast" and x.dtype.name in HALVES and x.size >= _LEAST_WEIGHT
    return is_half and site.get("to") == onnx.TensorProto.FLOAT
