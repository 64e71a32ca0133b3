"""Small kernels, and ways to see what tuning them left in the log."""

import numpy as np

import tuner

# The knob is the microseconds that it idles, so the fastest config is known.
SCALE = """
#include <unistd.h>
void scale(float *y, const float *x, int n) {
  usleep(DELAY);
  for (int i = 0; i < n; i++) y[i] = 2 * x[i];
}
"""
DELAYS = {"DELAY": [4000, 2000, 0]}


def vectors(n=100, dtype=np.float32):
    x = np.random.default_rng(0).uniform(1, 9, n).astype(dtype)
    return np.zeros_like(x), x, n


def logged(knob):
    """Each value of a knob, with the first trial that had it."""
    trials = reversed(list(tuner.Log().all_trials()))
    return {trial.config[knob]: trial for trial in trials}


def trial_count():
    return len(list(tuner.Log().all_trials()))
