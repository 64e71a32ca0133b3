"""The geometry of a sliding window."""

from collections.abc import Iterable


def span_of(kernel: int, dilation: int) -> int:
    """What a dilated kernel covers."""
    return (kernel - 1) * dilation + 1


def same_padding(
    name: str, sizes: Iterable[int], spans: Iterable[int], strides: Iterable[int]
) -> tuple[int, ...]:
    """Return the padding before each axis, and then after each.

    `same` puts an odd pixel last, and `same_lower` puts it first.
    """
    axes = zip(sizes, spans, strides, strict=True)
    totals = [max((size - 1) // stride * stride + span - size, 0) for size, span, stride in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (*less, *more) if name == "same" else (*more, *less)
