"""The built-in CUDA templates. Importing one registers it."""

from tuner.templates.cuda import conv_depthwise, conv_tiled, dense_rows, dense_tiled, pool

__all__ = ["conv_depthwise", "conv_tiled", "dense_rows", "dense_tiled", "pool"]
