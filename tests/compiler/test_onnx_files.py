"""What exporters put in a file besides plain nodes and weights."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import tuner
from tests.compiler.graphs import random
from tests.compiler.onnx_models import assert_close, checked, ops_of, parsed, session_of


def test_local_functions_may_call_each_other_and_take_attributes():
    model = parsed("""
        main (float[n, 3] x) => (float[n, 3] y) { y = local.Twice <slope = 0.3> (x) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (a) => (c) { b = local.Once <by: float = @slope> (a)
                                   c = local.Once <by = 0.5> (b) }
        <domain: "local", opset_import: ["": 18]>
        Once <by> (a) => (b) { b = LeakyRelu <alpha: float = @by> (a) }""")
    checked(model, {"x": random(4, 3)})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [2, 1]]])
def test_sparse_initializer(indices):
    model = parsed("main (float[2, 3] x) => (float[2, 2] y) { y = MatMul(x, w) }")
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    places = numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 2]))
    checked(model, {"x": random(2, 3)})


def test_initializer_that_is_an_input_may_be_given_or_left_out():
    text = "main (float[2, 3] x, float[3, 4] w, float[4] b) => (float[2, 4] y)"
    source = parsed(text + "{ y = Gemm(x, w, b) }", w=random(3, 4), b=random(4))
    x = {"x": random(2, 3)}
    model = checked(source, x, x | {"w": -random(3, 4)}, x | {"b": 2 * random(4)}, x)
    assert model.inputs == ("x",)
    with pytest.raises(tuner.ArrayError, match=r"b must have shape \(4,\)"):
        model(x["x"], b=random(5))


@pytest.mark.parametrize("name", ["None", "?", "unknown"])
def test_sizes_of_one_meaningless_name_are_unrelated(name):
    model = parsed("main (float[n, n, 3] x) => (float[n, n, 3] y) { y = Relu(x) }")
    for side in (model.graph.input, model.graph.output):
        for size in side[0].type.tensor_type.shape.dim[:2]:
            size.dim_param = name
    checked(model, {"x": random(2, 5, 3)})


def test_unknown_channels_are_those_of_the_weights():
    text = "main (float[n, c, h, w] x) => (float[n, 4, h, w] y) { y = Conv(x, k) }"
    model = checked(parsed(text, k=random(4, 3, 1, 1)), {"x": random(2, 3, 4, 5)})
    with pytest.raises(tuner.ArrayError, match=r"x must have shape \(n, 3, h, w\)"):
        model(random(1, 2, 4, 5))


def test_shapes_may_pass_through_int32_and_a_known_condition():
    model = parsed("""main (float[n, m] x) => (float[k] y, int32[2] doubled) {
        shape = Shape(x)  narrow = Cast <to = 6> (shape)  doubled = Add(narrow, narrow)
        count = ReduceProd(narrow)  wide = Cast <to = 7> (count)
        rank = Size(shape)  two = Constant <value_int = 2> ()  is_matrix = Equal(rank, two)
        y = If(is_matrix) <then_branch = a () => (float[k] z) { z = Reshape(x, wide) },
                           else_branch = b () => (float[k] u) { u = Det(x) }> }""")
    checked(model, {"x": random(2, 5)}, {"x": random(7, 1)})


@pytest.fixture
def linked_like_a_cache(tmp_path):
    """As the Hugging Face cache has a model: links, to files that are named by their hashes."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    model = parsed(
        "main (float[2, 40] x) => (float[2, 40] y) { y = MatMul(x, w) }", w=random(40, 40)
    )
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.data")
    for name, blob in (("model.onnx", "1f"), ("model.data", "2e")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / "model.onnx"


def test_weights_are_read_through_a_caches_links(linked_like_a_cache):
    x = random(2, 40)
    assert_close(tuner.compile(linked_like_a_cache)(x), [x @ random(40, 40)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda blob: blob.write_bytes(blob.read_bytes()[:100]), "model.data is cut short"),
        (lambda blob: blob.unlink(), "No such file"),
        (lambda blob: blob.symlink_to(blob.rename(blob.parent.parent / "2e")), "lies outside"),
    ],
)
def test_damaged_weights_are_named(linked_like_a_cache, tmp_path, damage, message):
    damage(tmp_path / "blobs" / "2e")
    with pytest.raises(tuner.ModelError, match=f"cannot read the weights 'w': .*{message}"):
        tuner.compile(linked_like_a_cache)


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=60)
@given(st.data())
def test_convolutions_with_any_padding_agree_with_onnx_runtime(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    operator, axes, groups = pick("Conv", "ConvTranspose"), pick(1, 1, 2), pick(1, 1, 2, 4)
    kernel, stride = ([pick(1, 2, 3, 4) for _ in range(axes)] for _ in range(2))
    geometry = {"strides": stride, "group": groups}
    if (padding := pick("explicit", "SAME_UPPER", "SAME_LOWER", "VALID")) == "explicit":
        geometry |= {"pads": [pick(0, 1, 2) for _ in range(2 * axes)]}
        geometry |= {"dilations": [pick(1, 1, 2)] * axes}
        if operator == "ConvTranspose":
            geometry["output_padding"] = [pick(0, step - 1) for step in stride]
    else:
        geometry["auto_pad"] = padding
    shape = f"n, 4, {pick('length', 9)}" + ", 8" * (axes - 1)
    weights = {"w": random(4, 4 // groups, *kernel), "b": random(4)}
    text = f"main (float[{shape}] x) => (float y) {{ y = {operator}(x, w, b) }}"
    model = parsed(text, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.node[0].attribute.extend(helper.make_attribute(*a) for a in geometry.items())
    checked(model, {"x": random(2, 4, 9, 8)[(..., 0) if axes == 1 else ...]})


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_of_an_unknown_size_stays_with_the_channels_last(mode):
    text = f"""main (float[1, 8, h, w] x) => (float[1, 8, a, b] y) {{
        a = Conv(x, k)  b = Resize <mode = "{mode}"> (a, , scales)  y = Conv(b, k) }}"""
    source = parsed(text, k=random(8, 8, 1, 1), scales=np.float32([1, 1, 2, 0.7]))
    feeds = ({"x": random(1, 8, *size)} for size in ((5, 10), (4, 7)))
    model = checked(source, *feeds, shapes={"x": [1, 8, 5, 10]})
    assert [entry.op for entry in model.report].count("transpose") == 2


def test_einsum_of_a_weight_is_a_dense_layer():
    text = """main (float[b, s, 6] x) => (float[b, 2, s, 5] y) {
        y = Einsum <equation = "...sd,dhe->...hse"> (x, w) }"""
    assert "dense" in ops_of(checked(parsed(text, w=random(6, 2, 5)), {"x": random(3, 4, 6)}))


def test_half_model_is_fused_like_a_float32_one():
    text = """main (float16[n, 8] x) => (float16[n, 8] y) {
        a = MatMul(x, w)  b = Add(a, c)  y = Relu(b) }"""
    source = parsed(text, w=random(8, 8).astype(np.float16), c=random(8).astype(np.float16))
    model, x = tuner.compile(source), random(3, 8).astype(np.float16)
    assert_close(model(x), session_of(source).run(None, {"x": x}), share=2e-3)
    assert ops_of(model) == ["cast", "dense", "cast"]
