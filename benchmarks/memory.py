"""Run a command, and print the peak memory of it and all its children together.

python -m benchmarks.memory tuner tune benchmarks/workloads/dense.json
"""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def peak_bytes(pid: int) -> int:
    """The sum of the peaks of a process and its living descendants."""
    with suppress(OSError, TypeError):
        own = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return own + sum(peak_bytes(int(child)) for f in lists for child in f.read_text().split())
    return 0


def main() -> None:
    peaks = [0]
    with subprocess.Popen(sys.argv[1:]) as process:
        while process.poll() is None:
            peaks.append(max(peaks[-1], peak_bytes(process.pid)))
            time.sleep(0.25)
    fifths = (peaks[(len(peaks) - 1) * fifth // 5] for fifth in range(1, 6))
    print("peak MB, after each fifth of the run:", *(f"{peak / 1e6:.0f}" for peak in fifths))
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
