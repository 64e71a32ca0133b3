"""ONNX Runtime as a peer."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import onnxruntime

from tuner.benchmarking.peers.common import Arrays, OnnxModel
from tuner.benchmarking.peers.onnx_forms import OnnxForm, onnx_forms
from tuner.benchmarking.race import Runner
from tuner.core.op import Array
from tuner.ops.workload import Workload
from tuner.runtime.cpu.memory import address_of, aligned_copy

_FATAL_ONLY = 4  # a failure is reported from its exception


def for_model(
    model: OnnxModel, feed: Arrays, sizes: Mapping[str, int], threads: int
) -> Iterator[Runner]:
    """Yield a runner for a model. Its session is told the run-time sizes, to optimise for them."""
    yield Runner("onnxruntime", partial(_session(model, threads, sizes).run, None, feed), list)


def for_workload(workload: Workload, inputs: Arrays, threads: int) -> Iterator[Runner]:
    for form in onnx_forms(workload, inputs):
        yield Runner("onnxruntime", _bound_call(form, threads), form.in_own_layout)


def _bound_call(form: OnnxForm, threads: int) -> Callable[[], Array]:
    """Memory is bound on both sides, so that a call neither copies nor allocates."""
    session = _session(form.model, threads, {})
    y, binding = aligned_copy(session.run(None, form.feed)[0]), session.io_binding()
    for name, array in form.feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(
        session.get_outputs()[0].name, "cpu", 0, y.dtype.type, y.shape, address_of(y)
    )

    def call() -> Array:
        session.run_with_iobinding(binding)
        return y

    return call


def _session(model: OnnxModel, threads: int, sizes: Mapping[str, int]) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
