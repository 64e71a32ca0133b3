"""Decoders: ONNX Runtime's operators for them, and caches that grow in place."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
from tests.compiler.graphs import assert_as_unoptimised, graph_of, random
from tests.compiler.onnx_models import assert_close, checked, ops_of, parsed, session_of
from tests.support import forbid_compiling

ANGLES = np.arange(400)[:, None] * 0.9 ** np.arange(8)
TABLES = {"cos": np.cos(ANGLES, dtype=np.float32), "sin": np.sin(ANGLES, dtype=np.float32)}


def decoder(settings=""):
    """One layer, with the mask's arithmetic as ONNX Runtime's exporter writes it."""
    text = f"""main (float[b, s, 128] x, int64[b, total] mask, float[b, 2, past, size] k,
                     float[b, 2, past, size] v)
        => (float[b, s, 64] y, float[b, 2, total, size] keys, float[b, 2, total, size] values) {{
        counts = ReduceSum <keepdims = 0> (mask, one)  last = Sub(counts, one)
        lengths = Cast <to = 6> (last)  shape = Shape(mask)  wide = Gather(shape, place)
        longest = Cast <to = 6> (wide)
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {settings}>
            (x, , , k, v, lengths, longest, cos, sin) }}"""
    return parsed(text, one=[1], place=1, **TABLES)


def step(length, cache, batch=1, padding=0):
    k, v = cache or [np.zeros((batch, 2, 0, 16), np.float32)] * 2
    mask = np.ones((batch, k.shape[2] + length), np.int64)
    mask[1:, mask.shape[1] - padding :] = 0
    return {"x": random(batch, length, 128) + k.shape[2] % 3, "mask": mask, "k": k, "v": v}


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize(
    "settings", ["", ", rotary_interleaved = 1", ", local_window_size = 5", ", softcap = 2.0"]
)
def test_growing_cache_agrees_compiles_nothing_and_is_seldom_copied(settings, monkeypatch):
    model, session = tuner.compile(decoder(settings)), session_of(decoder(settings))
    forbid_compiling(monkeypatch)
    cache, copies = None, 0
    for length in (7, *[1] * 150, 3):
        feed = step(length, cache)
        y, *cache = model(**feed)
        assert_close([y, *cache], session.run(None, feed))
        copies += not np.shares_memory(cache[0], feed["k"])
    assert copies == 3


def test_caches_that_a_caller_holds_never_change():
    model, session = tuner.compile(decoder()), session_of(decoder())
    _, *trunk = model(**step(5, None))
    feeds = [step(1, trunk) | {"x": random(1, 1, 128) * scale} for scale in range(1, 9)]
    feeds.append(step(1, [array[:, :, :3] for array in trunk]))
    before = [array.copy() for array in trunk]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: model(**feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        assert_close(result, session.run(None, feed))
    np.testing.assert_array_equal(trunk, before)
    with pytest.raises(ValueError, match="read-only"):
        trunk[0][...] = 0


def test_padded_batch_writes_each_sequence_at_its_own_length_and_on_a_copy():
    model, session = tuner.compile(decoder()), session_of(decoder())
    _, *cache = model(**step(6, None, batch=2))
    before, feed = [array.copy() for array in cache], step(1, cache, batch=2, padding=2)
    (y, keys, _), expected = model(**feed), session.run(None, feed)
    assert_close([y, keys[0], keys[1, :, :5]], [expected[0], expected[1][0], expected[1][1, :, :5]])
    np.testing.assert_array_equal(cache, before)


def test_bad_mask_and_bad_cache_are_named():
    model, feed = tuner.compile(decoder()), step(2, [random(1, 2, 4, 16)] * 2)
    with pytest.raises(tuner.ArrayError, match="mask has 9 positions, but the cache has 4"):
        model(**feed | {"mask": np.ones((1, 9), np.int64)})
    with pytest.raises(tuner.ArrayError, match=r"k must have shape \(b, 2, past, 16\)"):
        model(**feed | {"k": random(1, 2, 4, 8)})


def test_unknown_setting_is_refused_and_not_ignored():
    with pytest.raises(tuner.ModelError, match="with the attribute smooth_softmax"):
        tuner.compile(decoder(", smooth_softmax = 1"))


def test_decoder_is_tuned_with_a_past_and_a_mask_that_fits_it():
    (workload,) = tuner.workloads(decoder(), shapes={"x": [1, 1, 128]})
    assert workload.fields.sizes().keys == 128 + 1


def test_cache_that_is_concatenated_grows_in_place_too():
    def layer(apply, q, new, past):
        keys = apply("concatenate", past, new, axis=2)
        scores = apply("matmul", q, apply("transpose", keys, axes=[0, 1, 3, 2]))
        return apply("matmul", apply("softmax", apply("divide", scores, math.sqrt(8))), keys), keys

    graph = graph_of(layer, q=["b", 2, "s", 8], new=["b", 2, "s", 8], past=["b", 2, "past", 8])
    model, x = tuner.compile(graph), random(3, 2, 1, 8)
    _, past = model(x, x, random(3, 2, 4, 8))
    assert np.shares_memory(past, model(x, -x, past)[1])
    assert_as_unoptimised(graph, model, x, 2 * x, past)


@pytest.mark.parametrize(
    ("call", "outputs"),
    [
        ("SkipLayerNormalization <epsilon = 1e-5> (x, z, g, c, g)", "y, , , total"),
        ("SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, z, g, c)", "y, , , total"),
        ("BiasGelu(x, g)", "y"),
        ("FastGelu(x, g)", "y"),
        ("Gelu(x)", "y"),
        ("QuickGelu(x)", "y"),
        ("RotaryEmbedding(x, places, cos, sin)", "y"),
        ("RotaryEmbedding <interleaved = 1> (x, first, cos, sin)", "y"),
        ("MultiHeadAttention <num_heads = 4> (x, z, z, bias, seen)", "y"),
        ("MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, z, x)", "y"),
        ("MultiHeadAttention <num_heads = 2> (x, z, x, , , added, past, past)", "y, keys, values"),
    ],
)
def test_operator_of_onnx_runtimes_domain(call, outputs):
    names = ", ".join(name for name in outputs.split(", ") if name)
    text = f"main (float[b, 3, 32] x, float[b, 3, 32] z) => ({names})"
    weights = {"g": random(32), "c": -random(32), "bias": random(96), "first": [7], **TABLES}
    weights |= {"places": [[0, 1, 2], [9, 4, 4]], "seen": np.int32([[1, 1, 0], [1, 0, 0]])}
    weights |= {"added": random(1, 2, 3, 7), "past": random(2, 2, 4, 16)}
    source = parsed(f"{text} {{ {outputs} = com.microsoft.{call} }}", **weights)
    model = checked(source, {"x": random(2, 3, 32), "z": random(3, 2, 32).reshape(2, 3, 32) / 2})
    assert not ops_of(model, "reference")
