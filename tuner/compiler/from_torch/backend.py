"""`torch.compile(model, backend="tuner")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext

from tuner.compiler.from_torch import report
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.runner import Runner


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may give `db`, `tune`, `strict` and `record_misses`."""
    settings, tensors = Options.read(options), [x for x in examples if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        report.note_left("the graph", "", "it needs gradients; call it under torch.no_grad()")
        eager: Callable[..., Any] = module.forward
        return eager

    def compile_aten(aten_module: fx.GraphModule, aten_examples: Sequence[Any]) -> Runner:
        traced: Any = TracingContext.get().fw_metadata
        # A buffer that the graph itself writes, such as a cache, is an input and no weight.
        fixed = [n for n in traced.static_input_indices if not traced.input_info[n].mutates_data]
        return Runner(aten_module, fixed, settings)

    def leave(aten_module: fx.GraphModule, aten_examples: Sequence[Any]) -> Any:
        report.note_left("the graph", "", "it turns gradients on")
        return make_boxed_func(aten_module.forward)

    _fold_linear_inputs(module)
    compiled: Callable[..., Any] = aot_autograd(fw_compiler=leave, inference_compiler=compile_aten)(
        module, examples
    )
    return compiled


def _fold_linear_inputs(module: fx.GraphModule) -> None:
    """On a transposed input, PyTorch would make `linear` a batched product with copied weights."""
    for node in module.graph.nodes:
        if node.target is torch.nn.functional.linear and node.args:
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_method("contiguous", node.args[:1]))
    module.recompile()
