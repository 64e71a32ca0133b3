"""Prometheus metrics."""

from prometheus_client import CONTENT_TYPE_LATEST, Counter, Gauge, generate_latest

from tuner.db.log import Log

CONTENT_TYPE = CONTENT_TYPE_LATEST
LOOKUPS = Counter(
    "tuner_lookups", "Workloads looked up, by where their schedule came from", ["source"]
)
_JOBS = Gauge("tuner_jobs", "Jobs, by state", ["state"])
_WORKERS = Gauge("tuner_workers", "Workers, by whether they are measuring", ["state"])


def render(log: Log) -> bytes:
    for state, count in log.jobs.counts().items():
        _JOBS.labels(state.value).set(count)
    workers = log.lease.workers()
    for name, is_busy in (("busy", True), ("idle", False)):
        _WORKERS.labels(name).set(sum(worker["busy"] == is_busy for worker in workers))
    return generate_latest()
