"""What a compiler does at build time: ask the log for each layer, and build its kernel.

python examples/build_from_log.py WORKLOADS.json LOG
"""

import json
import sys
from pathlib import Path

import numpy as np

import tuner

workloads_file, log = sys.argv[1:]
rng = np.random.default_rng(1)

for description in json.loads(Path(workloads_file).read_text()):
    workload = tuner.Workload.from_dict(description)
    kernel = tuner.build(workload, "cpu", db=log, strict=True)  # fails unless it was tuned

    constants = workload.fields.random_inputs(rng)
    (expected,) = workload.fields.expected(*constants.values())
    x = constants.pop("x")
    layer = kernel.bind(**constants)  # packs the weights once

    error = np.abs(layer(x) - expected)
    if not (error <= workload.fields.tolerance(expected)).all():
        sys.exit(f"{workload}: wrong by {error.max():.1e}")
    print(
        f"{workload}: {kernel.schedule.source} schedule, {kernel.schedule.latency * 1e6:.1f} us; "
        f"matches the float64 reference within {error.max():.1e}"
    )
