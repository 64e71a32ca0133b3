"""Kernels on this machine's NVIDIA GPUs, through PyCUDA."""
