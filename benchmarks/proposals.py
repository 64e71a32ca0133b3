"""Time and memory of the search's proposals, in a space of 60 million configs.

python -m benchmarks.proposals
"""

import math
import os
import statistics
import time

import tuner
from benchmarks.markdown import print_header, print_row
from benchmarks.memory import peak_bytes

_TRIALS, _BATCH = 1000, 4


def made_up_seconds(config: tuner.Config) -> float:
    return 1 + sum(math.log2(value / 12) ** 2 / n for n, value in enumerate(config.values(), 1))


def main() -> None:
    knobs = {f"knob{number}": [1, 2, 4, 8, 12, 32] for number in range(10)}
    space = tuner.Space(knobs, valid=lambda config: config.knob0 * config.knob1 <= 256)
    search, seconds = tuner.Search(space), []
    for _ in range(_TRIALS // _BATCH):
        start = time.perf_counter()
        configs = search.ask(_BATCH)
        seconds.append(time.perf_counter() - start)
        for config in configs:
            search.tell(config, made_up_seconds(config))
    print_header("configs", f"median batch of {_BATCH}", "slowest", "the whole process at its peak")
    times = (f"{1e3 * pick(seconds):.0f} ms" for pick in (statistics.median, max))
    print_row(f"{space.size:,}", *times, f"{peak_bytes(os.getpid()) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
