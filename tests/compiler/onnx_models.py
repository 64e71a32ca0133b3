"""Small ONNX models, written as text, and the check of one against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import tuner


def parsed(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    arrays = (onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def perceptron(batch="batch"):
    """Two dense layers of one shape and a third of another, by default for any batch."""
    rng = np.random.default_rng(0)
    weights = {"a": (32, 32), "b": (32, 32), "c": (32, 8)}
    text = """perceptron (float[batch, 32] x) => (float[batch, 8] y) {
        first = MatMul(x, a)
        hidden = Relu(first)
        second = MatMul(hidden, b)
        deeper = Relu(second)
        y = MatMul(deeper, c)
    }"""
    text = text.replace("batch", str(batch))
    return parsed(text, **{n: rng.standard_normal(s, np.float32) for n, s in weights.items()})


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options
    )


def assert_close(ours, theirs, share=3e-4):
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        largest = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=share * largest)


def checked(source, *feeds, **options):
    """The compiled model, once it has agreed with ONNX Runtime on each feed."""
    model, session = tuner.compile(source, **options), session_of(source)
    for feed in feeds:
        assert_close(model(**feed), session.run(None, feed))
    return model


def ops_of(model, source=None):
    """Those that compute, in order; or only those from one source."""
    entries = {(e.node, e.op): e for e in model.report if e.source != "view"}.values()
    return [entry.op for entry in entries if source in (None, entry.source)]
