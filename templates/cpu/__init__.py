"""The built-in CPU templates. Importing one registers it."""

from tuner.templates.cpu import (
    conv_channels,
    conv_pixels,
    conv_pointwise,
    conv_winograd,
    dense,
    dense_in_place,
    depth_windows,
    elementwise,
    joining,
    permutation,
    pool_channels,
    pool_rows,
    softmax,
    window_pool,
)

__all__ = [
    "conv_channels",
    "conv_pixels",
    "conv_pointwise",
    "conv_winograd",
    "dense",
    "dense_in_place",
    "depth_windows",
    "elementwise",
    "joining",
    "permutation",
    "pool_channels",
    "pool_rows",
    "softmax",
    "window_pool",
]
