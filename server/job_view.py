"""A job as the service describes it: its progress, its results and its estimated time."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tuner.core.job import Job
from tuner.schedule import schedule_key
from tuner.search.result import NO_FINAL, NO_TRIAL

_AS_STORED = (
    *("id", "name", "state", "message", "device", "threads"),
    *("trials", "time_limit", "priority", "cold_cache", "model"),
)

Result = dict[str, Any]


def describe_job(job: Job, most_results: int | None = None) -> dict[str, Any]:
    """Return a job as `wire.JobModel` has it, with all its results or only the first few."""
    progress = {
        "trials": sum(result["trials"] for result in job.results),
        "total": job.trials and job.trials * len(job.results),
        "seconds": sum(result["seconds"] for result in job.results),
        "failures": sum((Counter(result["failures"]) for result in job.results), Counter[str]()),
        "workloads": len(job.results),
    }
    return {name: getattr(job, name) for name in _AS_STORED} | {
        "created": job.created.isoformat(),
        "progress": progress,
        "results": [_describe_result(job, result) for result in job.results[:most_results]],
        "estimate": _estimate(job),
        "lock_name": lock_name(job),
        "build_command": _build_command(job),
    }


def lock_name(job: Job) -> str:
    """Return what to call a job's lock file."""
    stem = re.sub(r"(?i)\.(onnx|csv|tsv|jsonl?)$", "", job.name).replace("/", "_").lstrip(".-")
    return f"{stem or job.id}.lock"


def _describe_result(job: Job, result: Result) -> Result:
    identity = {
        field: value for field, value in result.get("workload", {}).items() if field != "name"
    }
    curve, latency = result.get("curve", []), result.get("latency")
    # The final round times the winner again, and that is the time which the log keeps.
    if latency and curve and curve[-1][1] != latency:
        curve = [*curve, [result["trials"], latency]]
    return result | {
        "curve": curve,
        "key": schedule_key(identity, job.device, job.threads),
        "provisional": _is_provisional(result),
    }


def _is_provisional(result: Result) -> bool:
    """Until its final round, its gain compares two times that were taken at different moments."""
    return result["state"] != "done" or result.get("note") in (NO_FINAL, NO_TRIAL)


def _estimate(job: Job) -> dict[str, Any]:
    calls = job.model["calls"] if job.model else []
    times = [{"shapes": call["shapes"], **_totals(job.results, call["uses"])} for call in calls]
    whole = times[0] if times else _totals(job.results, [r.get("uses", 1) for r in job.results])
    return {
        "untuned": whole["untuned"],
        "tuned": whole["tuned"],
        "provisional": any(map(_is_provisional, job.results)),
        "times": times,
    }


def _totals(results: Sequence[Result], uses: Sequence[int]) -> dict[str, float | None]:
    def total(field: str) -> float | None:
        used = [(n, result.get(field)) for n, result in zip(uses, results, strict=False) if n]
        timed = [n * seconds for n, seconds in used if seconds]
        return sum(timed) if timed and len(timed) == len(used) else None

    return {"untuned": total("default_latency"), "tuned": total("latency")}


def _build_command(job: Job) -> str | None:
    """The lock file has the target and the typical sizes, but not the options of the model."""
    if not job.model:
        return None
    file = str(job.model.get("file"))
    file = f"./{file}" if file.startswith("-") else file
    words = ["tuner", "build", file, "--lock", lock_name(job)]
    if all(result.get("config") for result in job.results):
        words.append("--strict")
    for option in ("fallback", "weights"):
        if value := job.model.get(option):
            words += [f"--{option}", str(value)]
    return shlex.join([*words, "--tf32"] if job.model.get("tf32") else words)
