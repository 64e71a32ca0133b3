"""The built-in CPU templates. Importing one registers it."""

from tuner.templates.cpu import (
    conv_channels,
    conv_pixels,
    conv_pointwise,
    conv_winograd,
    dense,
    pool_channels,
    pool_rows,
)

__all__ = [
    "conv_channels",
    "conv_pixels",
    "conv_pointwise",
    "conv_winograd",
    "dense",
    "pool_channels",
    "pool_rows",
]
