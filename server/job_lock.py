"""A job's lock file."""

from typing import Any

from tuner.compiler.lock import lock_text
from tuner.compiler.lookup import choose
from tuner.core.job import Job
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.log_protocol import Answer
from tuner.ops.workload import Workload
from tuner.schedule import Record
from tuner.server.context import Context
from tuner.templates.catalog import Catalog


def job_lock(job: Job, context: Context) -> str:
    """Return a lock file that pins the job's own winners, whatever later jobs have found.

    Where the job has no winner, or that has been invalidated, the log's schedule stands in.
    """
    target = ResolvedTarget(context.device(job.device), job.threads)
    workloads = [Workload.from_dict(described) for described in job.workloads]
    invalidated = context.log.invalidated([r["trial"] for r in job.results if r.get("trial")])
    schedules = []
    for workload, result, answer in zip(
        workloads, job.results, context.log.find(workloads, target), strict=True
    ):
        if result.get("trial") and result["trial"] not in invalidated:
            answer = Answer(_record(job, workload, result))
        schedules.append(choose(Catalog(workload, target), answer))
    typical = {name: job.model.get(name) for name in ("sizes", "shapes")} if job.model else {}
    return lock_text(target, schedules, **typical)


def _record(job: Job, workload: Workload, result: dict[str, Any]) -> Record:
    fields = ("latency", "default_latency", "trial", "template_version")
    return Record(
        workload=workload.identity(),
        device=job.device,
        threads=job.threads,
        config=Config(result["config"]),
        settled=result["state"] == "done",
        **{name: result[name] for name in fields},
    )
