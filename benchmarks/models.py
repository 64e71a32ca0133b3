"""Tune whole models, check them, and race them against ONNX Runtime.

python -m benchmarks.models
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import tuner
from benchmarks.kernels import time_calls
from benchmarks.markdown import print_header, print_row
from benchmarks.networks import MODELS
from benchmarks.peers import Runner
from benchmarks.race import race
from tuner.cli.output import latency
from tuner.runtime.devices import resolve

_TURN_SECONDS = 0.25

# In a new process: seconds from its first import to a built model, and peak memory after ten calls.
_FOOTPRINT = """
import json, re, sys, time
start = time.monotonic()
import numpy
side, path, threads, db = sys.argv[1:]
x = numpy.ones((1, 3, 224, 224), "float32")
if side == "tuner":
    import tuner
    call = tuner.compile(path, tuner.Target("cpu", int(threads)), db=db, strict=True)
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 3
    session = onnxruntime.InferenceSession(path, options)
    call = lambda x: session.run(None, {session.get_inputs()[0].name: x})
seconds = time.monotonic() - start
for _ in range(10):
    call(x)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds, int(peak) * 1024]))
"""


def footprint(*arguments: object) -> tuple[float, int]:
    command = [sys.executable, "-c", _FOOTPRINT, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def measure(path: Path, target: tuner.Target, db: Path) -> list[str]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = target.threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    feed = {session.get_inputs()[0].name: x}
    runners = [
        Runner("ONNX Runtime", partial(session.run, None, feed)),
        Runner("tuner", partial(tuner.compile(path, target, db=db, strict=True), x)),
        Runner("untuned", partial(tuner.compile(path, target, db=db.with_suffix(".none")), x)),
    ]
    expected, *ours = (runner.call()[0] for runner in runners)
    for actual in ours:
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())
    seconds = race(runners, partial(time_calls, target.threads), turn_seconds=_TURN_SECONDS)
    (built, own), (_, theirs) = (
        footprint(side, path, target.threads, db) for side in ("tuner", "")
    )
    return [
        *(f"{seconds['ONNX Runtime'] / seconds[side]:.2f}" for side in ("tuner", "untuned")),
        *(latency(seconds[side]) for side in ("tuner", "ONNX Runtime")),
        f"{built:.1f} s",
        *(f"{peak / 1e6:.0f} MB" for peak in (own, theirs)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=180, help="of tuning each; 0 for none")
    parser.add_argument("--threads", type=int, help="by default all cores")
    parser.add_argument("--keep", type=Path, help="a folder for the models and their logs")
    arguments = parser.parse_args()
    target = resolve(tuner.Target("cpu", arguments.threads))
    print(f"{target}; {arguments.seconds:.0f} s of tuning each\n")
    print_header("model", "ratio", "untuned", "tuner", "ONNX Runtime", "build", "memory", "theirs")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            path = MODELS[name]((arguments.keep or Path(folder)) / f"{name}.onnx")
            if arguments.seconds:
                tuner.tune(path, target, time_limit=arguments.seconds, db=path.with_suffix(".db"))
            print_row(name, *measure(path, target, path.with_suffix(".db")))


if __name__ == "__main__":
    main()
