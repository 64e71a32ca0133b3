"""How long the command takes to start, to look a schedule up, and to stop after Ctrl-C.

python -m benchmarks.commands
"""

import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.markdown import print_header, print_row

_TUNER = str(Path(sys.executable).with_name("tuner"))
_DENSE = ("dense", "m=128", "n=768", "k=768")
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_RUNS = 10


def run(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, **_QUIET)
    return time.perf_counter() - start


def interrupt(db: str) -> float:
    with subprocess.Popen([_TUNER, "tune", *_DENSE, "--time", "1m", "--db", db], **_QUIET) as tuner:
        time.sleep(random.uniform(0.5, 5))
        tuner.send_signal(signal.SIGINT)
        start = time.perf_counter()
    assert tuner.returncode == 130
    return time.perf_counter() - start


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with tempfile.TemporaryDirectory() as folder:
        db = f"{folder}/log.db"
        run(_TUNER, "tune", *_DENSE, "--trials", "5", "--db", db)
        cases = {
            "`python -c 'import numpy, sqlalchemy'`": lambda: run(
                sys.executable, "-c", "import numpy, sqlalchemy"
            ),
            "`tuner --help`": lambda: run(_TUNER, "--help"),
            "`tuner best`": lambda: run(_TUNER, "best", *_DENSE, "--strict", "--db", db),
            "from Ctrl-C to the end of `tuner tune`": lambda: interrupt(db),
        }
        print_header("", f"median of {_RUNS}", "slowest")
        for label, case in cases.items():
            seconds = [case() for _ in range(_RUNS)]
            print_row(label, f"{statistics.median(seconds):.2f} s", f"{max(seconds):.2f} s")


if __name__ == "__main__":
    main()
