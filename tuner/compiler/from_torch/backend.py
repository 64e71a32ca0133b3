"""`torch.compile(model, backend="tuner")`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import CompileContext, TracingContext

from tuner.compiler.from_torch import report
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.runner import Runner

_NEEDS_GRADIENTS = "it needs gradients; call it under torch.no_grad()"


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Callable[..., Any]:
    """Compile a graph for `torch.compile`. `options` are the fields of `Options`."""
    settings = Options.read(options, mode)
    may_warn = _is_first_whole_graph(module)
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        report.note_left("the graph", "", _NEEDS_GRADIENTS)
        eager: Callable[..., Any] = module.forward
        return _warning_once(eager) if may_warn else eager

    numbers_of_parameters = {n for n, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)}

    def compile_aten(aten_module: fx.GraphModule, aten_examples: Sequence[Any]) -> Runner:
        traced: Any = TracingContext.get().fw_metadata
        inputs = aten_module.graph.find_nodes(op="placeholder")
        effects = len(traced.tokens)  # a token for each comes before the tensors
        parameters, buffers = list[int](), list[int]()
        for place in traced.static_input_indices:
            # What the graph itself writes, such as a cache, is an input and no weight.
            if not traced.input_info[place - effects].mutates_data:
                number = getattr(inputs[place].meta.get("desc"), "idx", None)
                is_parameter = number in numbers_of_parameters
                (parameters if is_parameter else buffers).append(place)
        return Runner(aten_module, parameters, buffers, settings, may_warn)

    def leave(aten_module: fx.GraphModule, aten_examples: Sequence[Any]) -> Any:
        report.note_left("the graph", "", "it turns gradients on")
        return make_boxed_func(aten_module.forward)

    _fold_linear_inputs(module)
    compiled: Callable[..., Any] = aot_autograd(fw_compiler=leave, inference_compiler=compile_aten)(
        module, examples
    )
    return compiled


def _warning_once(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function to warn on its first call, as PyTorch hides a compilation's warnings."""
    warn = cache(partial(report.warn_of_nothing, _NEEDS_GRADIENTS))

    def run(*arguments: Any) -> Any:
        warn()
        return eager(*arguments)

    return run


def _is_first_whole_graph(module: fx.GraphModule) -> bool:
    """Neither traced again for other inputs, nor a fragment between two breaks of a graph."""
    identity = CompileContext.current_compile_id()
    is_cut_short = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    context = TracingContext.try_get()
    is_resumed = context and any("_resume_in_" in code.co_name for code in context.traced_code[:1])
    return not (is_cut_short or is_resumed or (identity and identity.frame_compile_id))


def _fold_linear_inputs(module: fx.GraphModule) -> None:
    """Make the input of each `linear` contiguous.

    On a transposed input, PyTorch would make `linear` a batched product with copied weights.
    """
    for node in module.graph.nodes:
        if node.target is torch.nn.functional.linear and node.args:
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_method("contiguous", node.args[:1]))
    module.recompile()
