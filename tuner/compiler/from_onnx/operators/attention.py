"""Attention and RotaryEmbedding."""

import math
from typing import Any

from tuner.compiler.from_onnx.site import Converter, Site, UnsupportedError
from tuner.compiler.nodes import Value
from tuner.core.bounds import bounds_of
from tuner.core.dims import Size
from tuner.core.dtypes import BOOL

SWAP_HEADS = (0, 2, 1, 3)
"""From BSHD to BHSD, and back."""


def split_heads(s: Site, x: Value, heads: Size) -> Value:
    """Rearrange [batch, sequence, heads * size] as BHSD."""
    batch, length, width = x.shape
    return s.transpose(s.view(x, batch, length, heads, width // heads), SWAP_HEADS)


def merge_heads(s: Site, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return s.view(s.transpose(x, SWAP_HEADS), batch, length, heads * size)


def with_past(s: Site, past: Value | None, new: Value) -> Any:
    if past is None:
        return new
    for axis in (1, 3):
        s.require(past.shape[axis], new.shape[axis])
    return s.apply("concatenate", past, new, axis=2)


def of_rank_four(s: Site, mask: Value) -> Value:
    return s.view(mask, *[1] * (4 - len(mask.shape)), *mask.shape)


def _attention(s: Site) -> Any:
    q, k, v = s[0], s[1], s[2]
    causal, before = bool(s.get("is_causal")), s.get("left_window_size", -1)
    if s.gives(3) or (not causal and s.get("right_window_size", -1) >= 0):
        raise UnsupportedError("its scores as an output, or a window ahead")
    if is_merged := len(q.shape) == 3:
        q = split_heads(s, q, s.get("q_num_heads"))
        k, v = (split_heads(s, x, s.get("kv_num_heads")) for x in (k, v))
    keys, values = with_past(s, s.optional(4), k), with_past(s, s.optional(5), v)
    if s.has(4) and k.shape[2] != q.shape[2] and (causal or before >= 0):
        raise UnsupportedError("a past, and other new keys than queries")
    others = [_mask(s, keys.shape[2])] if s.has(3) else []
    y = s.apply(
        "tuner.attention",
        *(q, keys, values, *others, *filter(None, [s.optional(6)])),
        scale=s.get("scale"),
        softcap=max(s.get("softcap", 0.0), 0.0),
        causal=causal,
        window=before + 1 if before >= 0 else None,
        align="end" if s.has(4) or s.has(6) else "start",
        lengths=s.has(6),
    )
    return merge_heads(s, y) if is_merged else y, keys, values


def _mask(s: Site, keys: Size) -> Any:
    """Return the node's mask at rank four. From opset 24, keys past a short mask are hidden."""
    mask = of_rank_four(s, s[3])
    if mask.dtype.is_integer:
        mask = s.cast(mask, s[0].dtype)
    if s.opset < 24 or (lacking := keys - mask.shape[3]) == 0 or bounds_of(lacking).high < 0:
        return mask
    hidden = 0 if mask.dtype == BOOL else -math.inf
    return s.apply("pad", mask, before=[0] * 4, after=[0, 0, 0, lacking], value=hidden)


def rotate(s: Site, x: Value, angles: tuple[Value, Value], interleaved: bool) -> Any:
    """x is BHSD, and the cosines and sines are [batch, sequence, pairs]. They may cover only the
    first values of each head."""
    x, rest = s.transpose(x, SWAP_HEADS), None
    if (width := 2 * angles[0].shape[-1]) != x.shape[-1]:
        x, rest = s.apply("split", x, at=[width], axis=3)
    cos, sin = (s.view(table, *table.shape[:2], 1, table.shape[2]) for table in angles)
    y = s.apply("tuner.rotary", x, cos, sin, interleaved=interleaved)
    return s.transpose(y if rest is None else s.apply("concatenate", y, rest, axis=3), SWAP_HEADS)


def angles_at(s: Site, first: int, positions: Value) -> tuple[Value, Value]:
    """Look up cosines and sines at some positions, in the inputs `first` and `first + 1`."""
    cos, sin = (s.apply("tuner.gather", s[number], positions) for number in (first, first + 1))
    return cos, sin


def _rotary_embedding(s: Site) -> Any:
    is_merged = len(s[0].shape) == 3
    x = split_heads(s, s[0], s.get("num_heads")) if is_merged else s[0]
    angles = angles_at(s, 1, s[3]) if s.has(3) else (s[1], s[2])
    if 2 * angles[0].shape[-1] != (s.get("rotary_embedding_dim") or x.shape[-1]):
        raise UnsupportedError("tables of another width than what is rotated")
    y = rotate(s, x, angles, bool(s.get("interleaved")))
    return merge_heads(s, y) if is_merged else y


OPERATORS: dict[str, Converter] = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
