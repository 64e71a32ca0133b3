"""Finds this machine's devices, and loads and calls kernels on them."""
