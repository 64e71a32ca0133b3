"""The files that people hand to tuner: workload lists, and exports of a log."""
