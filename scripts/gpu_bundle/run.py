#!/usr/bin/env python3
"""Install tuner from this folder alone, then check and benchmark it on cuda:0.

It leaves report.md and log.txt. Both are complete after each step, so a run that is cut short
loses only that step.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

BUNDLE = Path(__file__).resolve().parent
_REPORTED_LINES = 60


class Step(NamedTuple):
    """`weight` is its claim on the time that is left. Without one it may take all of that."""

    name: str
    command: list[object]
    weight: float = 0


class Run:
    def __init__(self, output: Path, work: Path, minutes: float) -> None:
        self.output, self.site = output, work / "site"
        self._deadline = time.monotonic() + 60 * minutes
        self._rows: list[str] = []
        self._sections: list[str] = []
        self.has_failed = False
        paths = [BUNDLE / "source", self.site, *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "TUNER_DB": str(work / "tuning.db"),
            "TUNER_CACHE_DIR": str(work / "cache"),
        }
        (output / "log.txt").write_text("")

    def can_import(self, module: str) -> bool:
        command = [sys.executable, "-c", f"import {module}"]
        return not subprocess.run(command, env=self._environment, capture_output=True).returncode

    def all_of(self, *steps: Step) -> None:
        for number, step in enumerate(steps):
            share = (
                step.weight / sum(later.weight for later in steps[number:]) if step.weight else 1
            )
            self._one(step, share * (self._deadline - time.monotonic()))

    def _one(self, step: Step, seconds: float) -> None:
        began, log = time.monotonic(), self.output / "log.txt"
        with log.open("a") as file:
            print(f"\n==== {step.name}", file=file, flush=True)
            start = log.stat().st_size
            outcome = self._execute(step, seconds, file.fileno()) if seconds > 1 else "no time left"
        self.has_failed |= outcome.startswith("failed")
        lines = log.read_bytes()[start:].decode(errors="replace").splitlines()[-_REPORTED_LINES:]
        self._rows.append(f"| {step.name} | {outcome} | {time.monotonic() - began:.0f} |")
        if lines:
            self._sections += [f"\n## {step.name}\n", *(f"    {line}" for line in lines)]
        head = ["# tuner on a GPU\n", "| step | outcome | seconds |", "| --- | --- | ---: |"]
        (self.output / "report.md").write_text("\n".join([*head, *self._rows, *self._sections, ""]))
        print(self._rows[-1], flush=True)

    def _execute(self, step: Step, seconds: float, log: int) -> str:
        try:
            process = subprocess.Popen(
                [*map(str, step.command)],
                cwd=BUNDLE / "source",
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return f"failed: {error.strerror}"
        try:
            status = process.wait(seconds)
            return f"failed: status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then says what has failed so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def install(run: Run, work: Path) -> None:
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--upgrade",
    ]
    pip += ["--target", str(run.site)]
    run.all_of(
        Step("the driver", ["nvidia-smi"]),
        Step("install the packages", [*pip, *sorted((BUNDLE / "wheels").glob("*.whl"))]),
    )
    if not run.can_import("pycuda"):
        sources = *BUNDLE.glob("pycuda-*.tar.gz"), run.site / "nvidia" / "cuda_runtime"
        build = ["bash", "scripts/build-pycuda", sys.executable, *sources, work / "pycuda"]
        run.all_of(Step("build PyCUDA", [*build]))
        run.all_of(Step("install PyCUDA", [*pip, *(work / "pycuda").glob("*.whl")]))


def checks(seconds: float, with_faults: bool) -> list[Step]:
    """The most important come first."""

    def tests(name: str, weight: float, *arguments: str) -> Step:
        options = [
            "-q",
            "--gpu",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            *["--faults"] * with_faults,
        ]
        return Step(name, [sys.executable, "-m", "pytest", *options, *arguments], weight)

    def race(name: str, weight: float, *lists: str) -> Step:
        paths = [f"benchmarks/workloads/{each}.json" for each in lists]
        command = [sys.executable, "-m", "benchmarks.gpu", *paths, "--seconds", seconds]
        return Step(f"benchmark: {name}", command, weight)

    driven, templates = "tests/cuda/test_pycuda.py", "tests/cuda/test_templates.py"
    return [
        Step("devices", [sys.executable, "-m", "tuner", "devices"], 1),
        tests("calls, streams and graphs", 2, "tests/cuda/calls.py"),
        tests("tuning and look-up", 2, driven, "-k", "tune_then_best or other_dtypes"),
        race("batch 32", 4, "gpu/batch32"),
        race("large products", 3, "gpu/large"),
        tests("tensor cores", 3, "tests/cuda/test_tensor_cores.py", "-k", "with_the_reference"),
        race("float16 and TF32", 4, "gpu/low_precision"),
        tests("whole models", 2, "tests/cuda/models.py"),
        tests("users' own kernels", 2, "tests/cuda/user_kernels.py"),
        tests("every template", 4, templates, "-k", "with_the_reference"),
        race("batch 1", 4, "group_conv2d", "adaptive_pool", "dense", "conv2d"),
        *[tests("faults and hangs", 2, driven, "-k", "illegal_access")] * with_faults,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9, help="for everything")
    parser.add_argument("--seconds", type=float, default=5, help="of tuning each layer")
    parser.add_argument("--output", type=Path, default=BUNDLE / "results")
    parser.add_argument("--faults", action="store_true", help="also hang and fault the GPU")
    parser.add_argument(
        "--only", action="append", metavar="TEXT", help="just the steps with this in their names"
    )
    arguments = parser.parse_args()
    steps = [
        step
        for step in checks(arguments.seconds, arguments.faults)
        if not arguments.only or any(text in step.name for text in arguments.only)
    ]
    if not steps:
        parser.error("--only matches no step's name")
    output, work = arguments.output.resolve(), BUNDLE / "work"
    output.mkdir(parents=True, exist_ok=True)
    run = Run(output, work, arguments.minutes)
    install(run, work)
    run.all_of(*steps)
    print(f"wrote {output / 'report.md'}")
    sys.exit(run.has_failed)


if __name__ == "__main__":
    main()
