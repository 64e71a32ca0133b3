"""Templates: families of kernels, each with the knobs that tell them apart."""
