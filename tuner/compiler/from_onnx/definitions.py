"""The nodes by which ONNX defines an operator in terms of simpler ones."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx.inliner

from tuner.compiler.from_onnx.site import Tensor, UnsupportedError, element_type, name_of

_DOMAIN = "definition"


def has_definition(node: Any, opset: int) -> bool:
    schema = _schema(node, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def defining_nodes(node: Any, inputs: Sequence[Tensor | None], opset: int) -> tuple[int, list[Any]]:
    """Return the opset of a node's definition, and the nodes of that definition.

    They have the node's name, inputs and outputs.
    """
    if not has_definition(node, opset):
        raise UnsupportedError
    schema = _schema(node, opset)
    function = _function(schema, node, inputs, opset)
    call = onnx.NodeProto.FromString(node.SerializeToString())
    call.domain = function.domain = _DOMAIN
    function.name, given = node.op_type, {attribute.name for attribute in node.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    call.attribute.extend(default for default in defaults if default.name)
    graph = onnx.helper.make_graph([call], "call", [], [])
    opsets = [*function.opset_import, onnx.helper.make_opsetid(_DOMAIN, 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, functions=[function])
    nodes = list(onnx.inliner.inline_local_functions(model).graph.node)
    for inner in nodes:
        inner.name = name_of(node)
    return next((own.version for own in function.opset_import if not own.domain), opset), nodes


def type_of(tensor: Tensor, names: Any = str) -> Any:
    """As an `onnx.TypeProto`. `names` gives each symbolic size a name."""
    number = onnx.helper.np_dtype_to_tensor_dtype(element_type(tensor))
    shape = [size if isinstance(size, int) else names(size) for size in tensor.shape]
    return onnx.helper.make_tensor_type_proto(number, shape)


def _schema(node: Any, opset: int) -> Any:
    is_standard = node.domain in ("", "ai.onnx") and onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset) if is_standard else None


def _function(schema: Any, node: Any, inputs: Sequence[Tensor | None], opset: int) -> Any:
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(version)
    else:
        types = [
            (onnx.TypeProto() if x is None else type_of(x)).SerializeToString() for x in inputs
        ]
        define = schema.get_context_dependent_function_with_opset_version
        encoded = define(version, node.SerializeToString(), types)
    if not (function := onnx.FunctionProto.FromString(encoded)).node:
        raise UnsupportedError
    return function
