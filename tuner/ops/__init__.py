"""The built-in ops. Importing one registers it."""

from tuner.ops import adaptive_pool, dense, group_conv2d

__all__ = ["adaptive_pool", "dense", "group_conv2d"]
