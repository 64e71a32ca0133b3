"""Replay searches on spaces whose every config has been measured.

python -m benchmarks.replay FOLDER_OF_TABLES
"""

import argparse
import re
import statistics
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from itertools import permutations
from pathlib import Path

from benchmarks.markdown import print_header, print_row
from benchmarks.tables import SEARCHES, Table, our_trials, ours

_CHECKPOINTS = (50, 100, 200)
_EARLY = (10, 30, 100)
_PRIOR_TRIALS = 200

_table = cache(Table)


def shares(search: str, path: Path, seed: int) -> list[float]:
    table = _table(path)
    times = SEARCHES[search](table, _CHECKPOINTS[-1], seed)
    return [table.share(times[:trials]) for trials in _CHECKPOINTS]


def shares_after(source: Path | None, path: Path, seed: int) -> list[float]:
    """With the log of a search on another device, if there is a `source`."""
    table = _table(path)
    prior = our_trials(_table(source), _PRIOR_TRIALS, seed + 1000) if source else ()
    times = ours(table, _EARLY[-1], seed, prior=prior)
    return [table.share(times[:trials]) for trials in _EARLY]


def compare_searches(pool: Executor, paths: list[Path], seeds: range, match: str) -> None:
    print_header("search", *(f"{trials} trials" for trials in _CHECKPOINTS))
    for search in (name for name in SEARCHES if re.search(match, name)):
        runs = [run for path in paths for run in pool.map(partial(shares, search, path), seeds)]
        print_row(search, *_means(runs))


def compare_priors(pool: Executor, paths: list[Path], seeds: range, match: str) -> None:
    """Tables are of one kernel if their names agree up to the dash."""
    alone = cache(lambda path: _means([*pool.map(partial(shares_after, None, path), seeds)]))
    print_header("log, then space", *(f"{trials} trials (no log)" for trials in _EARLY))
    for source, path in permutations(paths, 2):
        pair = f"{_table(source).name}, {_table(path).name}"
        if source.name.split("-")[0] == path.name.split("-")[0] and re.search(match, pair):
            helped = _means([*pool.map(partial(shares_after, source, path), seeds)])
            print_row(pair, *(f"{a} ({b})" for a, b in zip(helped, alone(path), strict=True)))


def _means(runs: list[list[float]]) -> list[str]:
    return [f"{statistics.mean(column):.3f}" for column in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="of .csv.gz tables")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--match", default="", help="only the rows that this pattern finds")
    parser.add_argument("--priors", action="store_true", help="start from another device's log")
    arguments = parser.parse_args()
    if not (paths := sorted(arguments.folder.glob("*.csv.gz"))):
        parser.error(f"{arguments.folder} has no .csv.gz tables")
    with ProcessPoolExecutor() as pool:
        compare = compare_priors if arguments.priors else compare_searches
        compare(pool, paths, range(arguments.seeds), arguments.match)


if __name__ == "__main__":
    main()
