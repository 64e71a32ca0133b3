"""`tuner.from_source` and `tuner.autotune`: tuning, looking up and calling users' own kernels."""
