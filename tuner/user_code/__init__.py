"""Users' own kernels in C, C++, CUDA and Python: what they are, and how one config is run."""
