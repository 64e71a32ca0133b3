"""The operators of ONNX Runtime's own domain that its exporters and optimisers write."""

from functools import partial
from typing import Any

from tuner.compiler.from_onnx.operators import attention as parts
from tuner.compiler.from_onnx.operators.elementwise import swish
from tuner.compiler.from_onnx.operators.normalisation import affine
from tuner.compiler.from_onnx.site import Converter, Site, UnsupportedError
from tuner.compiler.nodes import Value
from tuner.core import dims
from tuner.core.dtypes import INT64
from tuner.ops.attention import axes_of, order_of
from tuner.ops.decoding import CACHE_LAYOUT


def _refuse_others(s: Site, attributes: str, inputs: set[int], **defaults: Any) -> None:
    """Refuse a node that uses any attribute or input other than those listed.

    These operators gain settings from release to release, with no new version.
    """
    for name in (attribute.name for attribute in s.node.attribute):
        if name not in attributes.split() and s.get(name) not in defaults.get(name, (0,)):
            raise UnsupportedError(f"the attribute {name}")
    for number in (n for n in range(len(s.inputs)) if s.has(n) and n not in inputs):
        raise UnsupportedError(f"its input number {number}")


def _biased(s: Site, x: Value, number: int) -> Any:
    return s.apply("add", x, s[number]) if s.has(number) else x


def _skip_norm(op: str, s: Site) -> Any:
    is_centred = op == "tuner.layer_norm"
    _refuse_others(s, "epsilon", {*range(5 if is_centred else 4)})
    total = s.apply("add", _biased(s, s[0], 4 if is_centred else 3), s[1])
    y = s.apply(op, total, epsilon=s.get("epsilon", 1e-12))
    return affine(s, y, s[2], s.optional(3) if is_centred else None), None, None, total


def _positions_from(s: Site, starts: Value, length: dims.Size) -> Any:
    return s.apply("add", s.view(starts, -1, 1), s.positions(length))


def _rotary_embedding(s: Site) -> Any:
    _refuse_others(s, "interleaved num_heads rotary_embedding_dim scale", {*range(4)})
    x, positions = s[0], s[1]
    if is_merged := len(x.shape) == 3:
        x = parts.split_heads(s, x, s.get("num_heads") or x.shape[2] // (2 * s[2].shape[1]))
    if 2 * s[2].shape[1] != (s.get("rotary_embedding_dim") or x.shape[-1]):
        raise UnsupportedError("tables of another width than what is rotated")
    if len(positions.shape) < 2:  # only the first is given
        positions = _positions_from(s, positions, x.shape[2])
    y = parts.rotate(s, x, parts.angles_at(s, 2, positions), bool(s.get("interleaved")))
    return parts.merge_heads(s, y) if is_merged else y


def _multi_head_attention(s: Site) -> Any:
    _refuse_others(s, "num_heads scale unidirectional mask_filter_value", {*range(8)})
    if not (s.has(1) and s.has(2)) or len(s[0].shape) != 3 or (s.has(4) and len(s[4].shape) < 2):
        raise UnsupportedError("packed inputs, or lengths for a mask")
    operands = [s[0], s[1], s[2]]
    if s.has(3):
        biases = s.apply("split", s[3], at=[s[0].shape[2], 2 * s[0].shape[2]])
        operands = [
            s.apply("add", x, bias) if len(x.shape) == 3 else x
            for x, bias in zip(operands, biases, strict=True)
        ]
    heads = s.get("num_heads")
    q, k, v = (parts.split_heads(s, x, heads) if len(x.shape) == 3 else x for x in operands)
    keys, values = parts.with_past(s, s.optional(6), k), parts.with_past(s, s.optional(7), v)
    masks = [s[5]] if s.has(5) else []
    if s.has(4):
        batch, *queries, length = s[4].shape
        is_seen = s.apply("tuner.less", 0, s.view(s[4], batch, 1, *(queries or [1]), length))
        hidden = s.apply("tuner.where", is_seen, 0, s.get("mask_filter_value", -10000.0))
        masks = [s.apply("add", hidden, *masks) if masks else hidden]
    options = {"scale": s.get("scale") or None, "causal": bool(s.get("unidirectional"))}
    y = s.apply("tuner.attention", q, keys, values, *masks, **options, zero_rows="none")
    return parts.merge_heads(s, y), keys, values


def _group_query_attention(s: Site) -> Any:
    """Convert GroupQueryAttention.

    Each sequence's new positions end at its own length, or begin the cache if it is shorter.
    """
    _refuse_others(
        s,
        "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved causal"
        " q_norm_epsilon k_norm_epsilon qk_norm_epsilon kv_cache_bit_width",
        {*range(11)},
        smooth_softmax=(0, -1),
        k_quant_type=("NONE",),
        v_quant_type=("NONE",),
    )
    q, k, v = _grouped_operands(s)
    lengths = s.apply("add", s.view(s.cast(s[5], INT64), -1), 1)
    count = s.view(s.size_as_value(q.shape[2]))
    starts = s.apply("maximum", s.apply("subtract", lengths, count), 0)
    if s.get("do_rotary"):
        positions = s[9] if s.has(9) else _positions_from(s, starts, q.shape[2])
        angles, interleaved = parts.angles_at(s, 7, positions), bool(s.get("rotary_interleaved"))
        q, k = (parts.rotate(s, x, angles, interleaved) for x in (q, k))
    keys, values = (_cached(s, number, new, starts) for number, new in ((3, k), (4, v)))
    window = s.get("local_window_size", -1)
    y = s.apply(
        "tuner.attention",
        *(q, keys, values, *filter(None, [s.optional(10)]), lengths, starts),
        scale=s.get("scale") or None,
        softcap=s.get("softcap"),
        causal=bool(s.get("causal", 1)),
        window=window if window > 0 else None,
        lengths=True,
        starts=True,
    )
    return parts.merge_heads(s, y), keys, values


def _grouped_operands(s: Site) -> list[Value]:
    heads = s.get("num_heads"), s.get("kv_num_heads"), s.get("kv_num_heads")
    if s.has(1):
        operands = s[0], s[1], s[2]
    else:
        size = s[0].shape[2] // sum(heads)
        operands = s.apply("split", s[0], at=[heads[0] * size, sum(heads[:2]) * size], axis=2)
    return [*map(partial(parts.split_heads, s), operands, heads)]


def _cached(s: Site, number: int, new: Value, starts: Value) -> Value:
    if not s.has(number):
        return new
    past, total = s[number], s.scalar("total_sequence_length", 6)
    for axis in (1, 3):
        s.require(past.shape[axis], new.shape[axis])
    sides = (s.transpose(x, axes_of(CACHE_LAYOUT)) for x in (past, new))
    joined = s.apply("tuner.append", *sides, starts, length=dims.maximum(total, past.shape[2]))
    return s.transpose(joined, order_of(CACHE_LAYOUT))


_OPERATORS: dict[str, Converter] = {
    "BiasGelu": lambda s: s.apply("gelu", _biased(s, s[0], 1)),
    "FastGelu": lambda s: s.apply("tuner.gelu_tanh", _biased(s, s[0], 1)),
    "Gelu": lambda s: s.apply("gelu", s[0]),
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": lambda s: swish(s, s.get("alpha", 1.702)),
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": partial(_skip_norm, "tuner.layer_norm"),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, "tuner.rms_norm"),
}
OPERATORS = {f"com.microsoft.{name}": converter for name, converter in _OPERATORS.items()}
