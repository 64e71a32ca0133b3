"""Winograd's minimal filtering along one line: F(m, 3) gives m outputs from m + 2 products.

    outputs = back(weights(three taps) * inputs(m + 2 inputs))

An image takes each transform along its rows, and then along its columns.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner.codegen.expressions import Expr, fma

Line = Sequence[Expr]
Transform = Callable[[Line], Line]


class Algorithm(NamedTuple):
    """`taps` undoes `weights`. It is given where an input reaches outputs that do not depend on
    it: there it cancels, unless it is infinite or NaN, and then a plain sum must be taken."""

    outputs: int
    weights: Transform
    inputs: Transform
    back: Transform
    taps: Transform | None = None
    stride: int = 1

    @property
    def side(self) -> int:
        """The side of a patch of inputs."""
        return (self.outputs - 1) * self.stride + 3

    @property
    def points(self) -> int:
        return self.side**2


F2 = Algorithm(
    outputs=2,
    weights=lambda g: (g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]),
    inputs=lambda d: (d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]),
    back=lambda m: (m[0] + m[1] + m[2], m[1] - m[2] - m[3]),
)

# At a stride of 2 the outer taps meet the even inputs, as F(2, 2), and the middle tap the odd ones.
F2_STRIDED = Algorithm(
    outputs=2,
    weights=lambda g: (g[0], g[1], g[0] + g[2], g[1], g[2]),
    inputs=lambda d: (d[0] - d[2], d[1], d[2], d[3], d[4] - d[2]),
    back=lambda m: (m[0] + m[1] + m[2], m[2] + m[3] + m[4]),
    stride=2,
)

# F(4, 3) evaluates at 0, ±A, ±B and infinity. These round far less than the usual ±1 and ±2.
_A, _B = 5 / 8, 3 / 2
_AT_ZERO = (_A * _B) ** 2
_AT_A, _AT_B = (2 * p**2 * (p**2 - q**2) for p, q in ((_A, _B), (_B, _A)))


def _weights_4(g: Line) -> Line:
    at_points = (
        fma(fma(g[2], point, g[1]), point, g[0]) / scale
        for point, scale in ((_A, _AT_A), (-_A, _AT_A), (_B, _AT_B), (-_B, _AT_B))
    )
    return g[0] / _AT_ZERO, *at_points, g[2]


def _taps_4(u: Line) -> Line:
    return u[0] * _AT_ZERO, (u[1] - u[2]) * (_AT_A / (2 * _A)), u[5]


def _inputs_4(d: Line) -> Line:
    def end(low: Expr, middle: Expr, high: Expr) -> Expr:
        return fma(low, _AT_ZERO, fma(middle, -(_A**2 + _B**2), high))

    def pair(point: float, other: float) -> Line:
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        return fma(odd, point, even), fma(odd, -point, even)

    return end(*d[0::2]), *pair(_A, _B), *pair(_B, _A), end(*d[1::2])


def _back_4(m: Line) -> Line:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        fma(odd_a, _A, odd_b * _B),
        fma(even_a, _A**2, even_b * _B**2),
        fma(odd_a, _A**3, fma(odd_b, _B**3, m[5])),
    )


F4 = Algorithm(outputs=4, weights=_weights_4, inputs=_inputs_4, back=_back_4, taps=_taps_4)
